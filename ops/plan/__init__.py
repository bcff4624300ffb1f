"""The plan: operators as data, their properties, and how they are compiled and shown."""

from ops.plan.compiler import (
    FLATTEN_CONCATENATIONS,
    FUSE_STEPS,
    GATHER_ROWS,
    KEEP_COLUMNS,
    READ_BY_POSITION,
    REWRITES,
)
from ops.plan.describe import FUNCTION, checksum, describe, describe_all, immutable_part
from ops.plan.epochs import Epochs
from ops.plan.kept import Kept
from ops.plan.lowering import build, build_input
from ops.plan.op import ColumnSource, Op, StandIn, opaque, tuning
from ops.plan.picking import ENDLESS, Picker, Positions, Stride
from ops.plan.plan import InnerDataset, Plan, drawn_seeds
from ops.plan.properties import INFINITE, UNKNOWN, Properties, reshape, union
from ops.plan.ranks import Rank, Remainder, Share
from ops.plan.seed import Seed
