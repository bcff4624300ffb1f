"""The protocols for operators of your own."""

from collections.abc import AsyncIterable, Awaitable, Iterable
from typing import Protocol, TypeVar

__all__ = ["Transform"]

T = TypeVar("T", contravariant=True)
U = TypeVar("U", covariant=True)


class Transform(Protocol[T, U]):
    """What the factory of `Dataset.transform` makes. It need not inherit from this class.

    Besides `process`, it may have any of these:

    - `flush()`, which is called at the end of the input, and returns elements as `process` does.
    - `__aenter__` and `__aexit__`. It is entered before the first call and exited after the
      last, in one task, however the run ends.
    - `state_dict()` and `load_state_dict(state)`, which make it part of a checkpoint. One that
      has `flush` cannot be saved without them.
    """

    def process(
        self, element: T, /
    ) -> Iterable[U] | AsyncIterable[U] | Awaitable[Iterable[U] | AsyncIterable[U]]:
        """Return or yield the elements, if any, that take the place of `element`."""
        ...
