"""Agreement among the ranks of `torch.distributed`."""

import weakref
from typing import Any

from ops import tensors

_cpu_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""For a default process group that cannot reduce on the CPU, one of the same ranks that can."""


def on_all_ranks(condition: bool) -> bool:
    """Whether it holds on every rank. All must ask, equally often."""
    torch = tensors.torch()
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return condition
    group = world = distributed.group.WORLD
    if "gloo" not in distributed.get_backend():
        # To read a flag back from the GPU would wait for all the work that is queued there.
        if world not in _cpu_groups:
            _cpu_groups[world] = distributed.new_group(backend="gloo")
        group = _cpu_groups[world]
    flag = torch.tensor(int(condition), device="cpu")
    distributed.all_reduce(flag, distributed.ReduceOp.MIN, group)
    return bool(flag)
