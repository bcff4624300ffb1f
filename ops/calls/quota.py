"""The accounts of one rate limit: what has been used lately, and when there is room again."""

import math
from bisect import insort
from dataclasses import dataclass
from operator import attrgetter

_MARGIN = 0.02
"""A server counts a request when it arrives, which is some time between the start of our call and
its end. If we counted from the start, a late arrival and a prompt one a period later would share
one of the server's periods. So a call counts from its end, but no later than this share of a
period after its start, so that slow calls do not waste the quota."""

_HICCUP = 0.1
"""A burst, or a stall at either end, can make a request arrive later than that margin allows for.
Its call then takes longer than the quickest by as much. So a call counts from that much after its
start, if it is under this many seconds and this share of a period. More is taken to be work."""

_RESOLUTION = 2**-12
"""Costs within this share of a period are kept as one, which bounds the memory of a large quota."""

_ROUNDING = 1e-9
_EXPIRY = attrgetter("expiry")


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
        """How long after its start a call counts, unless it has met a hiccup."""
        self.paused_until = -math.inf
        self._charges: list[Charge] = []
        """In the order of their expiry."""
        self._latest = Charge(-math.inf, -math.inf, -math.inf, expired=True)
        self._quickest = math.inf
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
        if self._latest.expired or now - self._latest.first > self.per * _RESOLUTION:
            self._latest = Charge(now, now, now + self.per)
            insort(self._charges, self._latest, key=_EXPIRY)
        charge = self._latest
        charge.cost += cost
        charge.running += 1
        self._used += cost
        charge.last = now
        self._postpone(charge, now + self.per)
        return charge

    def end(self, charge: Charge, now: float) -> None:
        """Take note that a call of `charge` has ended."""
        charge.running -= 1
        self._quickest = min(self._quickest, now - charge.first)
        expiry = min(now + self.per, charge.last + self.longest)
        if (delay := now - charge.last - self._quickest) < _HICCUP * min(1, self.per):
            expiry = max(expiry, charge.last + delay + self.per)
        self._postpone(charge, expiry)

    def refund(self, charge: Charge, cost: float) -> None:
        """Undo `take`, for a call that was never made."""
        charge.running -= 1
        if not charge.expired:
            charge.cost -= cost
            self._used -= cost

    def _postpone(self, charge: Charge, expiry: float) -> None:
        if expiry > charge.expiry and not charge.expired:
            charge.expiry = expiry
            self._charges.remove(charge)
            insort(self._charges, charge, key=_EXPIRY)

    def _expire(self, now: float) -> None:
        charges = self._charges
        while charges and (charge := charges[0]).expiry <= now:
            if charge.running and now < charge.last + self.longest:
                self._postpone(charge, charge.last + self.longest)
            else:
                charges.pop(0).expired = True
                self._used = self._used - charge.cost if charges else 0.0
