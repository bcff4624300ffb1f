"""Picks the caller that a policy needs."""

from ops.calls.caller import Caller
from ops.calls.chain import Chain
from ops.calls.costly_caller import CostlyCaller
from ops.calls.options import Policy, RemoteAttempts, is_costly
from ops.runtime import Scope, StageThread


def new_caller(
    scope: Scope,
    chain: Chain,
    thread: StageThread,
    policy: Policy | None,
    remote: RemoteAttempts | None,
) -> Caller:
    """One for the stage at `scope`. Only a costly policy can have `remote` attempts."""
    if policy is None or not is_costly(policy):
        return Caller(scope.run, chain, thread, policy)
    if policy.batching is None:
        return CostlyCaller(scope, chain, thread, policy, remote)
    from ops.calls.batch_caller import BatchCaller  # It needs numpy, which a worker may not.

    return BatchCaller(scope, chain, thread, policy, remote)
