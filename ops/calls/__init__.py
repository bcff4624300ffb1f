"""How a user's function is called: steps, fusion, retries, and the ordered window."""

from ops.calls.backoff import Backoff
from ops.calls.caller import Caller, is_interruption
from ops.calls.chain import Chain, Suspended, meters_of, runs_on_loop
from ops.calls.functions import Function
from ops.calls.map_stage import MapStage, SizedMapStage
from ops.calls.options import CallOptions, Policy, Workers, is_costly
from ops.calls.parallel_stage import ParallelMapStage
from ops.calls.steps import (
    DROP,
    END,
    Dropped,
    EffectStep,
    Executor,
    FilterStep,
    Keyed,
    KeyStep,
    Step,
)
from ops.calls.window import NO_KEY, Call, OrderedWindow
