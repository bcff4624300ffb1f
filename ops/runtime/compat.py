"""Every private CPython name that we use, so that a new release of Python breaks only this file."""

import asyncio
from collections.abc import Callable

running_loop: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop
"""The event loop that is running in this thread, or `None`. The public function would raise."""
