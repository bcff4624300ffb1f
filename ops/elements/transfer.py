"""Turns an element's arrays into PyTorch's tensors, and brings those to a device.

A copy to a GPU overlaps the training step only if it is queued early, and on a CUDA stream other
than the step's. So it has two halves: `start` runs ahead in a thread, and `finish` in the
consumer's.
"""

import contextlib
import copy
from collections import UserDict
from collections.abc import Callable
from functools import cache
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from ops import tensors
from ops.elements import structure

_WITH_STREAMS = ("cuda", "xpu")
_LEFT_ALONE = frozenset({int, float, bool, str, bytes, type(None)})
_LONG_DOUBLES = "gG"


class Started(NamedTuple):
    """An element whose tensors may still be on their way."""

    element: Any
    arrived: Any
    """The event that follows the copies on their stream, if there is one."""


class Transfer:
    """Serves one pass. Make it in the consumer's thread, whose current device "cuda" stands for."""

    def __init__(self, device: Any, pin_memory: bool) -> None:
        torch = self._torch = tensors.torch()
        self._device = device
        self._stream = None
        to_gpu = device is not None and device.type in _WITH_STREAMS
        self._gpus = torch.get_device_module(device if to_gpu else "cuda")
        self._pins = pin_memory and self._gpus.is_available()
        if to_gpu or self._pins:
            given = device.index if to_gpu else None
            self._index = self._gpus.current_device() if given is None else given
        if to_gpu:
            self._device = torch.device(device.type, self._index)
            self._stream = _stream_for_copies(self._device)

    @property
    def copies(self) -> bool:
        """Whether `start` has enough to do to be run ahead."""
        return self._pins or (self._device is not None and self._device.type != "cpu")

    def start(self, element: Any) -> Started:
        """Make the tensors, pin them, and queue their copies. `element` is left as it is."""
        if self._stream is not None:
            with self._gpus.device(self._index), self._gpus.stream(self._stream):
                return Started(_map(self._send, element), self._stream.record_event())
        # In a new thread, pinning would otherwise set up GPU 0, on every rank.
        with self._gpus.device(self._index) if self._pins else contextlib.nullcontext():
            return Started(_map(self._send, element), None)

    def finish(self, started: Started) -> Any:
        """The element, for work on the caller's current stream. This does not wait for the GPU."""
        if started.arrived is not None:
            self._gpus.current_stream(self._device).wait_event(started.arrived)
        return started.element if self._device is None else _map(self._receive, started.element)

    def _send(self, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | np.generic):
            leaf = _as_tensor(leaf)
        if not isinstance(leaf, self._torch.Tensor):
            return leaf.pin_memory() if self._pins and _has_method(leaf, "pin_memory") else leaf
        if not (leaf.is_cpu and self.copies and tensors.is_dense(leaf)):
            return leaf
        leaf = leaf.pin_memory() if self._pins else leaf
        # The allocator of pinned memory keeps it until the copy is done, though we let go of it.
        return leaf if self._stream is None else leaf.to(self._device, non_blocking=True)

    def _receive(self, leaf: Any) -> Any:
        is_tensor = isinstance(leaf, self._torch.Tensor)
        if is_tensor and self._stream is not None and leaf.device == self._device:
            if tensors.is_dense(leaf):
                # Or else, once it is freed, the next copy could overwrite what a step still reads.
                leaf.record_stream(self._gpus.current_stream(self._device))
            return leaf
        # We cannot reach the tensors in an object of the user's, so it is moved on this stream.
        return leaf.to(self._device) if is_tensor or _has_method(leaf, "to") else leaf


def available_device(name: Any) -> Any:
    """That device, having checked that there is one. This does not yet set up CUDA."""
    device = tensors.torch().device(name)
    module: Any = getattr(tensors.torch(), device.type, None)
    if hasattr(module, "is_available") and not module.is_available():
        raise ValueError(
            f"device={str(device)!r}, but PyTorch finds no such device here. To stay on the CPU, "
            "leave device out."
        )
    return device


@cache
def _stream_for_copies(device: Any) -> Any:
    """One for all passes, since PyTorch gives freed memory only to the stream that allocated it."""
    return tensors.torch().get_device_module(device).Stream(device)


def _as_tensor(value: Any) -> Any:
    """A tensor that shares the memory of a numeric array, where PyTorch can. The rest is kept."""
    dtype = value.dtype
    if dtype.kind not in "biufc" or dtype.char in _LONG_DOUBLES or np.ma.isMaskedArray(value):
        return value
    array = np.asarray(value)
    strides_fit = all(stride >= 0 and stride % dtype.itemsize == 0 for stride in array.strides)
    # There are no read-only tensors, and a write to a read-only mapping would kill the process.
    if not (array.flags.writeable and array.flags.aligned and dtype.isnative and strides_fit):
        array = array.astype(dtype.newbyteorder("="), order="C")
    # Of two names for one type, such as `ulong` and `ulonglong`, PyTorch may know only one.
    return tensors.torch().from_numpy(array.view(array.dtype.str))


def _has_method(value: Any, name: str) -> bool:
    return callable(getattr(type(value), name, None))


def _moves_itself(value: Any) -> bool:
    """Whether a structure is better left to its own `to`.

    A part of a `PackedSequence` has to stay on the CPU, and a `TensorDict` would become a dict.
    """
    is_special = isinstance(value, tuple) or structure.may_be_lazy(type(value))
    return is_special and _has_method(value, "to")


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to each leaf, also in lists and in arrays of objects.

    What has no leaf changed is not made again.
    """
    kind = type(value)
    if kind in _LEFT_ALONE:
        return value
    of_objects = kind is np.ndarray and value.dtype == object
    if kind is list or of_objects:
        parts = value.ravel().tolist() if of_objects else value
    elif structure.is_structure(kind) and not _moves_itself(value):
        parts = structure.parts(value)
    else:
        return function(value)
    mapped = [_map(function, part) for part in parts]
    if all(map(is_, mapped, parts)):
        return value
    if of_objects:
        return np.fromiter(mapped, object, len(mapped)).reshape(value.shape)
    if isinstance(value, UserDict):  # `rebuild` would drop a tokenizer's offsets, which still hold.
        value = copy.copy(value)
        value.data = dict(zip(value.data, mapped, strict=True))
        return value
    return mapped if kind is list else structure.rebuild(value, mapped)
