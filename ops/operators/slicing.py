"""The operators that choose or number elements by their position."""

from itertools import compress
from typing import Any

from ops.elements.draws import draws
from ops.runtime.run import Scope
from ops.runtime.stage import Stage
from ops.runtime.transform import Transform


class Take(Stage[Any]):
    """Stops its input as soon as the last element is out."""

    passive = True
    saved = ("_left",)

    def __init__(self, scope: Scope, upstream: Stage[Any], count: int) -> None:
        super().__init__(scope, upstream)
        self._upstream = upstream
        self._left = count

    async def _pull(self, n: int) -> list[Any]:
        if not self._left:
            await self._upstream.close()
            return []
        chunk = await self._upstream.pull(min(n, self._left))
        self._left -= len(chunk)
        if not self._left:
            self._upstream.stop()
        return chunk


class Skip(Transform):
    """Drops the first elements."""

    passive = True
    saved = ("out", "_left")

    def __init__(self, scope: Scope, upstream: Stage[Any], count: int) -> None:
        super().__init__(scope, upstream)
        self._left = count

    def needs(self, n: int) -> int:
        return self._left + n

    def absorb(self, chunk: list[Any]) -> list[Any]:
        skipped = min(self._left, len(chunk))
        self._left -= skipped
        del chunk[:skipped]
        return chunk


class Positional(Transform):
    """Keeps count of positions. A failed element uses one, so that it moves no other."""

    saved = ("out", "position")

    def __init__(self, scope: Scope, upstream: Stage[Any], start: int = 0) -> None:
        super().__init__(scope, upstream)
        self.position = start

    def failed(self) -> None:
        self.position += 1

    def advance(self, chunk: list[Any]) -> int:
        """Return the position of the chunk's first element, and move past its last."""
        self.position += len(chunk)
        return self.position - len(chunk)


class Enumerate(Positional):
    """Gives `(position, element)`."""

    def absorb(self, chunk: list[Any]) -> list[Any]:
        return list(enumerate(chunk, self.advance(chunk)))


class Shard(Positional):
    """Keeps every `count`-th element, from `index`."""

    def __init__(self, scope: Scope, upstream: Stage[Any], count: int, index: int) -> None:
        super().__init__(scope, upstream)
        self._count = count
        self._index = index

    def needs(self, n: int) -> int:
        return (self._index - self.position) % self._count + (n - 1) * self._count + 1

    def absorb(self, chunk: list[Any]) -> list[Any]:
        return chunk[(self._index - self.advance(chunk)) % self._count :: self._count]


class SplitByPosition(Positional):
    """Keeps the elements whose position hashes into `share`."""

    def __init__(self, scope: Scope, upstream: Stage[Any], key: int, share: range) -> None:
        super().__init__(scope, upstream)
        self._key = key
        self._share = share

    def absorb(self, chunk: list[Any]) -> list[Any]:
        hashes = draws(self._key, self.advance(chunk), len(chunk))
        kept = (hashes >= self._share.start) & (hashes < self._share.stop)
        return list(compress(chunk, kept.tolist()))
