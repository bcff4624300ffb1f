"""What all connectors share."""

import logging
from typing import Self

logger = logging.getLogger("pipeline")

IDLE_WAIT = 0.25
"""How long a read waits for messages, in seconds. A graceful stop waits for that read."""


class Connector:
    """It serves one run at a time, since it keeps that run's position or connection."""

    _in_use = False

    async def __aenter__(self) -> Self:
        if self._in_use:
            raise RuntimeError(f"{self!r} is in use by another run. Make one for each run.")
        self._in_use = True
        try:
            await self._open()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await self._close()
        finally:
            self._in_use = False

    async def _open(self) -> None:
        """Forget any earlier run."""

    async def _close(self) -> None:
        """Give up what the run held, even if `_open` failed."""
