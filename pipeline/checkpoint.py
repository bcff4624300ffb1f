"""Checkpoints: one consistent cut through a run's stages and its named state."""

from __future__ import annotations

import asyncio
import copy
import inspect
import os
from collections.abc import Awaitable, Callable, Hashable, Mapping
from functools import partial
from itertools import zip_longest
from typing import Any, TypeVar

from ops.errors import CheckpointError
from ops.operators.iterators import has_state
from ops.operators.pausing import pause
from ops.runtime.failure import Failure
from ops.runtime.run import Scope
from ops.runtime.stage import Owner, Stage, State
from pipeline.plan import Node

R = TypeVar("R")

_KIND = "checkpoint"
_VERSION = 1
"""The version of what the record holds. The record's framing has a version of its own."""


def check_state(state: Mapping[str, object] | None) -> dict[str, Any]:
    """The argument `state` of `open`, checked."""
    if not isinstance(state, Mapping | None):
        raise TypeError('state must map names to objects, as in state={"vocab": vocab}')
    for name, holder in (state or {}).items():
        if not isinstance(name, str):
            raise TypeError(f"the names in state must be text, not {name!r}")
        if not (has_state(holder) or _is_actor(holder)):
            raise TypeError(
                f"state[{name!r}] is a {type(holder).__name__}, but must be an actor, or have "
                "state_dict and load_state_dict methods"
            )
    return dict(state or {})


class Checkpoints:
    """Takes, writes, reads and resumes the checkpoints of one run."""

    def __init__(
        self, scope: Scope, plan: Node, holders: Mapping[str, Any], allow_pickle: bool
    ) -> None:
        self.chores = Owner(scope)
        """Owns the thread that encodes and writes."""
        self.bindings: dict[Hashable, Any] = {}
        self._run = scope.run
        self._plan = plan
        self._holders = holders
        self._allow_pickle = allow_pickle
        self._thread = self.chores.thread()
        self._lock = asyncio.Lock()

    async def read(self, source: str | bytes | None) -> State | None:
        """The checkpoint in `source`, checked against this run; `None` if there is none yet."""
        saved = None if source is None else await self._in_thread(self._decode, source)
        if saved is not None:
            self._check(saved)
        kept = list(dict.fromkeys(node.kept for node in self._plan.walk() if node.kept))
        states = [None] * len(kept) if saved is None else saved["kept"]
        if len(states) != len(kept):
            raise CheckpointError("the checkpoint is of a pipeline that shares other datasets")
        self.bindings = {each: each.bind(state) for each, state in zip(kept, states, strict=True)}
        return saved

    async def resume(self, saved: State, root: Stage[Any]) -> None:
        """Bring the stages and the named state to `saved`. If that fails, no actor has changed."""
        before = None
        try:
            # The functions that open inner datasets are called again. They must see the saved
            # state, and whatever they write has been counted in it already.
            if saved["recalls"] and self._holders:
                before = await self._export()
                await self._import(saved["state"])
            await root.restore(saved["graph"])
            await self._import(saved["state"])
        except BaseException as error:
            if before is not None:
                await self._import(before)
            if isinstance(error, LookupError | TypeError | ValueError):
                raise CheckpointError(f"the checkpoint does not fit: {error!r}") from error
            raise

    async def take(
        self, root: Stage[Any], ready: list[Any], epoch: int, path: str | None = None
    ) -> bytes:
        """A checkpoint, which is also written to `path`. `ready` is what the stream holds."""
        run = self._run
        if asyncio.current_task() in run.calling:
            raise CheckpointError("a checkpoint waits for running calls, so none can take one")
        async with self._lock:
            try:
                await pause(run)
                cut = self._cut(root, ready, epoch)
                cut["state"] = await self._export()
                # Still paused, as a function may change an element or its state in place.
                data = await self._in_thread(self._encode, cut)
            finally:
                run.set_paused(False)
            if path is not None:
                await self._in_thread(_write, path, data)
        return data

    def _cut(self, root: Stage[Any], ready: list[Any], epoch: int) -> State:
        run = self._run
        if run.unresumable is not None:
            raise CheckpointError(
                f"cannot save the position of an iterator in the stage {run.unresumable}. Give the "
                'source state_dict and load_state_dict methods; or pass resume="replay" if it '
                'gives the same elements each time, or resume="live" if it can simply go on.'
            )
        run.recalls = False
        graph = root.snapshot()
        return {
            "version": _VERSION,
            "outline": self._plan.outline(),
            "epoch": epoch,
            "kept": [each.save() for each in self.bindings.values()],
            "ready": ready[::-1],
            "graph": graph,
            "recalls": run.recalls,
        }

    def _check(self, saved: State) -> None:
        if saved["version"] > _VERSION:
            raise CheckpointError("the checkpoint is from a newer release of aiodataset")
        for theirs, ours in zip_longest(saved["outline"], self._plan.outline()):
            if theirs != ours:
                raise CheckpointError(
                    f"the checkpoint is of another pipeline: it has {theirs or 'nothing'} where "
                    f"this one has {ours or 'nothing'}. If only a function was renamed, give its "
                    "operator the old name with name=."
                )
        if saved["state"].keys() != self._holders.keys():
            raise CheckpointError(
                f"the checkpoint holds the state {sorted(saved['state'])}, but this run was "
                f"opened with {sorted(self._holders)}"
            )
        for name, holder in self._holders.items():
            if _is_actor(holder):
                holder._check_state(saved["state"][name])

    async def _export(self) -> dict[str, Any]:
        # Plain objects first, in the same turn of the loop as the stages' snapshot.
        states = {}
        for name, holder in self._in_order():
            if _is_actor(holder):
                states[name] = await holder._export_state()
            else:
                states[name] = copy.deepcopy(await _result(holder.state_dict()))
        return states

    async def _import(self, states: Mapping[str, Any]) -> None:
        # Plain objects first: only they can still refuse.
        for name, holder in self._in_order():
            if _is_actor(holder):
                await holder._import_state(states[name])
            else:
                await _result(holder.load_state_dict(copy.deepcopy(states[name])))

    def _in_order(self) -> list[tuple[str, Any]]:
        return sorted(self._holders.items(), key=lambda item: _is_actor(item[1]))

    def _encode(self, cut: State) -> bytes:
        from ops.storage import codec  # Not at the top, so that importing stays quick.

        return codec.dumps(cut, kind=_KIND, allow_pickle=self._allow_pickle)

    def _decode(self, source: str | bytes) -> Any:
        from ops.storage import codec

        if isinstance(source, bytes):
            return codec.loads(source, kind=_KIND, allow_pickle=self._allow_pickle)
        try:
            with open(source, "rb") as file:
                return codec.load_only(file, kind=_KIND, allow_pickle=self._allow_pickle)
        except FileNotFoundError:
            if os.path.isdir(os.path.dirname(source)):
                return None
            raise CheckpointError(
                f"the folder for the checkpoint {source} does not exist"
            ) from None
        except (CheckpointError, OSError) as error:
            raise CheckpointError(f"cannot resume from {source}: {error}") from error

    async def _in_thread(self, job: Callable[..., R], *args: object) -> R:
        if self._run.error is not None:
            raise self._run.error
        try:
            return await self._thread.call(partial(_carrying_errors, job, *args))
        except Failure as failure:
            raise failure.error from failure.error.__cause__


def _carrying_errors(job: Callable[..., R], *args: object) -> R:
    try:
        return job(*args)
    except Exception as error:
        raise Failure(error) from None


def _write(path: str, data: bytes) -> None:
    from ops.storage.atomic import atomic_write

    try:
        with atomic_write(path) as file:
            file.write(data)
    except OSError as error:
        raise CheckpointError(f"cannot write the checkpoint {path}: {error}") from error


def _is_actor(holder: object) -> bool:
    return hasattr(holder, "_export_state")


async def _result(value: R | Awaitable[R]) -> Any:
    return await value if inspect.isawaitable(value) else value
