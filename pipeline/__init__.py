"""tf.data's input pipelines, lookup tables and variables for asyncio, without TensorFlow."""

from ops.kernels.collate import pad_and_stack
from ops.kernels.spec import Spec
from ops.runtime.tuner import AUTOTUNE
from pipeline.blocking import BlockingStream
from pipeline.dataset import Dataset
from pipeline.plan import INFINITE, UNKNOWN
from pipeline.stream import Stream

__all__ = [
    "AUTOTUNE",
    "INFINITE",
    "UNKNOWN",
    "BlockingStream",
    "Dataset",
    "Spec",
    "Stream",
    "pad_and_stack",
]
