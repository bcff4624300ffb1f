"""Checkpoints: one consistent cut through a run's stages and its named state."""

import asyncio
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

from ops.checkpoint import version1
from ops.checkpoint.cut import hold_calls
from ops.checkpoint.live_state import LiveState
from ops.checkpoint.named_state import NamedState
from ops.checkpoint.outline import difference, outline
from ops.checkpoint.resharing import LAYOUT, Resharing, why_not_reshared
from ops.checkpoint.secrets import listed_urls, secret_places
from ops.errors import CheckpointError
from ops.plan import REWRITES, Op, Rank, drawn_seeds
from ops.runtime import Failure, Label, Owner, Scope, Snapshot, Stage, State

if TYPE_CHECKING:
    from ops.checkpoint.checkpoint_file import CheckpointFile

R = TypeVar("R")

_KIND = "checkpoint"
_VERSION = 2
"""The version of what the record holds. The record's framing has a version of its own."""
_RELEASE_SECONDS = 1.0
"""How long closing waits for the file's lock to be given up, however short `close_timeout` is."""


class Checkpoints(Owner):
    """Takes, writes, reads and resumes the checkpoints of one run. docs/formats.md has their keys.

    It is a stage only so as to own the thread that encodes and writes.
    """

    _file: "CheckpointFile"

    def __init__(self, scope: Scope, plan: Op, named: NamedState, allow_pickle: bool) -> None:
        super().__init__(scope)
        self.bindings: dict[Hashable, Any] = {}
        """For each seed and cache of the plan, the one that this run uses."""
        self._plan = plan
        self._named = named
        self._resharing = Resharing.of(plan)
        self._allow_pickle = allow_pickle
        self._thread = self.thread()
        self._lock = asyncio.Lock()
        self._may_hold_file = False

    async def read(self, source: str | bytes | None) -> State | None:
        """The checkpoint in `source`, checked against this run; `None` if there is none yet."""
        saved: State | None = None
        if isinstance(source, str):
            if (make_room := getattr(self._plan, "make_room_for", None)) is not None:
                await self._in_thread(make_room, source)
            self._file = await self._in_thread(_checkpoint_file, source)
            # A writer is refused before it has changed any file or actor.
            if getattr(self._plan, "always_saves", False):
                self._may_hold_file = True
                await self._in_thread(self._file.claim)
        if source is not None and (saved := await self._in_thread(self._decode, source)):
            self._check(saved)
        own = dict.fromkeys(op.kept for op in self._plan.walk() if op.kept)
        kept = list(own | dict.fromkeys(drawn_seeds(self._plan.walk())))
        states = [None] * len(kept) if saved is None else saved["kept"]
        if len(states) == len(own):  # Older ones lack the seeds of a dataset in `from_iterable`.
            states = [*states, *[None] * (len(kept) - len(own))]
        if len(states) != len(kept):
            raise CheckpointError("the checkpoint is of a pipeline that shares other datasets")
        self.bindings = {each: each.bind(state) for each, state in zip(kept, states, strict=True)}
        if saved is not None and "graph" not in saved:
            rank = [each for each in kept if isinstance(each, Rank)][-1]
            self.bindings[rank] = rank.bind(saved["ranks"]["position"])
        elif saved is not None and self._resharing is not None:
            self._resharing.given_before = (saved.get("ranks") or {}).get("given")
        return saved

    def _check(self, saved: State) -> None:
        if saved["version"] == 1:
            saved["rewrites"] = version1.REWRITES
        if saved["version"] > _VERSION or not REWRITES.issuperset(saved["rewrites"]):
            raise CheckpointError("the checkpoint is from a newer release of aiodataset")
        if reason := difference(saved["outline"], self._plan.walk()):
            self._check_resharing(saved, reason)
            saved.pop("graph", None)  # What the stages held was for another rank, or other batches.
            saved["ready"] = []
        self._named.check(saved["state"])

    def _check_resharing(self, saved: State, reason: str) -> None:
        """Refuse a checkpoint that differs for this `reason`, unless it can be shared out anew."""
        ops, theirs = list(self._plan.walk()), saved["outline"]
        if self._resharing is not None and saved.get("ranks"):
            if not (other := difference(theirs, ops, dict.fromkeys(self._resharing.tail, LAYOUT))):
                return
            reason = other
        elif self._plan.properties.share and not difference(
            theirs, ops, dict.fromkeys(ops, LAYOUT)
        ):
            reason += why_not_reshared(self._plan)
        raise CheckpointError(f"the checkpoint is of another pipeline: {reason}")

    async def resume(self, saved: State, root: Stage) -> None:
        """Bring the stages and the named state to `saved`. If that fails, no actor has changed."""
        before = None
        try:
            # The functions that open inner datasets are called again. They must see the saved
            # state, and whatever they write has been counted in it already.
            if saved["recalls"]:
                before, large = await self._named.export()
                before = await self._detached(before) if large else before
                await self._named.load(await self._detached(saved["state"]))
            states = await self._detached(saved["state"])
            if "graph" in saved:
                await root.restore(saved["graph"])
            await self._named.load(states)
        except BaseException as error:
            if before is not None:
                await self._named.load(before)
            if isinstance(error, LookupError | TypeError | ValueError):
                raise CheckpointError(f"the checkpoint does not fit: {error!r}") from error
            raise

    async def _detached(self, states: dict[str, Any]) -> dict[str, Any]:
        if self._named.has_only_actors:
            return states
        return await self._in_thread(self._named.detached, states)

    async def take(
        self, root: Stage, unread: Callable[[], list[Any]], epoch: int, path: str | None
    ) -> bytes:
        """A checkpoint, which is also written to `path`. `unread` gives what the stream holds."""
        run = self.run
        if asyncio.current_task() in run.calls.running:
            raise CheckpointError("a checkpoint waits for running calls, so none can take one")
        async with self._lock:
            try:
                if not self._position_is_enough(root, unread()):
                    with self.meter.span("wait", "wait for running calls"):
                        await hold_calls(run)
                cut = self._cut(root, unread(), epoch)
                cut["state"], large = await self._named.export()
                # Still on hold, as a function may change an element or its state in place.
                data = await self._in_thread(self._encode, cut, large)
            finally:
                run.calls.hold(False)
            if path is not None:
                self._may_hold_file = True
                await self._in_thread(self._file.write, data)
        return data

    def on_stop(self) -> None:
        if self._may_hold_file:  # In the thread, so that it comes after a write under way.
            self._thread.submit(self._file.release)

    async def wait_for_work(self, deadline: float) -> None:
        if self._may_hold_file:  # Or the run that follows this one could be refused.
            deadline = max(deadline, self.run.loop.time() + _RELEASE_SECONDS)
        await super().wait_for_work(deadline)

    def _progress(self, root: Stage, ready: list[Any]) -> State | None:
        return self._resharing.progress(root, self.meter, len(ready)) if self._resharing else None

    def _position_is_enough(self, root: Stage, ready: list[Any]) -> bool:
        """Whether all that was made ahead can be made again. Named state may count it already."""
        return self._named.is_empty and self._progress(root, ready) is not None

    def _cut(self, root: Stage, ready: list[Any], epoch: int) -> State:
        if (culprit := self.run.unresumable) is not None:
            raise CheckpointError(cannot_save(culprit))
        cut = {
            "version": _VERSION,
            "rewrites": sorted(root.scope.rewrites),
            "epoch": epoch,
            "kept": [each.save() for each in self.bindings.values()],
        }
        if self._resharing is not None:
            cut["ranks"] = self._progress(root, ready)
        if self._position_is_enough(root, ready):
            return cut | {"ready": [], "recalls": False}
        snapshot = Snapshot()
        if snapshot.rewind(root, len(ready)):  # A position is smaller than the elements.
            ready = []
        graph, stages = snapshot.of(root), snapshot.complete()
        return cut | {
            "ready": ready[::-1],
            "stages": stages,
            "graph": graph,
            "recalls": snapshot.reopens,
        }

    def _encode(self, cut: State, large: list[LiveState]) -> bytes:
        from ops.storage import codec  # Not at the top, so that importing stays quick.

        cut["outline"] = outline(self._plan.walk())
        frozen = {key: copy for state in large for key, (_, copy) in state.frozen.items()}
        with ExitStack() as checks:
            for state in large:
                checks.enter_context(state.unchanged())
            options = self._codec_options(secrets=self._secret_places)
            return codec.dumps(cut, share=True, frozen=frozen, **options)

    @cached_property
    def _secret_places(self) -> dict[str, int]:
        return secret_places(listed_urls(self._plan))

    def _codec_options(self, **more: Any) -> dict[str, Any]:
        return {"kind": _KIND, "allow_pickle": self._allow_pickle, **more}

    def _decode(self, source: str | bytes) -> Any:
        from ops.storage import codec

        options = self._codec_options(secrets=listed_urls(self._plan))
        if isinstance(source, bytes):
            return codec.loads(source, **options)
        return self._file.read(partial(codec.load_only, **options))

    async def _in_thread(self, job: Callable[..., R], *args: object) -> R:
        if self.run.error is not None:
            raise self.run.error
        try:
            return await self._thread.call(partial(_carrying_errors, job, *args))
        except Failure as failure:
            raise failure.error from failure.error.__cause__


def cannot_save(source: Label) -> str:
    """The message for a stage that reads an iterator with no position."""
    return (
        f"cannot save the position of an iterator in the stage {source}. Give the source "
        'state_dict and load_state_dict methods; or pass resume="replay" if it gives the same '
        'elements each time, or resume="live" if it can simply go on.'
    )


def _carrying_errors(job: Callable[..., R], *args: object) -> R:
    try:
        return job(*args)
    except Exception as error:
        raise Failure(error) from None


def _checkpoint_file(path: str) -> "CheckpointFile":
    from ops.checkpoint.checkpoint_file import CheckpointFile
    from ops.storage.atomic import remove_abandoned_drafts

    remove_abandoned_drafts(path)
    return CheckpointFile(path)
