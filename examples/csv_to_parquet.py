"""Turn a folder of CSV files into sharded Parquet.

python examples/csv_to_parquet.py sales out --column day:date --column price:float
"""

import argparse
import asyncio
import glob
import sys
from datetime import date, datetime
from pathlib import Path

import pyarrow as pa

from pipeline import CheckpointError, DataError, Dataset

TYPES = {
    "str": (str, pa.string()),
    "int": (int, pa.int64()),
    "float": (float, pa.float64()),
    "bool": (bool, pa.bool_()),
    "date": (date, pa.date32()),
    "datetime": (datetime, pa.timestamp("us")),
}


async def convert(options: argparse.Namespace) -> int:
    columns = schema = None
    if options.column:
        columns = {name: TYPES[kind][0] for name, kind in options.column}
        # With a schema, a column has its type even in a shard where it has no value.
        schema = pa.schema({name: TYPES[kind][1] for name, kind in options.column})

    def read(path: str) -> Dataset[dict]:
        return Dataset.from_csv(
            path, columns=columns, decimal=options.decimal, encoding=options.encoding
        )

    rows = Dataset.list_files(f"{glob.escape(options.source)}/*.[cC][sS][vV]").flat_map(read)
    return await rows.to_parquet(
        options.target / "part-{shard}.parquet",
        rows_per_file=options.rows_per_file,
        schema=schema,
        checkpoint=options.checkpoint,
    )


def column(text: str) -> tuple[str, str]:
    name, _, kind = text.rpartition(":")
    if not name or kind not in TYPES:
        raise argparse.ArgumentTypeError(f"write NAME:TYPE, with one of {', '.join(TYPES)}")
    return name, kind


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help="the folder with the CSV files")
    parser.add_argument("target", type=Path, help="the folder for the Parquet files")
    parser.add_argument(
        "--column",
        type=column,
        action="append",
        metavar="NAME:TYPE",
        help="a column to keep; by default, all are kept as text",
    )
    parser.add_argument("--decimal", choices=".,", default=".")
    parser.add_argument("--encoding", default="utf-8-sig", help="by default, UTF-8")
    parser.add_argument("--rows-per-file", type=int, default=1_000_000, metavar="N")
    parser.add_argument("--checkpoint", metavar="FILE", help="save progress here, and resume it")
    options = parser.parse_args()
    try:
        print(f"{asyncio.run(convert(options))} rows in {options.target}")
    except (CheckpointError, DataError, OSError, LookupError) as error:
        sys.exit(f"csv_to_parquet: {error}")


if __name__ == "__main__":
    main()
