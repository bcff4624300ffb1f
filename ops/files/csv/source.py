"""The operators behind `from_csv` and `to_csv`."""

from functools import partial
from typing import Any

from ops.calls import Function, MapStage, Step
from ops.files.reader import ReadFiles
from ops.files.writer import WriteFiles
from ops.operators.preloading import Preloaded
from ops.plan import ColumnSource, opaque
from ops.runtime import Scope, Stage


class ReadCsv(ReadFiles, ColumnSource):
    """Calls the user's converters in a step, which keeps them off the loop if they are slow."""

    converters: dict[str, Any] = opaque()

    @property
    def keeps_columns(self) -> bool:  # type: ignore[override]
        return not self.converters

    @property
    def only_parses(self) -> bool:
        return not self.converters

    def arguments(self) -> dict[str, Any]:
        types = self.options["columns"]
        return super().arguments() | {
            "columns": types and {name: kind and kind.__name__ for name, kind in types.items()},
            "columns in order": types and list(types),  # That of a dict's keys is not compared.
            "warn": None,
            # Only what is not the default is recorded, and `False` would count as absent.
            **{
                key: "False" if self.options[key] is False else None
                for key in ("header", "quoting")
            },
            "na_values": sorted(self.options["na_values"]),
            **{f"columns[{name!r}]": Function(each) for name, each in self.converters.items()},
        }

    def lower(self, scope: Scope) -> Stage:
        from ops.files.csv.cells import apply_converters

        if not self.converters:
            return super().lower(scope)
        function = Function(partial(apply_converters, self.converters), unpack=False)
        return MapStage(scope, super().lower(scope), [_ConvertStep(function, "auto", self.label)])

    def lower_to_blocks(self, scope: Scope) -> Stage:
        from ops.files.block_reader import BlockReaderStage
        from ops.files.csv.blocks import CsvBlocks, is_worth_offers, with_offers

        quiet: dict[str, Any] = self.options | {"warn": lambda _: None}
        read = partial(self.split(), scale=4)  # See `regular.py` for why.
        split = partial(with_offers, read, partial(CsvBlocks, **quiet))
        stage = BlockReaderStage(scope, self, split, partial(CsvBlocks, **self.options))
        if (small := Preloaded.take(scope, self)) and not is_worth_offers(small.data):
            stage.start_from(small)
        return stage


class _ConvertStep(Step):
    def blamed(self, element: Any) -> None:
        """None, as for any other error of a source."""


class WriteCsv(WriteFiles):
    """`columns` is not a field: on resuming, the encoder compares it with those already written."""

    delimiter: str
    escape_formulas: bool
