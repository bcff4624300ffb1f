"""The seeds of all that is random."""

from __future__ import annotations

import os
import time
from typing import Any

from ops.elements.draws import digest
from ops.plan.kept import Kept
from ops.runtime import Scope, Varies


class Seed(Kept):
    """A user's seed, or one drawn as the pipeline is built, which a checkpoint then keeps."""

    def __init__(self, given: int | None, renews: bool, value: int | None = None) -> None:
        self.given = given
        self.renews = renews
        """Whether the draws are new for each epoch, pass and outer element."""
        value = given if value is None else value
        self.value = int.from_bytes(os.urandom(8)) if value is None else value
        self.made_by = os.getpid()
        self.made_at = time.monotonic_ns()

    def __reduce__(self) -> tuple[Any, ...]:
        return Seed, (self.given, self.renews, self.value)

    @property
    def varies(self) -> Varies:
        """How the draws differ between readings."""
        return Varies(Varies.BY_EPOCH * self.renews | Varies.BY_PROCESS * (self.given is None))

    def save(self) -> int:
        return self.value

    def bind(self, saved: int | None) -> Seed:
        return self if saved is None else Seed(self.given, self.renews, saved)

    def key(self, scope: Scope, purpose: str, shards: tuple[int, ...]) -> int:
        """The key of one stage's random sequence."""
        value = scope.bindings.get(self, self).value
        return digest((value, purpose, shards, scope.path if self.renews else ()))
