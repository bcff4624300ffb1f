"""The first half of `batch` on blocks: finds the rows of each batch."""

from typing import Any

from ops.elements.block import Block
from ops.runtime import Holding, Scope, Snapshot, Stage, State, pull_until

_GROUPS_AT_A_TIME = 16
_ROWS_TOGETHER = 512
"""Small groups are pulled together, up to so many rows, to share the fixed cost of a block."""


class GroupStage(Stage):
    """Gives each batch's rows as a list of blocks, in their `plain` form.

    With a `timeout`, it also closes a group that many seconds after its first row.
    """

    def __init__(
        self, scope: Scope, upstream: Stage, size: int, drop_remainder: bool, timeout: float | None
    ) -> None:
        super().__init__(scope, upstream)
        self._size = size
        self._drop_remainder = drop_remainder
        self._timeout = timeout
        self._deadline = 0.0
        self.on_stop()

    def on_stop(self) -> None:
        self._group: list[Block] = []
        self._missing = self._size
        self._rest: list[Block] = []
        """What has been pulled, and is in no group yet."""

    @property
    def buffered(self) -> int:
        return sum(map(len, self._group + self._rest))

    def holding(self, supplier: Stage) -> Holding:
        return Holding(len(self._group) + len(self._rest))

    async def _pull(self, n: int) -> list[Any]:
        while not (groups := self._whole_groups(min(n, _GROUPS_AT_A_TIME))):
            if self._group and self._timeout is not None:
                blocks = await pull_until(self.upstream, self._missing, self._deadline)
            else:
                more = min(n - 1, _GROUPS_AT_A_TIME - 1, _ROWS_TOGETHER // self._size)
                blocks = await self.upstream.pull(self._missing + more * self._size)
            if not blocks:
                if blocks is not None and not self.run.finishing:
                    self.upstream.stop()
                is_due = self._group and (blocks is None or self.may_flush())
                return [self._close_group()] if is_due and not self._drop_remainder else []
            self._rest = blocks
            if self.run.slicer.spent():  # Making the block may have taken all of the slice.
                await self.run.slicer.next_slice()
        return groups

    def _whole_groups(self, most: int) -> list[Any]:
        groups: list[Any] = []
        while self._rest and len(groups) < most:
            if not self._group and self._timeout is not None:
                self._deadline = self.run.loop.time() + self._timeout
            block = self._rest.pop(0)
            if len(block) > self._missing:
                self._rest.insert(0, block[self._missing :])
                block = block[: self._missing]
            self._group.append(block)
            self._missing -= len(block)
            if not self._missing:
                groups.append(self._close_group())
        return groups

    def _close_group(self) -> list[Any]:
        group, self._group, self._missing = self._group, [], self._size
        return [block.plain() for block in group]

    def save(self, snapshot: Snapshot) -> State:
        blocks = [block.plain() for block in self._group + self._rest]
        return super().save(snapshot) | {"blocks": blocks}

    async def _restore(self, state: State) -> None:
        self._rest = [Block(*plain) for plain in state["blocks"]]
        await super()._restore(state)
