"""The exceptions that the library defines."""

from typing import TypeVar

E = TypeVar("E", bound=BaseException)

_FAULT = "_fault_of_the_run"

_MAX_MESSAGE = 1500


class CheckpointError(Exception):
    """A checkpoint or a saved actor cannot be made or used."""

    __module__ = "pipeline"


class UninitializedError(RuntimeError):
    """A variable was used before it was given a value."""

    __module__ = "pipeline"


class DataError(ValueError):
    """A file's content cannot be read. The message says where, and what would cure it.

    `path` is the file. The place in it is `line`, counted from 1, or `offset`, at which the
    bad record starts in the decompressed content. What does not apply is `None`.
    """

    __module__ = "pipeline"

    def __init__(
        self,
        message: str,
        path: str | None = None,
        line: int | None = None,
        offset: int | None = None,
    ) -> None:
        super().__init__(message)
        self.path = path
        self.line = line
        self.offset = offset


class Overloaded(Exception):
    """A `Batcher` refused a request, because `max_pending` others were waiting."""

    __module__ = "pipeline"


class _LateError(Exception):
    """Carries a late element of `window_by_time` to `on_late`, and never further.

    It can wait in a checkpoint, so `pipeline` holds its name, though users never see it.
    """

    __module__ = "pipeline"


def printable_name(name: str) -> str:
    """A user's name for a stage, quoted if it has line breaks or other control characters."""
    return name if name.isprintable() else repr(name)


def printable(message: str) -> str:
    """A message that quotes a file, made safe for a terminal or a log: one line, and short.

    It keeps the start, which says where the trouble is, and the end, which gives the cure.
    """
    message = _shortened(message)  # First, since it may be huge.
    if message.isprintable():
        return message
    return _shortened("".join([c if c.isprintable() else repr(c)[1:-1] for c in message]))


def _shortened(text: str) -> str:
    half = _MAX_MESSAGE // 2
    return text if len(text) <= _MAX_MESSAGE else f"{text[: half - 5]} ... {text[-half:]}"


def fault(error: E) -> E:
    """Mark `error` as a fault of the run itself. No element is to blame, so none may be dropped."""
    vars(error)[_FAULT] = True  # On the error, so that it also holds from a worker or a checkpoint.
    return error


def is_fault(error: BaseException) -> bool:
    """Whether `ignore_errors` must let `error` through."""
    return _FAULT in vars(error)
