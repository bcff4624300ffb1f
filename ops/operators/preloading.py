"""Lets the thread that has made an inner dataset read its small file too, in the same job.

For a small file, a trip to a thread costs several times as much as the reading.
"""

from time import perf_counter
from typing import Any

from ops.plan import InnerDataset, Op
from ops.runtime import Scope


class Preloadable(Op):
    """A source operator whose stage can start from what was read before the stage was built."""

    def preload(self) -> Any:
        """What the stage would read first, or `None` if that is not worth doing now.

        It blocks, but never waits for a writer, raises nothing, and leaves nothing open.
        """

    def parse_preloaded(self, content: Any) -> list[Any] | None:
        """All that its stage would give, if `content` has all, none fails, and that is quick."""


class Preloaded:
    """What a source has preloaded. Only its first stage gets it: a second pass reads anew."""

    __slots__ = ("_content", "_is_alone", "_source")

    def __init__(self, source: Preloadable, content: Any, is_alone: bool) -> None:
        self._source = source
        self._content = content
        self._is_alone = is_alone
        """Whether the source is the whole inner dataset."""

    def elements(self, scope: Scope, most: int) -> list[Any] | None:
        """Those of the inner dataset at `scope`, if it has up to `most` and needs no stages."""
        source, start = self._source, perf_counter()
        elements = source.parse_preloaded(self._content) if self._is_alone else None
        if elements is None or len(elements) > most:
            return None
        scope.report(source.properties.determinism)
        meter = scope.meter.child("inner", source.label)
        meter.executor = "thread"
        meter.elements += len(elements)
        meter.add_work(perf_counter() - start)
        return elements

    def bind(self, scope: Scope) -> Scope:
        """The scope in which to build the inner dataset."""
        return scope._replace(bindings={**scope.bindings, self._source: self})

    @staticmethod
    def take(scope: Scope, source: Op) -> Any:
        """What has been preloaded for the stage of `source` at `scope`, or `None`."""
        if (bound := scope.bindings.get(source)) is None:
            return None
        content, bound._content = bound._content, None
        return content


def preload(inner: InnerDataset) -> Preloaded | None:
    """In a thread: preload the first source of `inner`, if it can be."""
    operators = iter(inner._operators())
    source = next(operators, None)
    if isinstance(source, Preloadable) and (content := source.preload()) is not None:
        return Preloaded(source, content, is_alone=next(operators, None) is None)
    return None
