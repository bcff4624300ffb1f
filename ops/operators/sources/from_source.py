"""`from_source`: a source of the user's own, as an object with `read` and perhaps `ack`."""

from typing import Any

from ops.calls import Backoff
from ops.operators.sources.source_acks import SourceAcksStage
from ops.operators.sources.source_pages import PageStage
from ops.operators.sources.source_session import Session
from ops.plan import Op, opaque, tuning
from ops.runtime import Scope, Stage


class FromSource(Op):
    """Gives the elements of each page that the source reads."""

    source: Any = opaque()
    max_unacked: int = tuning()
    retries: int = tuning()
    backoff: Backoff | None = opaque()

    holds_data = True

    @property
    def acknowledges(self) -> bool:
        return callable(getattr(self.source, "ack", None))

    def settings(self) -> dict[str, Any]:
        return {
            "max_unacked": self.acknowledges and self.max_unacked,
            "retries": self.retries or None,
        }

    def lower(self, scope: Scope) -> Stage:
        session = Session(scope, self)
        if not self.acknowledges:
            return PageStage(scope, session)
        return SourceAcksStage(scope, PageStage(scope, session), session)
