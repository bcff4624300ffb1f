"""Pins the public names and signatures. Run it as a module to print the current ones."""

import importlib
import inspect
from pathlib import Path

import pytest

MODULES = [
    "pipeline",
    *[f"pipeline.{m}" for m in ("raw_ops", "distributed", "extend", "connectors")],
]
MADE_BY_US = {"Dataset", "Stream", "BlockingStream"}
PROTOCOLS = {"__call__", "__aenter__", "__enter__", "__aiter__", "__iter__"}


def spell(name, function):
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    prefix = "async " if inspect.iscoroutinefunction(function) else ""
    return f"{prefix}{name}{inspect.Signature(parameters)}"


def describe(name, value):
    if inspect.isclass(value) and issubclass(value, BaseException):
        yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
    elif inspect.isclass(value):
        if value.__name__ not in MADE_BY_US:
            yield spell(name, value.__init__)
        for member in dir(value):
            if member in PROTOCOLS or not member.startswith("_"):
                yield from describe(f"{name}.{member}", getattr(value, member))
    elif inspect.isroutine(value) and callable(value):
        yield spell(name, value)
    else:
        yield f"{name} = {value}" if isinstance(value, int) else name


def current():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))


def test_the_public_names_and_signatures_are_as_pinned():
    pinned = Path(__file__).with_name("public_api.txt").read_text().splitlines()

    assert list(current()) == pinned


def test_so_are_those_that_need_pytorch():
    pytest.importorskip("torch")
    module = importlib.import_module("pipeline.torch")

    assert module.__all__ == ["Loader"]
    assert list(describe("Loader", module.Loader)) == [
        "Loader(dataset, *, device=None, pin_memory=False, state=None, stop_together=False, "
        "allow_pickle=False, trace=None)",
        "Loader.__iter__()",
        "Loader.batch_sampler",
        "Loader.close()",
        "Loader.epoch",
        "Loader.load_state_dict(state_dict)",
        "Loader.sampler",
        "Loader.set_epoch(epoch)",
        "Loader.state_dict()",
    ]


if __name__ == "__main__":
    print(*current(), sep="\n")
