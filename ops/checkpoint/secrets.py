"""Keeps signed URLs out of checkpoints, though they travel through a pipeline as elements.

A checkpoint holds only the place of such a URL among those that the sources list. The run that
resumes lists them again, with fresh signatures if need be.
"""

from ops.pieces import pieces
from ops.plan import Op
from ops.urls import is_url, shown


def listed_urls(plan: Op) -> list[object]:
    """All that the sources of URLs in this plan hold, in an order that is the same in each run."""
    urls: list[object] = []
    for op in dict.fromkeys(plan.walk()):
        for items in op.listed_columns():
            if len(items) and isinstance(items[0], str) and is_url(items[0]):
                urls.extend(items)
    return urls


def secret_places(urls: list[object]) -> dict[str, int]:
    """The place of each that has a password or a query."""
    return {
        str(url): place
        for part in pieces(len(urls), 256)
        for place, url in enumerate(urls[part], part.start)
        if isinstance(url, str) and shown(url) != url
    }
