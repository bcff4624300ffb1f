"""tf.data's input pipelines, lookup tables and variables for asyncio, without TensorFlow."""

from ops.errors import CheckpointError, DataError, Overloaded, UninitializedError
from ops.files.example import encode_example, parse_example
from ops.kernels.collate import pad_and_stack
from ops.kernels.spec import Spec
from ops.runtime.tuner import AUTOTUNE
from ops.state.lookup_table import LookupTable
from ops.state.variable import Variable
from ops.state.vocabulary import Vocabulary
from pipeline import raw_ops
from pipeline.batcher import Batcher
from pipeline.blocking import BlockingStream
from pipeline.dataset import Dataset
from pipeline.metrics import PrometheusCollector
from pipeline.plan import INFINITE, UNKNOWN
from pipeline.stream import Stream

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
