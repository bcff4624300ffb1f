"""Chooses the whole sequences that fill a row, for `pack(mode="first_fit")`.

Seeded runs and checkpoints rely on these choices, so they must never change.
"""

from bisect import bisect_left, bisect_right, insort
from collections import deque

from ops.elements.sequences import Fields, length_of

_TOLERATED_GAP = 32
"""A gap of up to one part in this many is left as it is. Closing every gap would use up the short
sequences, which the rows of the longest ones need."""

_PAIRS_TRIED = 8


class SequencePool:
    """The sequences that wait for a row of `row_length`.

    A row starts with the one that has waited longest, so that none is passed over for ever. Then
    it takes the longest that fits, again and again: first fit, in order of decreasing length.
    """

    def __init__(self, row_length: int) -> None:
        self._row_length = row_length
        self.sequences: dict[int, Fields] = {}
        """By their numbers, which rise in order of arrival."""
        self.tokens = 0
        self._numbers: dict[int, deque[int]] = {}
        """The numbers of the sequences of each length, oldest first."""
        self._lengths: list[int] = []
        """The keys of `_numbers`, sorted."""
        self._arrivals: deque[int] = deque()
        """The numbers, oldest first. Any but the first may have left the pool."""

    @property
    def oldest(self) -> int:
        """The number of the sequence that has waited longest. The pool must not be empty."""
        return self._arrivals[0]

    def add(self, number: int, sequence: Fields) -> None:
        """Take in a sequence that is neither empty nor longer than a row."""
        length = length_of(sequence)
        if length not in self._numbers:
            self._numbers[length] = deque()
            insort(self._lengths, length)
        self._numbers[length].append(number)
        self._arrivals.append(number)
        self.sequences[number] = sequence
        self.tokens += length

    def take_row(self) -> list[Fields]:
        """Remove the sequences of the next row, and return them in order of arrival."""
        chosen, room = [], self._row_length
        length = length_of(self.sequences[self.oldest])
        while length:
            chosen.append(self._numbers[length].popleft())
            if not self._numbers[length]:
                del self._numbers[length], self._lengths[bisect_left(self._lengths, length)]
            room -= length
            length = self._next_length(room)
        self.tokens -= self._row_length - room
        row = list(map(self.sequences.pop, sorted(chosen)))
        while self._arrivals and self._arrivals[0] not in self.sequences:
            self._arrivals.popleft()
        return row

    def _next_length(self, room: int) -> int:
        """The length of the sequence to put in this much room, or 0 if none fits."""
        best = self._longest(room)
        gap = room - best
        if best and self._row_length < gap * _TOLERATED_GAP and gap < self._lengths[0]:
            # Nothing would fit in that gap. Two sequences of about half the room may leave less.
            half = bisect_right(self._lengths, room // 2)
            for length in reversed(self._lengths[max(0, half - _PAIRS_TRIED) : half]):
                partner = self._longest(room - length)
                exists = partner != length or len(self._numbers[length]) > 1
                if exists and room - length - partner < gap:
                    best, gap = length, room - length - partner
        return best

    def _longest(self, room: int) -> int:
        fitting = bisect_right(self._lengths, room)
        return self._lengths[fitting - 1] if fitting else 0
