"""What a checkpoint holds of a step's calls.

Every stage that calls steps uses this one form. That is why a run can resume with another
parallelism, executor or fusion.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from ops.calls.copies import copy_of, is_immutable
from ops.calls.steps import Keyed, Step, new_record, remake
from ops.runtime import Buffered, Entry, Failure, Meter, State, from_entry, to_entry


class Unstarted(NamedTuple):
    """A call that has yet to be made."""

    input: Any


class Running(NamedTuple):
    """The input of a call that may have begun. A checkpoint holds it as `Unstarted`."""

    input: Any
    copied: bool

    def is_intact(self) -> bool:
        """Whether the call cannot have changed `input`."""
        return self.copied or is_immutable(self.input)


def running(element: Any, copy: bool) -> Running:
    """The input of a call that is about to be made, or with `copy` a copy of it."""
    return new_record(Running, copy_of(element) if copy else (element, False))


class SavedCalls(NamedTuple):
    """All that is at one step, in the order in which it will come out."""

    ready: list[Any]
    """Results."""
    rest: list[Any]
    """Results, failures and `Unstarted` calls."""
    pending: list[Any]
    """Inputs."""

    def add_buffer(self, stage: Buffered) -> None:
        """Begin with what the stage has ready."""
        self.ready.extend(stage.items)
        if stage.failure is not None:
            self.rest.append(stage.failure)

    def to_state(self, step: Step, meter: Meter) -> State:
        """As plain data, with the state of the step itself, whose operator has `meter`."""
        rest = [("input", *e) if type(e) is Unstarted else to_entry(e) for e in self.rest]
        state = {"ready": self.ready, "rest": rest, "pending": self.pending, "step": step.save()}
        own = [
            i for i, each in enumerate(self.rest) if type(each) is Failure and each.meter is meter
        ]
        return state | {"own": own} if own else state

    @classmethod
    def from_state(
        cls, state: State, step: Step, meter: Meter, *, keyed: bool = False
    ) -> SavedCalls:
        """What `to_state` was given. If `keyed`, each of the step's inputs came with a key."""
        output = partial(remake, step.gives)

        def input_(saved: Any) -> Any:
            element = remake(step.takes, saved[1] if keyed else saved)
            return Keyed(saved[0], element) if keyed else element

        def held(entry: Entry) -> Any:
            if entry[0] == "input":
                return Unstarted(input_(entry[1]))
            return from_entry(entry) if entry[0] == "error" else output(entry[1])

        ready, rest = list(map(output, state["ready"])), list(map(held, state["rest"]))
        for index in state.get("own", ()):
            rest[index].meter = meter
        return cls(ready, rest, list(map(input_, state["pending"])))


def put_first(failure: Failure, state: State, meter: Meter) -> State:
    """What `to_state` would have given if `failure` had come before all the rest."""
    first = [to_entry(failure), *map(to_entry, state["ready"])]
    own = [0] * (failure.meter is meter) + [len(first) + i for i in state.get("own", ())]
    return state | {"ready": [], "rest": first + state["rest"], "own": own}
