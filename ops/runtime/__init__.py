"""What every stage is built on: the stage protocol, the run, buffers, time slices and threads.

The names here are those that stages commonly need. Rarer ones are imported
from their own modules.
"""

from ops.runtime.buffer import Buffered
from ops.runtime.chunk_stage import ChunkStage, take_first
from ops.runtime.deadline import Deadline, pull_until
from ops.runtime.determinism import DETERMINISTIC, Determinism, Varies
from ops.runtime.failure import Entry, Failure, annotate, blame, from_entry, to_entry
from ops.runtime.feed import Feed, ListFeed
from ops.runtime.graph import Consumer, Graph
from ops.runtime.holding import EVERYTHING, NOTHING, PASSING, Arrivals, Holding
from ops.runtime.meter import Label, Meter
from ops.runtime.read_ahead import ReadAhead
from ops.runtime.run import MAX_CHUNK, Run, Signal
from ops.runtime.scope import MAX_BYTES, Scope
from ops.runtime.sizes import estimate_bytes
from ops.runtime.slices import MOMENT, ChunkSizer
from ops.runtime.snapshots import Snapshot, State
from ops.runtime.stage import Owner, Stage, is_stopping
from ops.runtime.stage_thread import StageThread
from ops.runtime.threads import JobThread, Worker, on_loop, post, resolve, start_thread
from ops.runtime.tuner import AUTOTUNE, ParallelismTuner
