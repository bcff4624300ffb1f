"""Decides whose turn it is, among all who wait for rate limits, on any event loops.

Whoever is awake gives out the permits for everyone. So a waiter whose loop is blocked, or has
closed, holds up nobody else.
"""

from __future__ import annotations

import asyncio
import math
import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NoReturn, TypeGuard

from ops.calls.quota import Charge, Quota
from ops.runtime import on_loop, resolve
from ops.runtime.compat import running_loop

_lock = threading.RLock()
"""Guards every limit, since one permit may be for several. A signal handler may pause one."""

_COARSE_TICK = 0.001
"""uvloop's timers are rounded to this, and so may be early."""


class Limit(Quota):
    """A quota, with those who wait for it."""

    def __init__(self, count: float, per: float) -> None:
        super().__init__(count, per)
        self.scheduler = _Scheduler()

    def pause(self, seconds: float) -> None:
        """Give no permit for so long. Waiters find that out when they are next due."""
        with _lock:
            self.paused_until = max(self.paused_until, self.scheduler.current().now() + seconds)

    def __repr__(self) -> str:
        return f"RateLimit({self.count:.12g}, per={self.per:.12g})"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"cannot pickle {self!r}: a copy in another process would allow as many calls again. "
            "Pass it as limit= to the map that has the executor, which obeys it in this process; "
            "or let each process make one with its share of the count."
        )


Costs = Mapping[Limit, float]


@dataclass(slots=True, eq=False)
class Permit:
    """The right to make one call. Once it has that, its holder must `end` or `refund` it."""

    lane: Lane
    costs: Costs
    granted: asyncio.Future[None]
    charges: dict[Limit, Charge] | None = None

    def end(self) -> None:
        """Take note that the call has ended."""
        with _lock:
            now = self.lane.scheduler.now()
            for limit, charge in (self.charges or {}).items():
                limit.end(charge, now)

    def refund(self) -> None:
        """Give it back unused, or stop waiting for it."""
        with _lock:
            self.withdraw()
            self.lane.scheduler.serve()

    def withdraw(self) -> None:
        """As `refund`, under the lock, and without serving the others."""
        self.lane.waiting.pop(self, None)
        for limit, charge in (self.charges or {}).items():
            limit.refund(charge, self.costs[limit])
        self.charges = None

    def begin(self, now: float) -> bool:
        """Count from `now`. False if it has lapsed, or a pause has begun, since it was granted."""
        charges = (self.charges or {}).items()
        if any(charge.expired or limit.paused_until > now for limit, charge in charges):
            return False
        # Permits that were granted together share a charge, but their calls begin one by one. If
        # all counted from the last of them, each period would be longer by the time that took.
        for limit, charge in charges:
            limit.refund(charge, self.costs[limit])
        self.charges = {limit: limit.take(cost, now) for limit, cost in self.costs.items()}
        return True


class Lane:
    """Waiters for the same limits, who are served in order of arrival. Lanes take turns."""

    def __init__(self, limits: Iterable[Limit]) -> None:
        self.limits = list(dict.fromkeys(limits))
        self.waiting: OrderedDict[Permit, None] = OrderedDict()
        with _lock:
            for limit in self.limits:
                self.scheduler.absorb(limit.scheduler.current())

    @property
    def scheduler(self) -> _Scheduler:
        """The one that all its limits share."""
        return self.limits[0].scheduler.current()

    async def acquire(self, costs: Costs) -> Permit:
        """Wait until all the limits have room at once. If this is cancelled, nothing is taken."""
        loop = asyncio.get_running_loop()
        permit = Permit(self, costs, loop.create_future())
        with _lock:
            alarm = self.scheduler.alarm_for(loop)
            alarm.waiters += 1
            self.scheduler.enqueue(permit, first=False)
        try:
            while True:
                await permit.granted
                with _lock:
                    if permit.begin(self.scheduler.now()):
                        self.scheduler.dismiss(alarm)
                        return permit
                    permit.withdraw()
                    permit.granted = loop.create_future()
                    self.scheduler.enqueue(permit, first=True)
        except GeneratorExit:  # Its loop has closed, and this may be the collector, at any point.
            raise
        except BaseException:
            with _lock:
                self.scheduler.dismiss(alarm)
                permit.refund()
            raise


class _Scheduler:
    """Serves the lanes of a limit, and of all that were ever used together with it."""

    def __init__(self) -> None:
        self._lanes: dict[Lane, None] = {}
        """Those with waiters, in the order of their turns."""
        self._alarms: list[_Alarm] = []
        self._due = math.inf
        self._successor: _Scheduler | None = None
        self._last_loop: weakref.ref[asyncio.AbstractEventLoop] | None = None

    def current(self) -> _Scheduler:
        """This one, or the one that has taken over from it."""
        scheduler = self
        while scheduler._successor is not None:
            scheduler = scheduler._successor
        if scheduler is not self:
            self._successor = scheduler
        return scheduler

    def absorb(self, other: _Scheduler) -> None:
        if other is not self:
            self._lanes |= other._lanes
            self._alarms += other._alarms
            self._due = min(self._due, other._due)
            self._last_loop = self._last_loop or other._last_loop
            other._lanes, other._alarms, other._successor = {}, [], self

    def now(self) -> float:
        """The time by the monotonic clock, which asyncio's loops tell unless theirs is virtual."""
        loop = running_loop() or (self._last_loop and self._last_loop())
        return loop.time() if _is_asyncios(loop) else time.monotonic()

    def alarm_for(self, loop: asyncio.AbstractEventLoop) -> _Alarm:
        self._last_loop = weakref.ref(loop)
        for alarm in self._alarms:
            if alarm.loop is loop:
                return alarm
        self._alarms.append(alarm := _Alarm(self, loop))
        return alarm

    def dismiss(self, alarm: _Alarm) -> None:
        """Take note that one waiter on the loop of `alarm` has stopped waiting."""
        alarm.waiters -= 1
        if not alarm.waiters:
            alarm.cancel()
            self._alarms.remove(alarm)

    def enqueue(self, permit: Permit, *, first: bool) -> None:
        lane = permit.lane
        lane.waiting[permit] = None
        lane.waiting.move_to_end(permit, last=not first)
        self._lanes[lane] = None
        if first or len(lane.waiting) == 1:
            self.serve()
        else:
            self._set_alarms()

    def serve(self) -> None:
        """Grant every permit that can be, and have each waiting loop come back for the next.

        A lane that has to wait claims its cost from those after it, or a stream of small costs
        would starve a large one. But it claims nothing of a limit in which their costs will have
        expired by its time, so that one tenant's pause does not stop a limit that all share.
        """
        now, self._due = self.now(), math.inf
        claimed: dict[Limit, float] = {}
        exhausted: set[Limit] = set()
        turns = deque(self._lanes)
        while turns:
            if not (lane := turns.popleft()).waiting:
                del self._lanes[lane]
            elif exhausted.isdisjoint(lane.limits):
                permit = next(iter(lane.waiting))
                needs = {each: cost + claimed.get(each, 0) for each, cost in permit.costs.items()}
                times = {each: each.free_at(need, now) for each, need in needs.items()}
                ready = max(times.values())
                if ready <= now or permit.granted.get_loop().is_closed():
                    self._grant(permit, now)
                    turns.append(lane)
                    continue
                self._due = min(self._due, ready)
                for limit, moment in times.items():
                    if moment == ready or ready < now + limit.longest:
                        claimed[limit] = needs[limit]
                        if moment > now:
                            exhausted.add(limit)
        self._set_alarms()

    def _grant(self, permit: Permit, now: float) -> None:
        lane, loop = permit.lane, permit.granted.get_loop()
        del lane.waiting[permit]
        self._lanes[lane] = self._lanes.pop(lane)  # Its next turn comes after the others'.
        if not loop.is_closed():
            permit.charges = {each: each.take(cost, now) for each, cost in permit.costs.items()}
            on_loop(loop, partial(resolve, permit.granted))

    def _set_alarms(self) -> None:
        self._alarms = [alarm for alarm in self._alarms if not alarm.loop.is_closed()]
        for alarm in self._alarms:
            alarm.ring_by(self._due)


class _Alarm:
    """The timer of one loop that has waiters."""

    def __init__(self, scheduler: _Scheduler, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.waiters = 0
        self._scheduler = scheduler
        self._due = math.inf
        self._timer: asyncio.TimerHandle | None = None

    def ring_by(self, due: float) -> None:
        if due < self._due:
            self._due = due
            on_loop(self.loop, self._start)

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _start(self) -> None:
        with _lock:
            self.cancel()
            if self.waiters and self._due < math.inf:
                if _is_asyncios(self.loop):
                    self._timer = self.loop.call_at(self._due, self._ring)
                else:
                    delay = self._due - time.monotonic() + _COARSE_TICK
                    self._timer = self.loop.call_later(delay, self._ring)

    def _ring(self) -> None:
        with _lock:
            self._due = math.inf
            self._scheduler.current().serve()


def _is_asyncios(loop: object) -> TypeGuard[asyncio.BaseEventLoop]:
    """Another kind of loop may have a clock of its own, which no other loop could read."""
    return isinstance(loop, asyncio.BaseEventLoop)
