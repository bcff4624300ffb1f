"""Fixtures for every test, the examples in docstrings included."""

import asyncio
import re

import numpy as np
import pytest

import pipeline
from tests import servers
from tests.libraries import missing_library

# The reasons for a skip that installing something would cure. A GPU cannot be installed.
MISSING = re.compile(r"could not import|server|^(?!.*(GPU|CUDA)).*torch", re.IGNORECASE)


def pytest_addoption(parser):
    parser.addoption("--uvloop", action="store_true", help="run the async tests on uvloop")
    parser.addoption(
        "--pipelines", type=int, default=100, help="how many random pipelines the stress test runs"
    )
    parser.addoption(
        "--nothing-missing",
        action="store_true",
        help="fail the tests that would skip for lack of a library or a server",
    )


def _fail_if_missing(report, config):
    if report.skipped and isinstance(report.longrepr, tuple):
        *_, reason = report.longrepr
        if config.getoption("--nothing-missing") and MISSING.search(reason):
            report.outcome, report.longrepr = "failed", f"--nothing-missing forbids: {reason}"
    return report


def _skip_if_not_installed(report, error, path):
    if report.failed and (library := missing_library(error)):
        report.outcome, report.longrepr = "skipped", (str(path), 0, f"could not import {library!r}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = _skip_if_not_installed((yield), call.excinfo and call.excinfo.value, item.path)
    return _fail_if_missing(report, item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    if collector.nodeid == "pipeline/torch.py":  # Finding its examples imports it.
        collect = collector.collect
        collector.collect = lambda: pytest.importorskip("torch") and collect()
    report = yield
    error = report.call.excinfo and report.call.excinfo.value
    return _fail_if_missing(_skip_if_not_installed(report, error, collector.path), collector.config)


def pytest_asyncio_loop_factories(config, item):
    if config.getoption("--uvloop") and "virtual_clock" not in item.fixturenames:
        import uvloop

        return {"uvloop": uvloop.new_event_loop}
    return {"asyncio": asyncio.new_event_loop}


@pytest.fixture(autouse=True, scope="session")
def _names_for_docstrings(doctest_namespace):
    public = {name: getattr(pipeline, name) for name in pipeline.__all__}
    doctest_namespace.update(public, asyncio=asyncio, np=np)


def _server_fixture(kind):
    @pytest.fixture(scope="session")
    def fixture():
        if not kind.is_installed():
            pytest.skip(f"no {kind.__name__} server is installed: see .ci/servers.sh")
        with kind() as server:
            yield server

    return fixture


redis_server = _server_fixture(servers.Redis)
postgres_server = _server_fixture(servers.PostgreSQL)
nats_server = _server_fixture(servers.NATS)
kafka_server = _server_fixture(servers.Kafka)


@pytest.fixture
def serve(request, monkeypatch):
    """A function that provides the servers whose environment variables some code names."""
    fixtures = {
        "REDIS_URL": "redis_server",
        "DATABASE_URL": "postgres_server",
        "NATS_URL": "nats_server",
        "KAFKA_BROKERS": "kafka_server",
    }

    def serve(code):
        for variable, fixture in fixtures.items():
            if variable in code:
                monkeypatch.setenv(variable, request.getfixturevalue(fixture).empty_store())

    return serve


@pytest.fixture(autouse=True)
def _servers_for_docstrings(request):
    if isinstance(request.node, pytest.DoctestItem):
        code = "".join(example.source for example in request.node.dtest.examples)
        request.getfixturevalue("serve")(code)
