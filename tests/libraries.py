"""What the free-threaded build lacks. A test that gets to a library that is missing skips."""

import doctest
import importlib
import importlib.util
import sys

import pytest

FREE_THREADED = "free-threading" in sys.version

needs_gil_build = pytest.mark.skipif(
    FREE_THREADED, reason="an object that another thread made is freed only when that one next runs"
)

NOT_EVERYWHERE = {"aiokafka", "farmhash", "google_crc32c", "polars", "psycopg", "ray"}
"""These have no wheels for the free-threaded build."""


def missing_library(error):
    """The name of the one of them whose absence has led to `error`, if any."""
    [error, *_] = getattr(error, "failures", [error])  # pytest may gather those of a docstring.
    if isinstance(error, doctest.UnexpectedException):
        error = error.exc_info[1]
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, ModuleNotFoundError) and error.name in NOT_EVERYWHERE:
            return error.name
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return None


class _Polars:
    """Imports Polars at its first use, so that the other tests of a file can run without it."""

    def __getattr__(self, name):
        if name.startswith("_"):  # pytest and doctest look through a module's names.
            raise AttributeError(name)
        return getattr(importlib.import_module("polars"), name)


pl = _Polars()


def with_polars(make_cases):
    """The parameters that `make_cases` gives, or none if Polars is missing."""
    return make_cases() if importlib.util.find_spec("polars") else []
