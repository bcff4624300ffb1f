"""Checks of arguments, so that a bad one fails as the pipeline is built."""

import math
import numbers
import operator
import os
from collections.abc import Collection
from datetime import timedelta
from typing import Any

from ops.calls import CallOptions, Executor, Function, Policy, Workers
from ops.checkpoint.named_state import NamedState
from ops.elements import Spec, as_shapes, structure
from ops.extras import require
from ops.operators.sources.iterator_position import Resume
from ops.remote.pool import Cluster, Remote
from ops.remote.workers import RemoteWorkers
from ops.runtime import AUTOTUNE
from pipeline.stream import Options

AnyExecutor = Executor | Remote
Seconds = float | timedelta

_LOCAL_EXECUTORS = ("auto", "inline", "thread")


class _Missing:
    def __repr__(self) -> str:
        return "<required>"


MISSING: Any = _Missing()


def integer(name: str, value: Any, *, least: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def optional_integer(name: str, value: Any, *, least: int | None = None) -> int | None:
    return None if value is None else integer(name, value, least=least)


def tunable(name: str, value: Any, *, least: int = 1) -> int:
    """A number, or `AUTOTUNE`."""
    number = integer(name, value)
    if number < least and number != AUTOTUNE:
        raise ValueError(f"{name} must be at least {least}, or AUTOTUNE, not {number}")
    return number


def real(name: str, value: Any) -> float:
    """A finite number that is not negative."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, not {value!r}")
    return float(value)


def seconds(name: str, value: Any, *, positive: bool = False) -> float:
    """A length of time, from a number or a `timedelta`."""
    number = real(name, value.total_seconds() if isinstance(value, timedelta) else value)
    if positive and not number:
        raise ValueError(f"{name} must be more than 0 seconds")
    return number


def one_of(name: str, value: Any, options: Collection[object]) -> None:
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")


def function(name: str, value: Any, *, unpack: bool = True) -> Function:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not a {type(value).__name__}")
    return Function(value, unpack=unpack)


def optional_function(name: str, value: Any, *, unpack: bool = True) -> Function | None:
    return None if value is None else function(name, value, unpack=unpack)


def padded_shapes(value: Any) -> Any:
    """Shapes in which a tuple of lengths is a shape, rather than structure."""
    shapes = as_shapes(value)
    for path, shape in structure.leaves(shapes, "padded_shapes"):
        for length in shape or ():
            optional_integer(path, length, least=-1)
    return shapes


def either(name: str, value: Any, other_name: str, other: Any) -> Any:
    """An argument that may also be passed under tf.data's name for it."""
    if (value is MISSING) == (other is MISSING):
        raise TypeError(f"pass either {name} or {other_name}, which is tf.data's name for it")
    return other if value is MISSING else value


def local_path(name: str, value: Any) -> str:
    """With `~` expanded. It is absolute, so that a change of directory does not move it."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, not a {type(value).__name__}")
    if "://" in os.fspath(value):
        raise ValueError(f"{name} must be a local file, not a URL")
    from pathlib import Path  # Not at the top, so that importing stays quick.

    return str(Path(os.path.expanduser(value)).absolute())


def executor(value: Executor) -> Executor:
    one_of("executor", value, _LOCAL_EXECUTORS)
    return value


def any_executor(value: Any) -> tuple[Executor, Workers | None]:
    """The executor within a process, and the one that provides other processes, if any."""
    if isinstance(value, Cluster):
        return "thread", RemoteWorkers(value)
    if value == "process":
        for module in ("cloudpickle", "loky"):
            require(module, extra="process", feature='executor="process"')
        return "thread", RemoteWorkers("process")
    if value not in _LOCAL_EXECUTORS:
        raise ValueError(
            "executor must be one of 'auto', 'inline', 'thread', 'process', a ProcessExecutor or "
            f"a RayExecutor, not {value!r}"
        )
    return value, None


def call_options(
    executor: AnyExecutor,
    calls: int | None,
    ordered: bool | None = True,
    key: Any = None,
    policy: Policy | None = None,
    on_error: Any = None,
) -> CallOptions:
    """The options of `map`, checked. Calls that are not parallel need no key, and keep order."""
    where, key = any_executor(executor), optional_function("key", key)
    handler = optional_function("on_error", on_error, unpack=False)
    if calls is None:
        return CallOptions(*where, None, True, policy, None, handler)
    calls = tunable("num_parallel_calls", calls)
    return CallOptions(*where, calls, ordered is None or bool(ordered), policy, key, handler)


def resume(value: Resume) -> Resume:
    one_of("resume", value, (None, "replay", "live"))
    return value


def reading(executor: Any, resume_as: Resume) -> tuple[Executor, Workers | None, Resume]:
    """Where and how inner datasets are read."""
    return *any_executor(executor), resume(resume_as)


def error_types(name: str, value: Any) -> tuple[type[BaseException], ...]:
    types = tuple(value) if isinstance(value, tuple | list) else (value,)
    for each in types:
        if not (isinstance(each, type) and issubclass(each, BaseException)):
            raise TypeError(f"{name} must be exception types, not {each!r}")
    return types


def spec(name: str, value: Any) -> Any:
    for path, leaf in structure.leaves(value, name):
        if not (isinstance(leaf, Spec) or (leaf is None and value is not None)):
            raise TypeError(f"{path} must be a Spec, as in Spec([None, 3], 'int8'), not {leaf!r}")
    return value


def run_options(given: Options, state: Any) -> Options:
    """The options of a run, from a user's arguments."""
    if given.checkpoint is not None and given.restore is not None:
        raise ValueError("pass either checkpoint or restore: a run resumes from only one")
    if not isinstance(given.restore, bytes | bytearray | memoryview | None):
        raise TypeError("restore takes the bytes of a snapshot; for a file, pass checkpoint=")
    checkpoint = None if given.checkpoint is None else local_path("checkpoint", given.checkpoint)
    trace = None if given.trace is None else local_path("trace", given.trace)
    if trace is not None and checkpoint and os.path.realpath(trace) == os.path.realpath(checkpoint):
        raise ValueError("the trace would overwrite the checkpoint: give each a file of its own")
    return given._replace(
        epoch=optional_integer("epoch", given.epoch, least=0),
        close_timeout=seconds("close_timeout", given.close_timeout),
        checkpoint=checkpoint,
        trace=trace,
        restore=None if given.restore is None else bytes(given.restore),
        state=NamedState(state),
    )
