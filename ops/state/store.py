"""The base class of an actor's contents."""

from abc import ABC, abstractmethod
from typing import Any

from ops.errors import CheckpointError

State = dict[str, Any]
"""An actor's settings and contents as plain values: what files, checkpoints and pickles hold."""


class Store(ABC):
    """The contents of an actor, with no concurrency in it.

    Its methods are the actor's messages, which the mailbox applies one at a time. Each checks
    all its arguments before it changes anything, so that an error leaves the store as it was.
    A method named `..._cost` estimates, from a message's arguments, the nanoseconds it will take.
    A sender may call that while another thread applies a message. It may then be wrong, but must
    not fail.
    """

    layout: State
    """The settings that a saved state must share with this store. They never change."""

    frozen = False
    """Whether the actor refuses writes. Only then may it be pickled."""

    reads_mutate = False
    """Whether even a read changes the store, as it does if entries are evicted or expire."""

    @abstractmethod
    def whole_cost(self, *args: Any) -> float:
        """The cost of a message that goes through all of the contents."""

    @abstractmethod
    def export_state(self) -> State:
        """A copy of the contents, and of the settings that are not in `layout`."""

    def check_state(self, state: State) -> None:
        """Raise `CheckpointError` unless `state` fits.

        This is no message: it runs outside the mailbox, so it may read only what never changes.
        """
        for setting, value in self.layout.items():
            if state[setting] != value:
                raise CheckpointError(
                    f"the saved {state['kind']} has {setting} {state[setting]!r}, "
                    f"but this one has {value!r}"
                )

    @abstractmethod
    def import_state(self, state: State) -> None:
        """Replace the contents by those of a state that fits."""
