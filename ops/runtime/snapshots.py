"""Gathers the states of a graph's stages, with no recursion however long the chain."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ops.runtime.stage import Stage

State = dict[str, Any]
"""What a checkpoint holds of one stage: plain data, with its inputs' states inside."""


class Snapshot:
    """The states of some stages, all read in one turn of the loop while calls are on hold."""

    def __init__(self) -> None:
        self.states: list[State] = []
        """Each comes before those of its inputs."""
        self.reopens = False
        """Whether restoring will call a user's function again, to open an inner dataset."""
        self._unread: list[tuple[Stage, State]] = []
        self._rewound: dict[Stage, int] = {}

    def rewind(self, root: Stage, count: int) -> bool:
        """Save `root` as it was `count` elements ago, within its last chunk, if it can be."""
        if (stage := root.rewindable()) is not None and not stage.stopped:
            self._rewound[stage] = count
        return bool(self._rewound)

    def rewound(self, stage: Stage) -> int:
        """How many of the elements that `stage` has given it must save as not yet given."""
        return self._rewound.get(stage, 0)

    def of(self, stage: Stage) -> State | None:
        """The state of `stage`, which stays empty until `complete`; `None` if it has stopped."""
        if stage.stopped:
            return None
        self._unread.append((stage, state := self.add({})))
        return state

    def add(self, state: State) -> State:
        """List a state that no stage has to itself, such as that of a fused step."""
        self.states.append(state)
        return state

    def will_reopen(self) -> None:
        """Set `reopens`."""
        self.reopens = True

    def complete(self) -> list[State]:
        """Fill in every state, and return them all with inputs first.

        Stored in that order, each state merely refers to those of its inputs, so that a long
        chain is not deeply nested in the file.
        """
        while self._unread:
            stage, state = self._unread.pop()
            state.update(stage.save(self))
        return self.states[::-1]
