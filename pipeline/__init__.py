"""tf.data's input pipelines, lookup tables and variables for asyncio, without TensorFlow."""

import importlib
from typing import TYPE_CHECKING

from pipeline import name_clash  # noqa: F401

# isort: split
from ops.elements import Spec, pad_and_stack
from ops.errors import CheckpointError, DataError, Overloaded, UninitializedError
from ops.errors import _LateError as _LateError
from ops.files.example import encode_example, parse_example
from ops.plan import INFINITE, UNKNOWN
from ops.runtime import AUTOTUNE
from pipeline.blocking import BlockingStream
from pipeline.dataset import Dataset
from pipeline.dsl.rate_limit import RateLimit
from pipeline.stream import Stream

if TYPE_CHECKING:
    from ops.state.lookup_table import LookupTable
    from ops.state.variable import Variable
    from ops.state.vocabulary import Vocabulary
    from pipeline import raw_ops
    from pipeline.batcher import Batcher
    from pipeline.metrics import PrometheusCollector
else:
    # A `Dataset` needs none of these, so a program loads only those that it names.
    _HOMES = {
        "Batcher": "pipeline.batcher",
        "LookupTable": "ops.state.lookup_table",
        "PrometheusCollector": "pipeline.metrics",
        "Variable": "ops.state.variable",
        "Vocabulary": "ops.state.vocabulary",
    }

    def __getattr__(name: str) -> object:
        if name == "raw_ops":
            return importlib.import_module("pipeline.raw_ops")
        if name not in _HOMES:
            raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
        globals()[name] = value = getattr(importlib.import_module(_HOMES[name]), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "AUTOTUNE",
    "INFINITE",
    "UNKNOWN",
    "Batcher",
    "BlockingStream",
    "CheckpointError",
    "DataError",
    "Dataset",
    "LookupTable",
    "Overloaded",
    "PrometheusCollector",
    "RateLimit",
    "Spec",
    "Stream",
    "UninitializedError",
    "Variable",
    "Vocabulary",
    "encode_example",
    "pad_and_stack",
    "parse_example",
    "raw_ops",
]
