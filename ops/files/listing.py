"""`list_files`: finds the files that match patterns."""

import errno
import os
from collections.abc import Iterable
from typing import Any

from ops.elements import Spec
from ops.files.locations import Location, shown
from ops.files.reader import summary
from ops.operators.sources.in_memory import InMemory, ItemsStage
from ops.plan import Properties, opaque
from ops.runtime import Scope, Stage


class ListFiles(InMemory):
    """The paths that were found as the pipeline was built."""

    paths: list[str] = opaque()

    def derive(self, given: Properties) -> Properties:
        return Properties(len(self.paths), Spec((), str))

    def arguments(self) -> dict[str, Any]:
        return {"paths": summary(self.paths)}

    def read(self, numbers: list[int]) -> list[Any]:
        return [self.paths[number] for number in numbers]

    def lower(self, scope: Scope) -> Stage:
        return ItemsStage(scope, self.paths)


def find_files(patterns: Iterable[Location]) -> list[str]:
    """The sorted paths or URLs of the files that match. Each pattern must match at least one."""
    found: set[str] = set()
    for each in patterns:
        if not (matches := each.matches()):
            advice = " (for those in a folder, add /*)" if os.path.isdir(each.path) else ""
            raise FileNotFoundError(errno.ENOENT, f"No file matches{advice}", shown(each.path))
        found.update(matches)
    return sorted(found)
