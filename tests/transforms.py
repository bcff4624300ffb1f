"""Operators of a user's own, for `Dataset.transform`."""

from types import SimpleNamespace


class PairSums:
    """A `Transform` that holds every other element, and gives a last single one when flushed."""

    def __init__(self):
        self.held = []

    def process(self, x):
        self.held.append(x)
        return self.flush() if len(self.held) == 2 else []

    def flush(self):
        held, self.held = self.held, []
        return [sum(held)] if held else []

    def state_dict(self):
        return {"held": self.held}

    def load_state_dict(self, state):
        self.held = state["held"]


def stateless(process):
    """The factory of a `Transform` that has only `process`."""
    return lambda: SimpleNamespace(process=process)
