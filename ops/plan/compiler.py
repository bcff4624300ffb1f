"""Turns a plan into one that can run: composites are expanded, and rewrites applied."""

import asyncio
from collections.abc import Collection

from ops.plan.op import Op
from ops.runtime import ReadAhead, Scope, Stage, State

# A rewrite changes what stages hold. So a checkpoint records these names, and the run that resumes
# from it is compiled with the same ones. Each rewrite is a method of the operator that it matches.
FUSE_STEPS = "fuse steps"
GATHER_ROWS = "gather rows"
FLATTEN_CONCATENATIONS = "flatten concatenations"
RELAY_LONG_CHAINS = "relay long chains"
READ_BY_POSITION = "read by position"
KEEP_COLUMNS = "keep columns"
MAKE_COLUMNS = "make columns"
REWRITES = frozenset(
    {
        FUSE_STEPS,
        GATHER_ROWS,
        FLATTEN_CONCATENATIONS,
        RELAY_LONG_CHAINS,
        READ_BY_POSITION,
        KEEP_COLUMNS,
        MAKE_COLUMNS,
    }
)

_LONGEST_CHAIN = 50
"""How many operators one task may pull through. Each costs up to eight frames of its stack."""


def compile_plan(root: Op, rewrites: frozenset[str]) -> Op:
    """The plan of primitives that gives the results of `root`."""
    # Each compiled operator waits here for its consumer, with the length of the chain above it.
    # That counts the user's operators, so that relays stand in the same places however those
    # are tuned and fused.
    compiled: list[tuple[Op, int]] = []
    for op in root.walk():
        inputs, length = [], 0
        for _ in op.inputs:
            each, above = compiled.pop()
            if above >= _LONGEST_CHAIN and RELAY_LONG_CHAINS in rewrites:
                each, above = Relay(each.label.for_part("relay"), (each,)), 0
            inputs.append(each)
            length = max(length, above)
        if inputs:
            op = op.with_inputs(*reversed(inputs))
        op = _rewritten(op.expand(), set(inputs), rewrites)
        # One that has taken over the inputs of an input has not made the chain longer.
        compiled.append((op, length + (len(op.inputs) <= max(1, len(inputs)))))
    return compiled[0][0]


def _rewritten(op: Op, done: Collection[Op], rewrites: frozenset[str]) -> Op:
    """Rewrite the primitives of one operator, which stand between its inputs, `done`, and `op`."""
    if op in done:
        return op
    if not all(each in done for each in op.inputs):
        op = op.with_inputs(*[_rewritten(each, done, rewrites) for each in op.inputs])
    return op.rewrite(rewrites)


class Relay(Op):
    """Passes elements on from another task, so that a long chain cannot overflow the stack."""

    one_to_one = positional = picks_positions = True

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        return _RelayStage(scope, upstream)


class _RelayStage(ReadAhead):
    def __init__(self, scope: Scope, upstream: Stage) -> None:
        super().__init__(scope, upstream)
        self.rate_limited = upstream.rate_limited

    async def _restore(self, state: State) -> None:
        await asyncio.Task(super()._restore(state))
