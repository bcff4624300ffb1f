"""Reads a vocabulary file: one token a line."""

from ops.errors import DataError


def read_tokens(path: str, encoding: str) -> list[str]:
    """The lines without their LF or CRLF. A blank or repeated line is a `DataError`."""
    lines: dict[str, int] = {}
    with open(path, encoding=encoding, newline="\n") as file:
        try:
            for number, line in enumerate(file, 1):
                token = line.removesuffix("\n").removesuffix("\r")
                if not token or lines.setdefault(token, number) != number:
                    fault = f"repeats {token!r} from line {lines[token]}" if token else "is blank"
                    raise DataError(
                        f"{path}: line {number} {fault}. A token's id is its place in the file, "
                        "so remove the line or give it a token of its own.",
                        path,
                        number,
                    )
        except UnicodeError as error:
            raise _undecodable(path, encoding) from error
    if not lines:
        raise DataError(f"{path} holds no tokens. For an empty vocabulary, use Vocabulary().", path)
    return list(lines)


def _undecodable(path: str, encoding: str) -> DataError:
    # The decoder reads ahead, so its error does not tell the line. Decode again to find it.
    number = 1
    with open(path, "rb") as file:
        try:
            file.read().decode(encoding)
        except UnicodeDecodeError as error:
            number += error.object[: error.start].decode(encoding, "replace").count("\n")
    advice = 'Pass the file\'s encoding=, such as "utf-16" or "cp1252".'
    return DataError(f"{path}: line {number} is not valid {encoding}. {advice}", path, number)
