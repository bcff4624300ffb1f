"""Plain substitutes for the parts of an error that a checkpoint cannot hold, such as a response.

No property is read and no method is called, but for `str`, `repr` and a mapping's `items`: the
body of a response, for one, would be fetched from the network.
"""

import contextlib
import re
import sys
from collections import deque
from collections.abc import Callable, Container, Iterable, Mapping
from itertools import islice
from types import MemberDescriptorType, ModuleType
from typing import Any

_MAX_DEPTH = 4
_MAX_ITEMS = 100
"""For each container or object."""
_MAX_VALUES = 1000
"""For each argument or attribute of an error, as are the characters."""
_MAX_CHARACTERS = 2**17
_MAX_TEXT = 2**14
_MAX_REPR = 2000

_SECRET_WORD = (
    r"authorization|cookie|token(?!s|iz)|passw(?:or)?d|secret|credential|signature"
    r"|(?:api|access|private)[-_ ]?key|(?<![a-z])auth(?![a-z])"
)
_SECRET_NAME = re.compile(_SECRET_WORD, re.IGNORECASE)
_SECRET_IN_TEXT = re.compile(
    rf"""(?P<name>(?:{_SECRET_WORD})[\w-]{{0,40}}(?:["']?\s?[:=]|["'],)\s?)"""
    r"""(?:(?P<open>b?(?P<quote>["']))(?:\\.|(?!(?P=quote)).)*"""
    r"|(?<=cookie: )[^\r\n]+"
    r"""|(?:(?:bearer|basic|token) )?[^\s&,;"'()<>{}\[\]]+)"""
    r"|(?<=://)[^/@\s]+(?=@)",
    re.IGNORECASE,
)
_MIN_SECRET = 6
"""A shorter value is not looked for in other texts, where it would match by chance."""
_HIDDEN = "***"

_LEFT_OUT: Any = object()


class StandIn:
    """An object of a restored error: the data attributes, `str` and `repr` of the original."""

    __module__ = "pipeline.stand_ins"
    __slots__ = ("__dict__", "_repr", "_str")

    def __init__(self, text: str, representation: str, attributes: dict[str, Any]) -> None:
        self._str, self._repr = text, representation
        vars(self).update(attributes)

    def __str__(self) -> str:
        return self._str

    def __repr__(self) -> str:
        return self._repr


class CaselessDict(dict[Any, Any]):
    """Stands in for a mapping that finds a key in any letter case, as HTTP's headers do."""

    __module__ = "pipeline.stand_ins"

    def __missing__(self, key: Any) -> Any:
        for name, value in self.items():
            if isinstance(key, str) and isinstance(name, str) and name.lower() == key.lower():
                return value
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return self.get(key, _LEFT_OUT) is not _LEFT_OUT

    def get(self, key: Any, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default


def is_secret(name: object) -> bool:
    """Whether an attribute's name, or a key, looks like that of a credential."""
    if isinstance(name, bytes):
        name = name.decode("latin-1")
    return isinstance(name, str) and _SECRET_NAME.search(name) is not None


def is_internal(cls: type) -> bool:
    """Whether no file may name this class."""
    return str(cls.__module__).startswith("ops.")


def text_of(value: object, show: Callable[[object], str] = str) -> str | None:
    """Its `str` or `repr`, or `None` if that fails."""
    try:
        return str.__str__(show(value))
    except Exception:
        return None


class _TooLarge(Exception):
    pass


class Substitutes:
    """Makes the substitutes for one error. `enclosing` has the ids of what contains its parts."""

    def __init__(self, enclosing: Container[int]) -> None:
        self._enclosing = enclosing
        self._secrets: set[str] = set()
        """The values that were left out. A `repr` may show one without its name."""
        self._values = self._characters = 0

    def of(self, value: Any) -> Any:
        """A substitute for `value`, as deep as the limits on its size allow."""
        for depth in range(_MAX_DEPTH, 0, -1):
            with contextlib.suppress(_TooLarge):
                known = len(self._secrets)
                plain = self._attempt(value, depth)
                # The texts that were made first may show a secret that was found later.
                return plain if len(self._secrets) == known else self._attempt(value, depth)
        return self.text_only(value)

    def text_only(self, value: Any) -> StandIn:
        """A substitute without attributes."""
        return StandIn(*self._texts(value), {})

    def censored(self, text: str, most: int = _MAX_TEXT) -> str:
        """The start of `text`, without what looks like a credential."""
        text = text[: 2 * most]  # With room to spare, so that a secret at the cut is recognised.
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, _HIDDEN)
        return _SECRET_IN_TEXT.sub(rf"\g<name>\g<open>{_HIDDEN}", text)[:most]

    def _attempt(self, value: Any, depth: int) -> Any:
        self._values = self._characters = 0
        plain = self._plain(value, depth)
        return self.text_only(value) if plain is _LEFT_OUT else plain

    def _plain(self, value: Any, depth: int) -> Any:
        self._values += 1
        if self._values > _MAX_VALUES or self._characters > _MAX_CHARACTERS:
            raise _TooLarge
        try:
            if (leaf := self._leaf(value, depth)) is not _LEFT_OUT:
                return leaf
            if callable(value) or isinstance(value, ModuleType):
                return _LEFT_OUT
            if depth and id(value) not in self._enclosing and not is_internal(type(value)):
                return self._composite(value, depth - 1)
        except _TooLarge:
            raise
        except Exception:  # A mapping of the user's may fail, and another thread may change one.
            pass
        return self.text_only(value)

    def _leaf(self, value: Any, depth: int) -> Any:
        # Not at the top: a worker process loads this module, and starts sooner without numpy.
        import numpy as np

        from ops.storage import composites

        if value is None or isinstance(value, bool | np.number | np.bool_ | StandIn):
            return value
        if isinstance(value, int):
            return int.__int__(value)
        if isinstance(value, float):
            return float.__float__(value)
        if isinstance(value, str):
            return self._cut(str.__str__(value), _MAX_TEXT)
        if isinstance(value, bytes | bytearray):
            return self._cut(value[: 2 * _MAX_TEXT].decode("latin-1"), _MAX_TEXT).encode("latin-1")
        if (composite := composites.BY_TYPE.get(type(value))) and composite.split(value):
            return value
        if type(value) is np.ndarray and value.dtype.kind in "biufc" and value.nbytes <= _MAX_TEXT:
            self._characters += value.nbytes
            return value
        if isinstance(value, BaseException) and depth and id(value) not in self._enclosing:
            return value
        return _LEFT_OUT

    def _composite(self, value: Any, depth: int) -> Any:
        if _is_mapping(value):
            pairs = list(islice(value.items(), _MAX_ITEMS))
            named = self._named(pairs, depth)
            return CaselessDict(named) if _ignores_case(value, named) else named
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            attributes = self._named(zip(value._fields, value, strict=False), depth)
        elif isinstance(value, list | tuple | set | frozenset | deque):
            items = [item for item in islice(value, _MAX_ITEMS) if not self._hides_pair(item)]
            plain = [self._plain(item, depth) for item in items]
            plain = [
                self.text_only(item) if made is _LEFT_OUT else made
                for item, made in zip(items, plain, strict=True)
            ]
            return tuple(plain) if isinstance(value, tuple) else plain
        else:
            found = data_attributes(value, type(value).__mro__)
            attributes = self._named(self._public(value, found), depth)
        return StandIn(*self._texts(value), attributes)

    def _public(self, value: Any, found: dict[str, Any]) -> Iterable[tuple[str, Any]]:
        """A private attribute is kept only under the name of the property that it is behind."""
        for name, item in found.items():
            public = name.strip("_")
            if self._hides(name, item):
                continue
            has_property = any(public in vars(cls) for cls in type(value).__mro__)
            if public == name or (has_property and public not in found):
                yield public, item

    def _named(self, pairs: Iterable[tuple[Any, Any]], depth: int) -> dict[Any, Any]:
        kept = [pair for pair in islice(pairs, _MAX_ITEMS) if not self._hides(*pair)]
        named: dict[Any, Any] = {}
        for key, item in kept:
            plain_key = isinstance(key, str | bytes | int | float | None)
            if plain_key and (plain := self._plain(item, depth)) is not _LEFT_OUT:
                named.setdefault(self._plain(key, 0), plain)
        return named

    def _hides_pair(self, item: Any) -> bool:
        return isinstance(item, tuple | list) and len(item) == 2 and self._hides(*item)

    def _hides(self, name: object, value: object) -> bool:
        if not is_secret(name):
            return False
        if isinstance(value, bytes):
            value = value.decode("latin-1")
        if isinstance(value, str):  # The last word is what follows "Bearer".
            words = value, value.rpartition(" ")[2]
            self._secrets.update(word for word in words if len(word) >= _MIN_SECRET)
        return True

    def _texts(self, value: Any) -> tuple[str, str]:
        name = f"<{type(value).__qualname__}>"
        if is_internal(type(value)) or isinstance(value, list | dict | set | deque):
            return name, name  # A container that is too deep may be of any size.
        shown = text_of(value, repr) or name
        text = text_of(value)
        return self._cut(shown if text is None else text, _MAX_REPR), self._cut(shown, _MAX_REPR)

    def _cut(self, text: str, most: int) -> str:
        text = self.censored(text, most)
        self._characters += len(text)
        return text


def data_attributes(value: Any, classes: Iterable[type]) -> dict[str, Any]:
    """What is in the `__dict__` of `value`, and the slots and constants of these classes."""
    found = dict(getattr(value, "__dict__", {}))
    for cls in classes:
        for name, member in vars(cls).items():
            if name.startswith("__"):
                continue
            if isinstance(member, MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found.setdefault(name, member.__get__(value))
            elif not (name.startswith("_") or callable(member) or hasattr(member, "__get__")):
                found.setdefault(name, member)
    return found


def _is_mapping(value: Any) -> bool:
    """The headers in the errors of `urllib` are an email message, which only acts as one."""
    messages = sys.modules.get("email.message")
    return isinstance(value, (Mapping, messages.Message) if messages else Mapping)


def _ignores_case(mapping: Mapping[Any, Any], named: dict[Any, Any]) -> bool:
    others = (key.swapcase() for key in named if isinstance(key, str))
    return any(other not in named and other in mapping for other in islice(others, 3))
