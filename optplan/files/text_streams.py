"""Streams text that may be too large for memory, and of which only some lines or columns matter."""

import gzip
import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import charset_normalizer

from optplan.models.common.text_files import FilePath

_UNICODE = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_SAMPLE_BYTES = 4096


@contextmanager
def open_text(path: FilePath) -> Iterator[IO[str]]:
    """Opens a text file or a pipe, which may be gzipped. Bytes that are no character are read as U+FFFD."""
    with ExitStack() as stack:
        file: Any = stack.enter_context(open(path, "rb"))
        if file.peek(2).startswith(b"\x1f\x8b"):
            file = stack.enter_context(gzip.open(file))
        found = charset_normalizer.from_bytes(file.peek(_SAMPLE_BYTES)[:_SAMPLE_BYTES], cp_isolation=_UNICODE).best()
        encoding = found.encoding if found and found.encoding != "utf_8" else "utf_8_sig"
        yield stack.enter_context(io.TextIOWrapper(file, encoding, errors="replace"))
