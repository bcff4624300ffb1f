"""The accounts of one rate limit: what has been used lately, and when there is room again."""

import math
from collections import deque
from dataclasses import dataclass

_MARGIN = 0.02
"""A server counts a request when it arrives, which is some time between the start of our call and
its end. If we counted from the start, a late arrival and a prompt one a period later would share
one of the server's periods. So a call counts from its end, but no later than this share of a
period after its start, so that slow calls do not waste the quota."""

_RESOLUTION = 2**-12
"""Costs within this share of a period are kept as one, which bounds the memory of a large quota."""

_ROUNDING = 1e-9


@dataclass(slots=True, eq=False)
class Charge:
    """The cost of the calls that began at about one time."""

    first: float
    last: float
    """When the first and the last of them began."""
    expiry: float
    cost: float = 0
    running: int = 0
    expired: bool = False


class Quota:
    """At most `count` in any `per` seconds. It is given the time, and takes no lock."""

    def __init__(self, count: float, per: float) -> None:
        self.count = count
        self.per = per
        self.longest = per * (1 + _MARGIN)
        """How long after its start a call can count."""
        self.paused_until = -math.inf
        self._charges: deque[Charge] = deque()
        self._used = 0.0

    def can_hold(self, cost: float) -> bool:
        """Whether there could ever be room for `cost`."""
        return cost <= self.count * (1 + _ROUNDING)

    def free_at(self, cost: float, now: float) -> float:
        """The earliest time, from `now` on, at which there may be room for `cost`."""
        self._expire(now)
        if not self.can_hold(cost):
            return math.inf
        moment, used = max(now, self.paused_until), self._used
        for charge in self._charges:
            if self.can_hold(used + cost):
                break
            moment, used = max(moment, charge.expiry), used - charge.cost
        return moment

    def take(self, cost: float, now: float) -> Charge:
        """Count a call that may begin. Either `end` or `refund` has to follow."""
        charges = self._charges
        if not charges or now - charges[-1].first > self.per * _RESOLUTION:
            charges.append(Charge(now, now, now))
        charge = charges[-1]
        charge.cost += cost
        charge.running += 1
        self._used += cost
        charge.last = now
        charge.expiry = max(charge.expiry, now + self.per)
        return charge

    def end(self, charge: Charge, now: float) -> None:
        """Take note that a call of `charge` has ended."""
        charge.running -= 1
        charge.expiry = max(charge.expiry, min(now + self.per, charge.last + self.longest))

    def refund(self, charge: Charge, cost: float) -> None:
        """Undo `take`, for a call that was never made."""
        charge.running -= 1
        if not charge.expired:
            charge.cost -= cost
            self._used -= cost

    def _expire(self, now: float) -> None:
        charges = self._charges
        while charges and (charge := charges[0]).expiry <= now:
            if charge.running and now < charge.last + self.longest:
                charge.expiry = charge.last + self.longest
                return
            charges.popleft().expired = True
            self._used = self._used - charge.cost if charges else 0.0
