"""Reads a vocabulary file: a token a line, or the JSON of a tokenizer."""

import itertools
import json
import re
import warnings
from typing import Any

from ops.errors import DataError, printable

_NUMBERED = re.compile(r"(.+)([\t ])(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)")
_OWN_WAY = "read the file yourself, and pass the list of tokens to Vocabulary()."


def read_tokens(path: str, encoding: str) -> list[str]:
    """The tokens, in the order of their ids."""
    text = _read_text(path, encoding)
    if (loaded := _load_json(path, text)) is not None:
        tokens = _from_json(path, loaded)
    else:
        tokens = _without_numbers(path, _lines(text))
        _check_lines(path, tokens)
    if not tokens:
        raise _error(path, "it holds no tokens. For an empty vocabulary, use Vocabulary().")
    return tokens


def _read_text(path: str, encoding: str) -> str:
    with open(path, "rb") as file:
        try:
            return file.read().decode(encoding)
        except UnicodeDecodeError as error:
            line = 1 + error.object[: error.start].decode(encoding, "replace").count("\n")
            advice = 'Pass the file\'s encoding=, such as "utf-16" or "cp1252".'
            raise _error(path, f"line {line} is not valid {encoding}. {advice}", line) from None


def _lines(text: str) -> list[str]:
    """A CR is part of a token, unless it stands before an LF or the file has no LF."""
    text = text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")
    return text.removesuffix("\r").rstrip("\n").split("\n") if text.strip("\n") else []


def _without_numbers(path: str, lines: list[str]) -> list[str]:
    """The tokens of lines that may each end in a number."""
    if not (len(lines) > 1 and all(map(_NUMBERED.fullmatch, lines))):
        return lines
    tokens, separators, texts = zip(*[_NUMBERED.findall(line)[0] for line in lines], strict=True)
    numbers = list(map(float, texts))
    are_ids = numbers == list(range(len(lines)))
    problem = "each line ends in a number, such as a count or an id. To leave those out, "
    if set(separators) == {"\t"}:
        if are_ids or max(numbers) <= 0:  # SentencePiece writes log probabilities.
            return list(tokens)
        raise _error(path, problem + _OWN_WAY)
    # Spaces belong to a token, and "class 1" is a likely one. So this can only be a doubt.
    if len(set(tokens)) == len(tokens) and (are_ids or numbers == sorted(numbers, reverse=True)):
        warnings.warn(printable(f"{path}: {problem}{_OWN_WAY}"), stacklevel=4)
    return lines


def _check_lines(path: str, tokens: list[str]) -> None:
    lines: dict[str, int] = {}
    for line, token in enumerate(tokens, 1):
        is_padding = line == 1 and tokens[1:2] == ["[UNK]"]  # As Keras writes it.
        if lines.setdefault(token, line) != line or not (token or is_padding):
            fault = f"repeats {token[:60]!r} from line {lines[token]}" if token else "is blank"
            raise _error(
                path,
                f"line {line} {fault}. A token's id is its place in the file, so remove the line "
                "or give it a token of its own.",
                line,
            )


def _load_json(path: str, text: str) -> dict[str, Any] | list[Any] | None:
    """The object or array that the file is, or `None`. Tokens may start like one, as `[PAD]`."""
    try:
        loaded = json.loads(text)
    except (ValueError, RecursionError) as error:
        if path.lower().endswith(".json"):
            raise _error(path, f"it is not JSON: {error}", getattr(error, "lineno", None)) from None
        return None
    return loaded if isinstance(loaded, dict | list) else None


def _from_json(path: str, loaded: Any) -> list[str]:
    """A list of tokens, a `vocab.json` of their ids, or Hugging Face's `tokenizer.json`."""
    try:
        added = []
        if isinstance(loaded, dict) and isinstance(loaded.get("model"), dict):
            added = [(each["content"], each["id"]) for each in loaded.get("added_tokens", [])]
            if isinstance(loaded := loaded["model"]["vocab"], list):
                loaded = [token for token, _score in loaded]
        listed = loaded.items() if isinstance(loaded, dict) else zip(loaded, itertools.count())
        pairs = sorted({*listed, *added}, key=lambda pair: pair[1])
        if not all(type(token) is str and type(number) is int for token, number in pairs):
            raise TypeError
    except (TypeError, KeyError, ValueError):
        raise _error(path, f"this JSON does not map tokens to ids, so {_OWN_WAY}") from None
    seen = set()
    for expected, (token, number) in enumerate(pairs):
        if number != expected or token in seen:
            raise _error(
                path,
                f"{token[:60]!r} has the id {number}, but each token needs one id, and they must "
                "be 0, 1, 2 and so on. For other ids, use a LookupTable.",
            )
        seen.add(token)
    return [token for token, _ in pairs]


def _error(path: str, problem: str, line: int | None = None) -> DataError:
    return DataError(printable(f"{path}: {problem}"), path, line)
