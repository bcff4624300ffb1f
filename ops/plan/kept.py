"""What an operator keeps from one run to the next."""

from __future__ import annotations

from typing import Any


class Kept:
    """What an operator keeps from one run to the next, and so a checkpoint too: a seed, a cache."""

    def save(self) -> Any:
        """What a checkpoint holds."""

    def bind(self, saved: Any) -> Kept:
        """The one for a run that resumes from what `save` gave, or from `None` starts afresh."""
        return self
