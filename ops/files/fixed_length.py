"""Records of one length, between a header and a footer."""

from ops.files.binary import BinaryParser


class FixedLength(BinaryParser):
    """Gives a record once a footer's worth of bytes follows it, which shows that it is a record."""

    def __init__(self, path: str, record_bytes: int, header_bytes: int, footer_bytes: int) -> None:
        super().__init__(path)
        self._size = record_bytes
        self._header = header_bytes
        self._footer = footer_bytes
        self.need = header_bytes or record_bytes + footer_bytes
        self.pieces = min(2**14, 2**8 * record_bytes), 2**12 * record_bytes

    def parse(self, data: bytes) -> int:
        size, first = self._size, 0 if self.offset else self._header
        starts = range(first, len(data) - self._footer - size + 1, size)
        self.out += [data[start : start + size] for start in starts]
        self.need = size + self._footer
        return first + len(starts) * size

    def finish(self) -> None:
        if self.offset < self._header or self.buffered != self._footer:
            raise self.error(
                f"{self.offset + self.buffered} bytes are not header_bytes={self._header}, whole "
                f"records of record_bytes={self._size} and footer_bytes={self._footer}. "
                "Correct these, unless the file is cut short."
            )
