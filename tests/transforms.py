"""Operators of a user's own, for `Dataset.transform`."""

from types import SimpleNamespace


class PairSums:
    """A `Transform` that holds every other element, and gives a last single one when flushed."""

    def __init__(self):
        self.pair = []

    def process(self, x):
        self.pair.append(x)
        return self.flush() if len(self.pair) == 2 else []

    def held(self):
        return len(self.pair)

    def flush(self):
        pair, self.pair = self.pair, []
        return [sum(pair)] if pair else []

    def state_dict(self):
        return {"held": self.pair}

    def load_state_dict(self, state):
        self.pair = state["held"]


def stateless(process):
    """The factory of a `Transform` that has only `process`."""
    return lambda: SimpleNamespace(process=process)
