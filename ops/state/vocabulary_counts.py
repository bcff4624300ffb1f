"""Chooses a vocabulary's tokens by how often they occur."""

import numbers
import operator
from typing import Any


def commonest(counts: Any, min_count: float, max_size: int | None, reserved: Any) -> list[Any]:
    """The tokens of `Vocabulary.from_counts`, in the order of their ids."""
    if not hasattr(counts, "items"):
        raise TypeError(
            f"counts must map tokens to numbers, but is a {type(counts).__name__}. "
            "Pass collections.Counter(tokens), or dict(zip(tokens, counts))."
        )
    if not isinstance(min_count, numbers.Real):
        raise TypeError(f"min_count must be a number, not {min_count!r}")
    if isinstance(reserved, str | bytes | set | frozenset):
        raise TypeError(
            f"reserved must be a list of tokens, in the order of their ids: {reserved!r}"
        )
    first = list(reserved)
    if max_size is not None and operator.index(max_size) < len(first):
        raise ValueError(f"max_size={max_size} has no room for the {len(first)} reserved tokens")

    taken, kept = set(first), {}
    for token, count in counts.items():
        if type(count) is not int and not (isinstance(count, numbers.Real) and count == count):
            raise TypeError(f"the count of {token!r} must be a number, not {count!r}")
        if count >= min_count and token not in taken:
            kept[token] = count
    try:
        tokens = sorted(kept)
    except TypeError:
        kinds = sorted({type(token).__name__ for token in kept})
        raise TypeError(f"tokens must be all str, all bytes or all integers, not {kinds}") from None
    tokens.sort(key=kept.__getitem__, reverse=True)  # It is stable, also in reverse.
    return [*first, *tokens][:max_size]
