"""How an element's error travels between stages."""

import re
from asyncio import CancelledError
from typing import Any

from ops.runtime.meter import Meter

_ABOUT_THREADS = re.compile(r"\bthread|event loop", re.IGNORECASE)


class Failure(Exception):
    """Takes the place of an element that could not be made.

    The user's exception travels inside, untouched, and only the stream unwraps it. So no
    stage can take it for an error of its own, nor a fault of the engine for the user's.
    """

    def __init__(self, error: BaseException, element: Any = None, meter: Meter | None = None):
        self.error = error
        self.element = element
        self.meter = meter
        """That of the operator which is to blame, if it is known."""

    def release(self) -> BaseException:
        """Give up the error, for whoever deals with the failure in the end.

        The error's traceback leads to frames of ours that may hold this object. If that still held
        the error, only the cycle collector could free the frames, and all that is in them.
        """
        error = self.error
        del self.error
        self.args = ()
        self.element = self.__traceback__ = self.__context__ = None
        return error


Entry = tuple[Any, ...]
"""An element or a failure, as a checkpoint holds it."""


def to_entry(outcome: Any) -> Entry:
    """The entry for an element or a `Failure`."""
    if isinstance(outcome, Failure):
        return "error", outcome.error, outcome.element
    return "value", outcome


def from_entry(entry: Entry) -> Any:
    """The element or `Failure` that `to_entry` was given."""
    kind, *content = entry
    return Failure(*content) if kind == "error" else content[0]


def blame(meter: Meter, error: BaseException, element: Any = None) -> Failure:
    """Count `error` against a stage, and give it a note that names that stage."""
    if isinstance(error, StopIteration | StopAsyncIteration | CancelledError):
        # Raised as they are, these would end the consumer's loop, or its task, in silence.
        cause, error = error, RuntimeError(f"{meter.label.name} raised {type(error).__name__}")
        error.__cause__ = cause
    meter.errors += 1
    annotate(error, f"In the pipeline stage {meter.label}")
    return Failure(error, element, meter)


def explain_threads(error: BaseException, cure: str) -> None:
    """Name the `cure`, if `error` seems to come from running in a thread of the pipeline's."""
    if _ABOUT_THREADS.search(" ".join([each for each in error.args if isinstance(each, str)])):
        annotate(error, cure)


def annotate(error: BaseException, note: str) -> None:
    """Add `note` once, however often the same exception object is raised."""
    notes = getattr(error, "__notes__", [])
    if note not in notes:
        # Not add_note, which an exception that is a frozen dataclass refuses.
        vars(error)["__notes__"] = [*notes, note]
