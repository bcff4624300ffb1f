"""Parallel calls of `map_batch` with a key, where one call has the keys of all its elements."""

from collections import deque
from collections.abc import Hashable
from typing import cast

from ops.calls.parallel_stage import ParallelMapStage
from ops.calls.window import Call


class KeyedBatchStage(ParallelMapStage):
    """A call's `key` is a tuple of distinct keys. It waits for each earlier call that shares one.

    So `_blocked` has a line for each key, and a call stays in its lines until it has ended.
    """

    def _free_places(self) -> int:
        # A window that is sized for single elements would hold too many batches.
        return min(super()._free_places(), 4 * self._limit - self._admitted - len(self.items))

    def _enqueue(self, call: Call) -> None:
        for key in _keys(call.key):
            self._blocked.setdefault(key, deque()).append(call)
        self._run_if_first(call)

    def _unblock(self, key: Hashable) -> None:
        following: dict[Call, None] = {}
        for each in _keys(key):
            (line := self._blocked[each]).popleft()
            if line:
                following[line[0]] = None
            else:
                del self._blocked[each]
        for call in following:
            self._run_if_first(call)
        self._start_runners()

    def _run_if_first(self, call: Call) -> None:
        if all(self._blocked[key][0] is call for key in _keys(call.key)):
            self._runnable.append(call)


def _keys(key: Hashable) -> tuple[Hashable, ...]:
    return cast("tuple[Hashable, ...]", key)
