"""`Loader`, which takes the place of PyTorch's `DataLoader`. It needs the extra `torch`."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from ops.checkpoint.named_state import NamedState
from ops.checkpoint.resharing import Resharing
from ops.elements.transfer import Transfer, available_device
from ops.errors import CheckpointError
from ops.extras import require
from ops.operators.cache import Memory, refilling
from ops.operators.prepare_ahead import Preparations, PrepareAhead
from ops.plan import drawn_seeds
from ops.remote.torch_ranks import on_all_ranks
from ops.runtime import MAX_BYTES
from pipeline.blocking import BlockingStream
from pipeline.dataset import Dataset
from pipeline.dsl import checks
from pipeline.dsl.base import declare

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "torch", "pipeline.torch")

__all__ = ["Loader"]

_VERSION = 1
_KEYS = frozenset(
    {"version", "epoch", "epoch_is_set", "seeds", "in_pass", "length", "left", "snapshot"}
)
_COPIES_AHEAD = 2
_END: Any = object()


class Loader(torch.utils.data.IterableDataset):
    """Gives a dataset's elements, which are usually batches, with numeric arrays as tensors.

    A tensor shares its array's memory, unless that is read-only or laid out in a way that PyTorch
    cannot use. With `device` or `pin_memory`, the next batches are copied while you work on this
    one. `stop_together` ends a pass on all ranks of `torch.distributed` when the first runs dry.
    `state`, `allow_pickle` and `trace` are those of `Dataset.open`. Each pass replaces the trace.

    Each pass is the next epoch. One that you break out of stays open, so that `state_dict` can
    tell where it stands, until the next begins or the loader is closed or dropped.

    >>> batches = Dataset.range(6).batch(2)
    >>> loader, resumed = Loader(batches), Loader(batches)
    >>> next(iter(loader))
    tensor([0, 1])
    >>> resumed.load_state_dict(loader.state_dict())
    >>> list(resumed)
    [tensor([2, 3]), tensor([4, 5])]
    >>> loader.close()
    """

    batch_sampler = None
    """Lightning expects it beside `sampler`."""

    def __init__(
        self,
        dataset: Dataset[Any],
        *,
        device: Any = None,
        pin_memory: bool = False,
        state: Mapping[str, object] | None = None,
        stop_together: bool = False,
        allow_pickle: bool = False,
        trace: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise TypeError(
                f"Loader takes a pipeline.Dataset, not a {type(dataset).__name__}. For one of "
                "PyTorch's datasets, pass Dataset.from_indexable(it).shuffle().batch(size)."
            )
        NamedState(state)  # Only to check it now.
        self.dataset = dataset
        self._label = declare("Loader", None)
        self._device = None if device is None else available_device(device)
        self._pin_memory = bool(pin_memory)
        self._stop_together = bool(stop_together)
        self._options: dict[str, Any] = {"state": state, "allow_pickle": allow_pickle}
        self._trace = None if trace is None else checks.local_path("trace", trace)
        self._next_epoch: int | None = None
        """`None` as long as the dataset's own count of its runs decides."""
        self._epoch_is_set = False
        self._trainer_has_set_epoch = self._trainer_reads_ahead = False
        self._pass: _Pass | None = None
        """The one that was read last, or has been loaded; `None` between passes."""

    def __iter__(self) -> Iterator[Any]:
        if torch.utils.data.get_worker_info() is not None:
            raise RuntimeError(
                "a Loader cannot run in a DataLoader's worker, as each worker would give all the "
                "data. Iterate over the Loader itself, and for parallel work give the dataset's "
                "map num_parallel_calls= or an executor=."
            )
        if self._pass is not None and self._pass.has_begun:
            self._leave_pass()
        return _Batches(self)

    def __len__(self) -> int:
        """The number of elements in a whole pass, if that is known."""
        if self._stop_together:
            raise TypeError("a Loader with stop_together has no length, as other ranks decide it")
        if (length := self.dataset.cardinality()) < 0:
            raise TypeError("this Loader has no length, as its dataset's is unknown or infinite")
        return length

    def __bool__(self) -> bool:
        return True

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as a trainer sends to the processes that it spawns, is between passes."""
        if self._pass is not None and not self._pass.has_begun:
            raise TypeError(
                "a Loader cannot be pickled with a pass that has been loaded. Call "
                "load_state_dict on the copy instead."
            )
        return vars(self) | {"_pass": None}

    @property
    def epoch(self) -> int:
        """The epoch of the pass that is under way or has been loaded, or else of the next."""
        if self._pass is not None:
            return self._pass.epoch
        return self.dataset._epochs.upcoming() if self._next_epoch is None else self._next_epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the passes to come. From now on, nothing else changes it.

        A pass that has been loaded goes on if it is of this epoch, and is given up if not.
        """
        self._choose_epoch(epoch)
        self._epoch_is_set = True

    @property
    def sampler(self) -> _Sampler:
        """Has a `set_epoch`, for trainers that look for it here, as Lightning's does."""
        return _Sampler(self)

    def state_dict(self) -> dict[str, Any]:
        """What follows the last element that was read, and the named `state` as it is now.

        It holds only bytes and numbers, so `torch.load` takes it with `weights_only=True`.
        """
        current = self._pass
        unread = current.last if current is not None and self._trainer_reads_ahead else []
        left = None if current is None or current.left is None else current.left + len(unread)
        if current is not None and left == 0 and not current.reach_end():
            left = current.left = None  # Its source is a list that has grown.
        if current is not None and left != 0:
            snapshot = current.snapshot(unread)
        else:  # There is no position to save, so this fits any rank and any batch size.
            with self._open_empty_run(None) as stream:
                snapshot = stream.snapshot()
        return {
            "version": _VERSION,
            "epoch": self.epoch,
            "epoch_is_set": self._epoch_is_set,
            "seeds": [seed.value for seed in drawn_seeds(self.dataset._op.walk())],
            "caches": [cache.filled_in for cache in self._caches()],
            "in_pass": current is not None,
            "length": self.dataset.cardinality(),
            "left": left,
            "snapshot": snapshot,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the named `state` at once, and go on from there at the next read.

        If it does not fit, this raises `CheckpointError`, and the loader is as it was. But an
        object in `state` may raise an error of its own, once those before it have been loaded.
        """
        if not (isinstance(state_dict, Mapping) and "version" in state_dict):
            raise CheckpointError("load_state_dict takes what a Loader's state_dict returned")
        if state_dict["version"] != _VERSION or not _KEYS.issubset(state_dict):
            raise CheckpointError("the Loader's state is damaged, or from a newer release")
        if len(seeds := drawn_seeds(self.dataset._op.walk())) != len(state_dict["seeds"]):
            raise CheckpointError("the Loader's state is of a pipeline with other seeds")
        epoch, left, snapshot = state_dict["epoch"], state_dict["left"], state_dict["snapshot"]
        with refilling(self._caches(), state_dict.get("caches", ())):
            if state_dict["in_pass"] and left != 0:
                loaded: _Pass | None = _Pass(self, epoch, left, snapshot)
            else:
                with self._open_empty_run(snapshot):
                    loaded = _Pass(self, epoch, 0, None) if state_dict["in_pass"] else None
        if loaded is not None and left != 0:
            loaded.saved_length = state_dict["length"]
        # A snapshot brings the seeds for its own run only, and later epochs need them too.
        for seed, value in zip(seeds, state_dict["seeds"], strict=True):
            seed.value = value
        replaced, self._pass, self._next_epoch = self._pass, loaded, epoch
        self._epoch_is_set |= state_dict["epoch_is_set"]
        if replaced is not None:
            replaced.is_replaced = True
            replaced.close()

    def close(self) -> None:
        """End the pass that is under way, if there is one, and stop all its work."""
        if (current := self._pass) is not None:
            self._leave_pass()
            current.close()

    def _choose_epoch(self, epoch: int) -> None:
        self._next_epoch = checks.integer("epoch", epoch, least=0)
        if self._pass is not None and self._pass.epoch != epoch:
            self._leave_pass()

    def _set_epoch_for_trainer(self, epoch: int) -> None:
        # To tell which batch is the last of a loader with no length, Lightning always holds the
        # next one. That shows in its having read one already as it announces its first epoch.
        current, is_first = self._pass, not self._trainer_has_set_epoch
        self._trainer_has_set_epoch = True
        if is_first and current is not None and current.count == 1 and current.readers:
            self._trainer_reads_ahead = True
            if current.epoch != epoch and not self._epoch_is_set:
                self._label.warn(
                    f"The trainer announced epoch {epoch} only after it had begun to read epoch "
                    f"{current.epoch}, so this pass has that epoch's order. With a dataset of "
                    "unknown length, resume from a checkpoint of a training step, as Lightning's "
                    "ModelCheckpoint(every_n_train_steps=) saves."
                )
        if not self._epoch_is_set:
            self._choose_epoch(epoch)
        saved_length = self._pass and self._pass.saved_length
        if saved_length not in (None, length := self.dataset.cardinality()):
            self._label.warn(
                f"This epoch had {saved_length} batches when it was saved, and has {length} now. "
                "Lightning goes on from its own count of them, so it may end the epoch early or "
                "leave out its validation. Keep the batch size times the number of ranks as it "
                "was, or resume from the end of an epoch."
            )

    def _leave_pass(self) -> None:
        """Let go of the pass. It closes once no iterator has it either."""
        left, self._pass = self._pass, None
        if left is not None and left.left == 0 and left.has_begun:
            left.reach_end()  # A consumer that knows the length need not have asked for more.
            left.close()

    def _begin_pass(self) -> _Pass:
        if self._pass is None or self._pass.has_begun:
            epoch = self._next_epoch
            if not self._epoch_is_set:  # So that a loader that is made again goes on from here.
                epoch = self.dataset._epochs.begin(epoch, resumed=True)
            self._pass = _Pass(self, epoch or 0, self._length_to_count(), None)
        elif not self._epoch_is_set:
            self.dataset._epochs.begin(self._pass.epoch, resumed=True)
        self._pass.has_begun = True
        return self._pass

    def _length_to_count(self) -> int | None:
        """The length of a pass, if a state at its end should do without a position.

        One that can be shared out anew needs it: other ranks may have an element more.
        """
        length = self.dataset.cardinality()
        counts = length >= 0 and not self._stop_together and Resharing.of(self.dataset._op) is None
        return length if counts else None

    def _read(self, current: _Pass) -> Any:
        self._pass = current
        if not self._epoch_is_set:
            self._next_epoch = max(self._next_epoch or 0, current.epoch + 1)
        element = current.read()
        if self._stop_together and not on_all_ranks(element is not _END):
            element = _END
        if element is _END:
            self._pass = None
            current.close()
            raise StopIteration
        return current.as_tensors(element)

    def _caches(self) -> list[Memory]:
        kept = dict.fromkeys(op.kept for op in self.dataset._op.walk())
        return [each for each in kept if isinstance(each, Memory)]

    def _open_empty_run(self, restore: bytes | None) -> BlockingStream[Any]:
        """A run whose snapshots hold only the named state."""
        return Dataset.range(0).open_sync(restore=restore, **self._options)


class _Pass:
    """One run of a loader's dataset. It does not refer to the loader, so it closes with that."""

    def __init__(self, loader: Loader, epoch: int, left: int | None, restore: bytes | None) -> None:
        self.epoch = epoch
        self.left = left
        """How many elements are still to come, if they are counted."""
        self.saved_length: int | None = None
        """If it was loaded, that of a whole pass on the ranks that saved it."""
        self.count = 0
        """How many elements have been read since it was opened."""
        self.last: list[Any] = []
        """The last of them, if there is one."""
        self.readers: weakref.WeakSet[_Batches] = weakref.WeakSet()
        self.has_begun = self.is_replaced = self.is_closed = False
        self._transfer = Transfer(loader._device, loader._pin_memory)
        self._preparations = Preparations(self._transfer.start)
        ahead = _COPIES_AHEAD if self._transfer.copies else 0
        dataset = Dataset.range(0) if left == 0 else loader.dataset
        dataset = dataset._then(loader._label, PrepareAhead, ahead, MAX_BYTES, self._preparations)
        trace = None if left == 0 else loader._trace
        self.stream = dataset.open_sync(
            epoch=epoch, restore=restore, trace=trace, **loader._options
        )
        self.stream.__enter__()

    def read(self) -> Any:
        """The next element, or `_END`."""
        element = _END if self.is_closed else next(self.stream, _END)
        if element is not _END:
            self.count, self.last = self.count + 1, [element]
            self.left = self.left and self.left - 1
        return element

    def reach_end(self) -> bool:
        """Whether no element is left. Only asking completes a cache, and the branch of a tap."""
        if (element := next(self.stream, _END)) is not _END:
            self.stream._ready.append(element)
        return element is _END

    def snapshot(self, unread: list[Any]) -> bytes:
        """As if the `unread` elements, which are the last that were read, were still to come."""
        ready = self.stream._ready
        ready += unread
        try:
            return self.stream.snapshot()
        finally:
            del ready[len(ready) - len(unread) :]

    def as_tensors(self, element: Any) -> Any:
        return self._transfer.finish(self._preparations.of(element))

    def close(self) -> None:
        self.is_closed, self.last = True, []
        # As a dropped iterator: we cannot tell that the consumer has dealt with its last element.
        self.stream.__exit__(GeneratorExit, None, None)


class _Batches:
    """A loader's iterator. It can be read on after an error.

    Its pass begins at the first read, since trainers make iterators that they never use.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._pass: _Pass | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._pass is None or self._pass.is_replaced:
            self._pass = self._loader._begin_pass()
            self._pass.readers.add(self)
        if self._pass.is_closed:
            raise StopIteration
        return self._loader._read(self._pass)


class _Sampler:
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass only, unless `Loader.set_epoch` has been called."""
        self._loader._set_epoch_for_trainer(epoch)
