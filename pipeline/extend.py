"""The protocols for sources, sinks and operators of your own.

Yours need not inherit from these classes. Each method may be async or sync, and the sync ones of
one object run in one thread. Any of the three may also have:

- `__aenter__` and `__aexit__`. It is entered for each run, before the first call, and exited after
  the last, in one task, however the run ends.
- `state_dict()` and `load_state_dict(state)`, which make it part of a checkpoint. The state is
  loaded after it has been entered. These two run on the event loop, and a transform's `state_dict`
  cannot be async.
"""

from collections.abc import AsyncIterable, Awaitable, Iterable, Sequence
from typing import Protocol, TypeVar

__all__ = ["Sink", "Source", "Transform"]

T = TypeVar("T", contravariant=True)
U = TypeVar("U", covariant=True)
E = TypeVar("E")


class Source(Protocol[U]):
    """What `Dataset.from_source` reads.

    It may have `ack(messages)`, which gets the very objects that `read` gave, in their order, once
    all that was made from them is done. A call of it may overlap one of `read`.

    Its `state_dict` is asked after each `read`, and must describe the place after that page.
    """

    def read(self) -> Awaitable[Sequence[U] | None] | Sequence[U] | None:
        """One fetch: a page of elements, which is empty if there are none just now, or at the end
        `None`. Do not wait for long, as `finish()` lets a read end."""
        ...


class Sink(Protocol[E]):
    """What `Dataset.write` writes to.

    It may have both of these, and then gets each element exactly once from a source that resumes:

    - `commit(snapshot)` stores, in one transaction, these bytes and all that was written since the
      last commit. It is called after each `write`, and at times without one.
    - `restore()` returns the last snapshot that was committed, or `None`.
    """

    def write(self, elements: list[E], /) -> object:
        """Take some elements. Unless the sink commits, they must be safe when this returns."""
        ...


class Transform(Protocol[T, U]):
    """What the factory of `Dataset.transform` makes.

    It may have `flush()`, which is called at the end of the input, and returns elements as
    `process` does. It then cannot be saved without `state_dict`.

    One that has `flush` may hold any element back, so no message is acknowledged until the end,
    unless it also has `held()`. That returns how many of the latest elements it may still need.
    """

    def process(
        self, element: T, /
    ) -> Iterable[U] | AsyncIterable[U] | Awaitable[Iterable[U] | AsyncIterable[U]]:
        """Return or yield the elements, if any, that take the place of `element`."""
        ...
