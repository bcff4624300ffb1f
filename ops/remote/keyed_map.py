"""`map` on workers with a `key`: the ordinary parallel map, whose calls each take a lane."""

import copy
from typing import Any

from ops.calls.functions import Function
from ops.calls.parallel_map import ParallelMap
from ops.calls.steps import Step
from ops.remote import wire
from ops.remote.lanes import Lanes
from ops.runtime.run import Scope
from ops.runtime.stage import Stage, State


class KeyedRemoteMap(ParallelMap):
    """Elements travel one by one, as each may have to wait for another with its key."""

    def __init__(
        self, scope: Scope, upstream: Stage[Any], step: Step, lanes: Lanes, *, ordered: bool
    ) -> None:
        async def call(element: Any) -> Any:
            replies: list[tuple[list[Any], wire.Errors, float]] = []
            try:
                await lanes.map([element], lambda *reply: replies.append(reply))
            except Exception as error:  # Not this element's fault, so nothing may ignore it.
                scope.run.abort(error)
                raise
            [value], errors, _ = replies[0]
            if errors:
                raise errors[0]
            return value

        proxy = copy.copy(step)
        proxy.function, proxy.call, proxy.executor = Function(call), call, "inline"
        super().__init__(
            scope, upstream, proxy, None, parallelism=lanes.width, ordered=ordered, keyed=True
        )
        self.inputs.append(lanes)

    def _snapshot(self) -> State:
        state = super()._snapshot()
        return state | {"inputs": state["inputs"][:1]}

    async def _restore(self, state: State) -> None:
        await super()._restore(state | {"inputs": [*state["inputs"], {}]})
