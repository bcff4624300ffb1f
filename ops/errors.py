"""The exceptions that the library defines."""


class CheckpointError(Exception):
    """A checkpoint or a saved actor cannot be made or used."""

    __module__ = "pipeline"


class UninitializedError(RuntimeError):
    """A variable was used before it was given a value."""

    __module__ = "pipeline"
