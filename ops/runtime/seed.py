"""The seeds of all that is random."""

import os

from ops.elements.draws import digest
from ops.runtime.run import Scope


class Seed:
    """A user's seed, or one drawn as the pipeline is built, which a checkpoint then keeps."""

    __slots__ = ("given", "value")

    def __init__(self, value: int | None) -> None:
        self.given = value
        self.value = int.from_bytes(os.urandom(8)) if value is None else value

    def save(self) -> int:
        """What a checkpoint holds."""
        return self.value

    def bind(self, saved: int | None) -> "Seed":
        """The seed for a run that resumes from `saved`, or else starts afresh."""
        return self if saved is None else Seed(saved)

    def key(self, scope: Scope, purpose: str, shards: tuple[int, ...], *, renew: bool) -> int:
        """The key of one stage's random sequence. To `renew` is to differ for each pass."""
        value = scope.bindings.get(self, self).value
        return digest((value, purpose, shards, scope.path if renew else ()))
