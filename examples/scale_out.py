"""Find the most called functions in Python files, on several processes or on Ray.

    python -m examples.scale_out [--ray] [FILE_OR_GLOB ...]

Walking syntax trees is pure Python, so threads would not make it any faster.
"""

import argparse
import ast
import asyncio
import glob
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

from examples.local_ray import local_ray
from pipeline import AUTOTUNE, Dataset, LookupTable
from pipeline.distributed import RayExecutor, host

STANDARD_LIBRARY = glob.escape(sysconfig.get_path("stdlib")) + "/*.py"


def called_names(path: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(Path(path).read_bytes(), path)):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name | ast.Attribute):
            yield node.func.id if isinstance(node.func, ast.Name) else node.func.attr


def skip(error: BaseException, _: object) -> None:
    print(f"skipped: {error}", file=sys.stderr)


async def report(counts: LookupTable) -> str:
    names, numbers = await counts.export()
    top = sorted(zip((-numbers).tolist(), names, strict=True))[:10]
    return "\n".join(f"{name:<20} {-number:>8}" for number, name in top)


async def on_processes(paths: Dataset[str]) -> str:
    """The names travel back, and are counted here."""
    counts = LookupTable(str, "int64", 0)
    names = paths.map(lambda path: list(called_names(path)), AUTOTUNE, executor="process")
    async for found in names.ignore_errors(SyntaxError, on_error=skip):
        await counts.accumulate(found, 1)
    return await report(counts)


async def on_ray(paths: Dataset[str], cluster: RayExecutor) -> str:
    """The workers count into a hosted table, so no name passes through this process."""
    async with host(LookupTable(str, "int64", 0), shards=2) as counts:

        def count(path: str) -> Dataset[None]:
            names = Dataset.from_generator(called_names, args=(path,))
            return names.batch(5000).map(lambda batch: counts.accumulate(batch, 1))

        counted = paths.parallel_interleave(count, cycle_length=4, sloppy=True, executor=cluster)
        await counted.ignore_errors(SyntaxError, on_error=skip).drain()
        return await report(counts)


async def run(patterns: list[str], ray: bool) -> str:
    paths = Dataset.list_files(patterns)
    if not ray:
        return await on_processes(paths)
    async with RayExecutor(num_workers=2) as cluster:
        return await on_ray(paths, cluster)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "patterns",
        nargs="*",
        default=[STANDARD_LIBRARY],
        metavar="FILE_OR_GLOB",
        help="by default, the modules at the top of Python's standard library",
    )
    parser.add_argument("--ray", action="store_true", help="start a local Ray, and run on that")
    options = parser.parse_args()
    try:
        # On a real cluster, call ray.init(address=...) in place of local_ray().
        with local_ray() if options.ray else nullcontext():
            print(asyncio.run(run(**vars(options))))
    except OSError as error:
        sys.exit(f"scale_out: {error}")


if __name__ == "__main__":
    main()
