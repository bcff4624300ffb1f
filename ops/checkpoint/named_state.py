"""The actors and other objects that the user has named in `state=`."""

from collections.abc import Mapping
from typing import Any

from ops.checkpoint.live_state import LiveState, paced_copy, quick_copy
from ops.errors import CheckpointError
from ops.runtime.methods import awaited


def has_state(holder: object) -> bool:
    """Whether `holder` can save and restore itself, as PyTorch's objects do."""
    return hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")


class NamedState:
    """Exports and imports the state of them all."""

    def __init__(self, holders: Mapping[str, Any] | None) -> None:
        if not isinstance(holders, Mapping | None):
            raise TypeError('state must map names to objects, as in state={"vocab": vocab}')
        self._actors: dict[str, Any] = {}
        self._others: dict[str, Any] = {}
        for name, holder in (holders or {}).items():
            if not isinstance(name, str):
                raise TypeError(f"the names in state must be text, not {name!r}")
            if hasattr(holder, "_export_state"):
                self._actors[name] = holder
            elif has_state(holder):
                self._others[name] = holder
            else:
                raise TypeError(
                    f"state[{name!r}] is a {type(holder).__name__}, but must be an actor, or have "
                    "state_dict and load_state_dict methods"
                )

    @property
    def is_empty(self) -> bool:
        """Whether nothing is named."""
        return not (self._actors or self._others)

    @property
    def has_only_actors(self) -> bool:
        """Whether `detached` has nothing to copy."""
        return not self._others

    def check(self, states: Mapping[str, Any]) -> None:
        """Raise `CheckpointError` unless the names, and the actors' settings, fit."""
        if (saved := sorted(states)) != (names := sorted([*self._actors, *self._others])):
            raise CheckpointError(
                f"the checkpoint holds the state {saved}, but this run was opened with {names}"
            )
        for name, actor in self._actors.items():
            actor._check_state(states[name])

    async def export(self) -> tuple[dict[str, Any], list[LiveState]]:
        """Each one's state. It is a private copy, but for the large ones, which are listed too."""
        # The actors come last, so that the others are read in the same turn as the stages.
        states, copies, large = {}, dict[int, Any](), []
        for name, holder in self._others.items():
            copied, states[name] = quick_copy(await awaited(holder.state_dict()), copies)
            if not copied:
                large.append(LiveState(name, states[name]))
        for name, actor in self._actors.items():
            states[name] = await actor._export_state()
        return states, large

    def detached(self, states: Mapping[str, Any]) -> dict[str, Any]:
        """`states` for `load`, sharing nothing with anyone else. This blocks."""
        return {**states, **paced_copy({name: states[name] for name in self._others})}

    async def load(self, states: Mapping[str, Any]) -> None:
        """Give each its state, which any but an actor may keep and change."""
        # The actors come last, since only the others can still refuse.
        for name, holder in self._others.items():
            await awaited(holder.load_state_dict(states[name]))
        for name, actor in self._actors.items():
            await actor._import_state(states[name])
