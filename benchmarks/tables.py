"""A table as people have them: real text of any length, cells that need quotes, missing values."""

import csv
import glob
import random
import sysconfig
import tempfile
from functools import cache
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

FOLDER = tempfile.TemporaryDirectory()

COLUMNS = {
    "id": int,
    "quantity": int,
    "price": float,
    "score": float,
    "paid": bool,
    "country": str,
    "name": str,
    "comment": str,
}
COUNTRIES = ["Brazil", "Côte d'Ivoire", "India", "Korea, Republic of", "Türkiye", "United States"]


@cache
def table(size):
    """The comments are lines of the standard library, with its commas and its quotes."""
    paths = sorted(glob.glob(glob.escape(sysconfig.get_path("stdlib")) + "/*.py"))[:60]
    lines = [line.strip() for path in paths for line in Path(path).read_text("utf-8").split("\n")]
    words = [word for line in lines for word in line.split() if word.isalpha()]
    rng = random.Random(0)

    def row(number):
        start = rng.randrange(len(lines))
        return (
            number,
            int(rng.paretovariate(0.8)) % 10**9,
            None if rng.random() < 0.05 else round(rng.lognormvariate(3, 1), 2),
            None if rng.random() < 0.2 else rng.gauss(0, 1),
            rng.random() < 0.7,
            rng.choice(COUNTRIES),
            " ".join(rng.choices(words, k=rng.randint(1, 3))),
            "\n".join(lines[start : start + (3 if rng.random() < 0.02 else 1)]),
        )

    return list(map(row, range(size)))


@cache
def csv_file(size):
    with open(path := f"{FOLDER.name}/{size}.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([COLUMNS, *table(size)])
    return path


@cache
def parquet_file(size):
    columns = dict(zip(COLUMNS, zip(*table(size), strict=True), strict=True))
    path = f"{FOLDER.name}/{size}.parquet"
    pa.parquet.write_table(pa.table(columns), path, row_group_size=50_000)
    return path
