"""`distribute` on blocks."""

from typing import Any

from ops.elements.block import Block
from ops.operators.distribute import DistributeStage
from ops.runtime import Snapshot, State


class DistributeBlocksStage(DistributeStage):
    """Takes and gives blocks. Each row that it holds back is a block of its own."""

    def absorb(self, chunk: list[Block]) -> list[Block]:
        block = chunk[0] if len(chunk) == 1 else Block.join(chunk)
        start, self.position = self.position, self.position + len(block)
        if self._remainder == "pad":
            rows = range(min(self._index - start, len(block)))
            self._padding += [_row(block, number) for number in rows]
        if len(own := block[(self._index - start) % self._size :: self._size]):
            self._held += [own[:-1], _row(own, len(own) - 1)] if self._waits() else [own]
        ready = [each for each in self._release() if len(each)]
        return [Block.join(ready)] if len(ready) > 1 else ready

    def save(self, snapshot: Snapshot) -> State:
        state = super().save(snapshot)
        return state | {key: [block.plain() for block in state[key]] for key in _BLOCKS}

    async def _restore(self, state: State) -> None:
        blocks: dict[str, Any] = {key: [Block(*each) for each in state[key]] for key in _BLOCKS}
        await super()._restore(state | blocks)


_BLOCKS = ("out", "held", "padding")


def _row(block: Block, number: int) -> Block:
    """A copy, which does not keep the whole block alive."""
    return Block.join([block[number : number + 1]])
