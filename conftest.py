"""Fixtures for every test, the examples in docstrings included."""

import asyncio

import numpy as np
import pytest

import pipeline


def pytest_addoption(parser):
    parser.addoption("--uvloop", action="store_true", help="run the async tests on uvloop")
    parser.addoption(
        "--pipelines", type=int, default=150, help="how many random pipelines the stress test runs"
    )


def pytest_asyncio_loop_factories(config, item):
    if config.getoption("--uvloop") and "virtual_clock" not in item.fixturenames:
        import uvloop

        return {"uvloop": uvloop.new_event_loop}
    return {"asyncio": asyncio.new_event_loop}


@pytest.fixture(autouse=True, scope="session")
def _names_for_docstrings(doctest_namespace):
    public = {name: getattr(pipeline, name) for name in pipeline.__all__}
    doctest_namespace.update(public, asyncio=asyncio, np=np)
