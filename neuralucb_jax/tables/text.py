"""A text file. chardet turns its bytes into text."""

import codecs
import contextlib
import io
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import chardet

from neuralucb_jax.tables import limits
from neuralucb_jax.tables.source import check_size

ADVICE = "Save it as CSV, JSON Lines, Parquet or xlsx."
NOT_TEXT = f"it has bytes that no text has, such as NUL, and is no other known format. {ADVICE}"


class Text(NamedTuple):
    """Each call of `opened` returns a new binary stream."""

    opened: Callable[[], Any]
    encoding: str
    is_limited: bool
    head: str = ""  # its first whole lines

    @classmethod
    def of(cls, opened: Callable[[], Any], encoding: str | None, is_limited: bool) -> Self:
        """Detects the encoding, unless it is given."""
        if encoding is None:
            with opened() as stream:
                start = stream.read(limits.DETECTED_BYTES)
            found = chardet.detect(start, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(start) + 1)
            encoding = found["encoding"]
        if encoding is None:
            raise ValueError(NOT_TEXT)
        try:
            name = codecs.lookup(encoding).name
        except LookupError:
            raise ValueError(f'there is no encoding {encoding!r}. Name one such as "utf-8" or "cp1250".') from None
        text = cls(opened, "utf-8-sig" if name in ("ascii", "utf-8") else name, is_limited)
        with text.decoded() as file:
            return text._replace(head=file.read(limits.HEAD_CHARACTERS) + file.readline(limits.MAX_ROW_CHARACTERS))

    @contextlib.contextmanager
    def decoded(self) -> Iterator[io.TextIOWrapper]:
        """Opens it, with its line ends as they are."""
        try:
            with io.TextIOWrapper(self.opened(), self.encoding, newline="") as file:
                yield file
        except UnicodeDecodeError as error:
            problem = f"not all of it is text in {self.encoding.removesuffix('-sig')}"
            raise ValueError(f"{problem}. Name its `encoding` (`--encoding`), or save it as UTF-8.") from error

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yields each line without the spaces around it, after its number."""
        size = 0
        with self.decoded() as file:
            for number in itertools.count(1):
                if not (line := file.readline(limits.MAX_ROW_CHARACTERS)):
                    return
                check_length(line, file)
                check_size((size := size + len(line)) * self.is_limited)
                yield number, line.strip().strip("\ufeff\x1a")


def check_length(text: str, file: io.TextIOWrapper) -> None:
    """Refuses text that was cut off in the middle of a line."""
    if not text.endswith(("\n", "\r")) and file.read(1):
        raise ValueError(f"a row is longer than the limit of {limits.MAX_ROW_CHARACTERS:,} characters.")
