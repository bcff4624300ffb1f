"""`on_error=` of `map` and its relatives."""

from typing import Any

from ops.calls import Caller, Chain, Dropped, EffectStep, Function
from ops.calls.saved import put_first
from ops.errors import is_fault
from ops.runtime import Failure, Holding, Label, Scope, Signal, Snapshot, Stage, State


class OnErrorStage(Stage):
    """Hands the failures of its own operator to the user's function, one at a time and in order.

    It has no state of its own in a checkpoint: a failure that it holds goes back to the front of
    its input's. So a run that has ended at a bad element can resume with an `on_error` added.
    """

    def __init__(self, scope: Scope, upstream: Stage, on_error: Function, label: Label) -> None:
        super().__init__(scope, upstream)
        self.rate_limited = upstream.rate_limited
        step = EffectStep(on_error.on_all_fields(), "auto", label.for_part("on_error"), Dropped)
        chain = Chain(scope, [step], aside=True)
        self._caller = Caller(self.run, chain, self.thread(chain.context), None)
        self._failure: Failure | None = None
        """The one to handle next, or else what handling one has raised."""
        self._handling = False
        self._handled = Signal(self.run)

    def holding(self, supplier: Stage) -> Holding:
        return Holding(one_each=True, failure=self._handling or self._failure is not None)

    def failures(self) -> list[Failure]:
        return [] if self._failure is None or self.drops(self._failure) else [self._failure]

    async def _pull(self, n: int) -> list[Any]:
        while not self.stopped:
            if self._handling or (self._failure is not None and self.run.calls.on_hold):
                await self._handled.until(lambda: not (self._handling or self.run.calls.on_hold))
            elif self._failure is None:
                try:
                    return await self.upstream.pull(n)
                except Failure as failure:
                    if not self.drops(failure):
                        raise
                    self._failure = failure
            elif self._failure.meter is self.meter:
                self._handling = True
                self.spawn(self._handle(self._failure), calls=True)
            else:
                raise self._take_failure()
        return []

    def drops(self, failure: Failure) -> bool:
        error = failure.error
        # As for `ignore_errors`: no element is to blame for these.
        of_the_run = is_fault(error) or isinstance(error, ImportError)
        return failure.meter is self.meter and isinstance(error, Exception) and not of_the_run

    async def _handle(self, failure: Failure) -> None:
        element = failure.element
        self._failure = None
        outcome = await self._caller.call(Dropped(failure.release(), element))
        if type(outcome) is Failure and self.stopped:
            outcome.release()
        elif type(outcome) is Failure:
            outcome.meter = None  # Or it would be handed to `on_error` in its turn.
            self._failure = outcome
        self._handling = False
        self._handled.notify()

    def _take_failure(self) -> Failure:
        failure, self._failure = self._failure, None
        assert failure is not None
        return failure

    def on_stop(self) -> None:
        if self._failure is not None:
            self.run.cleanup.drop(self._take_failure())

    def save(self, snapshot: Snapshot) -> State:
        state = self.upstream.save(snapshot)
        return state if self._failure is None else put_first(self._failure, state, self.meter)

    async def _restore(self, state: State) -> None:
        await self.upstream.restore(state)
