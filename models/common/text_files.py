"""Reads text and TOML files in whatever encoding they were saved."""

import math
import os
import re
import tomllib
import warnings
from typing import Any

from charset_normalizer import CharsetMatch, from_bytes

from optplan.models.common.errors import InvalidInput
from optplan.models.common.units import format_bytes

FilePath = str | os.PathLike[str]

MAX_TEXT_BYTES = 128 * 2**20
MAX_TOML_BYTES = 16 * 2**20

_ENCODINGS = ["utf_8", "cp1252", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_BINARY_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive; save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"SQLite format 3\0": "a database, not text",
}
# `tomllib` takes time and memory by the square of a key's parts.
_MOST_KEY_PARTS = 24
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_LONG_KEY = re.compile(rf"(?:^|[\[{{,])(?:[ \t]*+{_KEY_PART}[ \t]*+\.){{{_MOST_KEY_PARTS}}}", re.MULTILINE)
_TOML_RULES = (
    'In TOML, text and globs go in straight quotes, as in hbm = "80 GiB" and [constraints."user_*"]. Paths have '
    "forward slashes, true and false are in lower case, and a number has no separator but its decimal point."
)


def require_path(given: object) -> None:
    if not isinstance(given, str | os.PathLike):
        raise InvalidInput(f"expected the path of a file, not {type(given).__name__}")


def read_text(path: FilePath, limit: int = MAX_TEXT_BYTES) -> str:
    """Reads a file of at most `limit` bytes, and turns every line ending into a newline."""
    text = _decode(path, _read_bytes(path, limit))
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InvalidInput(f"{path}, line {line}: holds a NUL byte, so it is not text")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def read_toml(path: FilePath) -> dict[str, Any]:
    return parse_toml(path, read_text(path, MAX_TOML_BYTES))


def parse_toml(path: FilePath, text: str) -> dict[str, Any]:
    if long_key := _LONG_KEY.search(text):
        number = text.count("\n", 0, long_key.start()) + 1
        raise InvalidInput(f"{path}, line {number}: a key has more than {_MOST_KEY_PARTS} parts, which is the limit")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InvalidInput(f"{path}: not valid TOML: it is nested too deeply") from None
    except ValueError as error:
        reason, _, place = str(error).partition(" (at ")
    lines = text.rstrip().split("\n")
    found = re.match(r"line (\d+)", place)
    number = min(int(found[1]), len(lines)) if found else len(lines)
    line = lines[number - 1].strip()
    raise InvalidInput(f"{path}, line {number}: not valid TOML ({reason}): {line[:80]!r}\n  {_TOML_RULES}")


def _read_bytes(path: FilePath, limit: int) -> bytes:
    require_path(path)
    data = bytearray()
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size  # zero for a pipe, which is measured as it is read
            while max(size, len(data)) <= limit and (block := file.read(2**22)):
                data += block
    except (OSError, ValueError) as error:
        raise InvalidInput(f"{path}: cannot read it: {getattr(error, 'strerror', error)}") from None
    if max(size, len(data)) > limit:
        raise InvalidInput(f"{path}: is larger than {format_bytes(limit)}, which is the limit")
    return bytes(data)


def _decode(path: FilePath, data: bytes) -> str:
    for signature, description in _BINARY_FORMATS.items():
        if data.startswith(signature):
            raise InvalidInput(f"{path}: is {description}")
    # Names and numbers are not prose, so no reading is dropped for looking messy, and `best()` would misread some.
    readings = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    reading = max(readings, key=_likelihood, default=None)
    if reading is None or not re.search(r"[\0-\x7f]|^$", str(reading)):  # each of our formats has some ASCII
        raise InvalidInput(f"{path}: is not text in an encoding that can be recognised; save it as UTF-8")
    if reading.encoding == "cp1252" and "\0" not in str(reading):
        warnings.warn(f"{path}: is not UTF-8, so it was read as Windows-1252", stacklevel=2)
    return str(reading)


def _likelihood(reading: CharsetMatch) -> tuple[bool, bool, bool, int]:
    """Ranks readings by a byte order mark, then by having few NULs, by being UTF-8, and by their Latin letters."""
    start = str(reading)[:400]
    latin = len(start.encode("latin-1", "ignore"))
    return reading.bom, start.count("\0") <= len(start) / 4, reading.encoding == "utf_8", latin
