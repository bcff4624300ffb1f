"""The operator behind `from_csv`."""

from functools import partial
from typing import Any

from ops.calls import Function, MapStage, Step
from ops.files.reader import ReadFiles
from ops.plan import opaque
from ops.runtime import Scope, Stage


class ReadCsv(ReadFiles):
    """Calls the user's converters in a step, which keeps them off the loop if they are slow."""

    converters: dict[str, Any] = opaque()

    def arguments(self) -> dict[str, Any]:
        types = self.options["columns"]
        return super().arguments() | {
            "columns": types and {name: kind and kind.__name__ for name, kind in types.items()},
            "columns in order": types and list(types),  # That of a dict's keys is not compared.
            "na_values": sorted(self.options["na_values"]),
            **{f"columns[{name!r}]": Function(each) for name, each in self.converters.items()},
        }

    def lower(self, scope: Scope) -> Stage:
        from ops.files.cells import apply_converters

        if not self.converters:
            return super().lower(scope)
        function = Function(partial(apply_converters, self.converters), unpack=False)
        return MapStage(scope, super().lower(scope), [_ConvertStep(function, "auto", self.label)])


class _ConvertStep(Step):
    def blamed(self, element: Any) -> None:
        """None, as for any other error of a source."""
