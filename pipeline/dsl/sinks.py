"""`write`, which runs a dataset into a sink of the user's own."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, cast

from ops.checkpoint.named_state import has_state
from ops.plan import Plan
from pipeline.dsl import checks
from pipeline.dsl.base import Base, T
from pipeline.dsl.writers import writer_label
from pipeline.stream import Options, Stream

if TYPE_CHECKING:
    from pipeline.extend import Sink

_SINK = "<sink>"
"""The name under which a checkpoint holds the sink's own state."""


class Sinks(Base[T]):
    async def write(
        self,
        sink: Sink[T],
        *,
        batch_size: int = 1000,
        wait: checks.Seconds | None = 1.0,
        stop: asyncio.Event | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        state: Mapping[str, object] | None = None,
        allow_pickle: bool = False,
        trace: str | os.PathLike[str] | None = None,
    ) -> int:
        """Run to the end, give the elements to `sink.write` in lists, and return their number.

        A list goes when it has `batch_size` elements, or `wait` seconds after its first. Setting
        `stop` finishes the run gracefully: the sources pause, and what they gave is written.

        With `checkpoint`, a local file, the run saves after each list and resumes from there, so
        a crash repeats one list at most, and a failed element those written since it failed. If
        the sink has `commit` and `restore`, it stores the checkpoints itself, and a source that can
        resume repeats nothing. Either way `stop` leaves open windows for the next run, and the
        number includes what earlier runs have written. `trace` is that of `open`.

        >>> class Printer:
        ...     async def write(self, elements):
        ...         print(elements)
        >>> asyncio.run(Dataset.range(5).write(Printer(), batch_size=3))
        [0, 1, 2]
        [3, 4]
        5
        """
        # Not at the top, so that importing stays quick.
        from ops.operators.sink import Write, WriteStage
        from ops.runtime.methods import Methods, entered

        commits = _check_sink(sink, checkpoint)
        if not isinstance(stop, asyncio.Event | None):
            raise TypeError(f"stop must be an asyncio.Event, not a {type(stop).__name__}")
        size = checks.integer("batch_size", batch_size, least=1)
        seconds = None if wait is None else checks.seconds("wait", wait)
        op = Write(writer_label("write", None), (self._op,), size, seconds)
        if has_state(sink) and isinstance(state, Mapping | None):
            state = {**(state or {}), _SINK: sink}
        given = Options(
            checkpoint=checkpoint, allow_pickle=allow_pickle, commits=commits, trace=trace
        )
        options = checks.run_options(given, state)

        async with entered(sink), Methods(sink) as methods:
            commit = partial(methods.call, "commit") if commits else None
            if commits:
                options = options._replace(restore=_snapshot(await methods.call("restore")))
            # It counts as a run of `self`.
            async with Stream[list[T]](Plan(op), self._epochs, options) as stream:
                if stop is not None:
                    await stream._finish_on(stop)
                while True:
                    if any(batches := await stream._pull(1)):
                        with stream._meter.span("call", "sink.write"):
                            await methods.call("write", batches[0])
                    # At the end too: functions may have run for elements that were dropped.
                    await stream._save_progress(commit, optional=bool(batches))
                    if not batches:
                        return cast(WriteStage, stream._root).written


def _check_sink(sink: object, checkpoint: object) -> bool:
    """Refuse what is no sink, and return whether it commits."""
    write, commit, restore = (
        callable(getattr(sink, name, None)) for name in ("write", "commit", "restore")
    )
    if not write or isinstance(sink, type):
        raise TypeError(
            f"sink must be an object with a method write(elements), not {sink!r}. "
            "See pipeline.extend.Sink. For files, use to_jsonl and the other writers."
        )
    if commit != restore:
        raise TypeError(f"{type(sink).__name__} needs both commit and restore, or neither")
    if commit and checkpoint is not None:
        raise ValueError(
            f"{type(sink).__name__} commits its own checkpoints, so leave out checkpoint="
        )
    return commit


def _snapshot(restored: object) -> bytes | None:
    if not isinstance(restored, bytes | bytearray | memoryview | None):
        raise TypeError(
            f"restore returned a {type(restored).__name__}, but must return the bytes that were "
            "last given to commit, or None"
        )
    return None if restored is None else bytes(restored)
