"""The operators that leave elements as they are, and decide when and whether they pass."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from ops.calls.steps import EffectStep
from ops.operators.cache import Memory, MemoryCache
from ops.operators.ignore_errors import IgnoreErrors
from ops.operators.prefetch import Prefetch
from ops.operators.progress import Progress, bar_class
from ops.operators.tap import Tap
from ops.operators.throttle import Rate, Throttle
from ops.runtime.run import MAX_BYTES, Scope
from ops.runtime.stage import Source, Stage
from ops.runtime.tuner import AUTOTUNE
from pipeline.dsl import checks
from pipeline.dsl.base import Base
from pipeline.plan import UNKNOWN, Node, declare, over

if TYPE_CHECKING:
    from pipeline.dataset import Dataset

T = TypeVar("T", covariant=True)


class Flow(Base[T]):
    def prefetch(
        self, buffer_size: int = AUTOTUNE, *, max_bytes: int = MAX_BYTES, name: str | None = None
    ) -> Dataset[T]:
        """Work ahead of the consumer, by up to `buffer_size` elements and about `max_bytes`.

        An empty buffer admits an element of any size. An error waits in its place in the order.

        >>> list(Dataset.range(3).prefetch(2))
        [0, 1, 2]
        """
        size = checks.tunable("buffer_size", buffer_size, least=0)
        max_bytes = checks.integer("max_bytes", max_bytes, least=1)

        def build(scope: Scope, source: Source) -> Stage[Any]:
            if size == 0:
                return Prefetch(scope, source(scope), capacity=0)
            # The limit holds upstream too, where what this stage has asked for piles up first.
            scope = scope._replace(frugal=False, max_bytes=max_bytes)
            return Prefetch(scope, source(scope), capacity=size)

        tuning = {"buffer_size": "AUTOTUNE" if size == AUTOTUNE else size}
        return self._then(declare("prefetch", name), build, tuning=tuning)

    def cache(
        self,
        filename: str | os.PathLike[str] | None = None,
        name: str | None = None,
        *,
        allow_pickle: bool = False,
    ) -> Dataset[T]:
        """Keep the elements of the first pass that ends without an error, for all later passes.

        In memory they are kept as they are, so do not change them in place downstream. The local
        file `filename` appears only when it is complete, and from then on is read in place of
        the input, in any process: delete it when the input changes. It holds what a checkpoint
        can, and other objects with `allow_pickle`.

        >>> calls = []
        >>> cached = Dataset.range(2).map(calls.append).cache()
        >>> len(list(cached.repeat(3))), calls
        (6, [0, 1])
        """
        label = declare("cache", name)
        if filename is not None and filename != "":
            from ops.operators.file_cache import FileCache  # Importing stays quick without it.

            path = checks.local_path("filename", filename)
            return self._then(
                label,
                lambda scope, source: FileCache(scope, source, path, allow_pickle),
                arguments={"in_file": True},
            )
        memory = Memory()
        return self._then(
            label,
            lambda scope, source: MemoryCache(scope, source, memory),
            kept=memory,
        )

    def ignore_errors(
        self,
        *types: type[BaseException],
        log_warning: bool = False,
        on_error: Callable[[Any, Any], object] | None = None,
        max_errors: int | None = None,
        name: str | None = None,
    ) -> Dataset[T]:
        """Drop the elements that failed anywhere upstream with one of `types`, or any `Exception`.

        `on_error(error, element)` gets the input of the stage that failed, or `None` if that was
        a source. `log_warning` logs each error to the logger "pipeline". Once `max_errors` have
        been dropped, further ones are raised.

        >>> list(Dataset.from_iterable(["1", "x", "3"]).map(int).ignore_errors(ValueError))
        [1, 3]
        """
        label, handler = declare("ignore_errors", name), None
        if on_error is not None:
            function = checks.function("on_error", on_error, unpack=False).on_both()
            handler = EffectStep(function, "auto", label, paired=True)
        build = over(
            IgnoreErrors,
            checks.error_types("types", types) or (Exception,),
            handler,
            log_warning=log_warning,
            max_errors=checks.optional_integer("max_errors", max_errors, least=0),
        )
        return self._then(
            label,
            build,
            arguments={"on_error": handler is not None},
            tuning={"max_errors": max_errors},
            cardinality=UNKNOWN,
        )

    def throttle(self, count: int, per: float = 1.0, *, name: str | None = None) -> Dataset[T]:
        """Let at most `count` elements pass in any `per` seconds.

        >>> list(Dataset.range(3).throttle(100))
        [0, 1, 2]
        """
        count = checks.integer("count", count, least=1)
        per = checks.seconds("per", per, positive=True)
        tuning = {"count": count, "per": per}
        return self._then(
            declare("throttle", name), over(Throttle, Rate(count, per)), tuning=tuning
        )

    def tap(
        self, branch: Callable[[Dataset[T]], Dataset[Any]], *, name: str | None = None
    ) -> Dataset[T]:
        """Also feed every element to the pipeline that `branch` builds, and drain that.

        The slower of the two sets the pace. An error in the branch is raised to the consumer,
        and the stream ends only when the branch has. Both sides get the same objects.

        >>> seen = []
        >>> list(Dataset.range(3).tap(lambda copy: copy.map(seen.append))), seen
        ([0, 1, 2], [0, 1, 2])
        """
        checks.function("branch", branch)
        label, placeholder, node = declare("tap", name), object(), self._node
        feed = Node(
            declare("tapped", None),
            lambda scope: scope.bindings[placeholder],
            spec=node.spec,
            cardinality=node.cardinality,
            order=node.order,
            shards=node.shards,
        )
        built = branch(self._of(feed))
        if not isinstance(built, Base):
            raise TypeError(f"branch must return a Dataset, not a {type(built).__name__}")
        if sum(each is feed for each in built._node.walk()) != 1:
            raise ValueError("branch must build on the dataset that it is given, exactly once")

        def build(scope: Scope, source: Source, branch: Source) -> Stage[Any]:
            return Tap(scope, source(scope), branch, placeholder)

        return self._then(label, build, inputs=(node, built._node))

    def progress(self, description: str | None = None, *, name: str | None = None) -> Dataset[T]:
        """Show a progress bar on standard error. It needs the extra `progress`."""
        bar_class()
        total = self._node.cardinality
        build = over(Progress, description, total if total >= 0 else None)
        return self._then(declare("progress", name), build)
