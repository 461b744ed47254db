"""Streams text that may be too large for memory, and of which only some lines or columns matter."""

import gzip
import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from optplan.models.common.text_files import FilePath, decode

_SAMPLE_BYTES = 4096
_UTF_8 = "", "utf-8", 0


@contextmanager
def open_text(path: FilePath) -> Iterator[IO[str]]:
    """Opens a text file or a pipe, which may be gzipped. Bytes that are no character are read as U+FFFD."""
    with ExitStack() as stack:
        file: Any = stack.enter_context(open(path, "rb"))
        if file.peek(2).startswith(b"\x1f\x8b"):
            file = stack.enter_context(gzip.open(file))
        first = file.peek(_SAMPLE_BYTES)[:_SAMPLE_BYTES]
        sample = first.lstrip(b"\0")  # a log that was emptied while it was open starts with NULs
        file.read(len(first) - len(sample))
        sample = sample[: len(sample) // 4 * 4]
        while len(sample) > 4 and sample[-1] >= 0x80:  # so that it ends on a whole character
            sample = sample[:-4]
        _, encoding, start = decode(sample) or _UTF_8
        file.read(start)
        yield stack.enter_context(io.TextIOWrapper(file, encoding, errors="replace"))
