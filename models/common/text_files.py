"""Reads text and TOML files in whatever encoding they were saved."""

import json
import os
import re
import tomllib
import warnings
from typing import Any, NamedTuple

from optplan.models.common.errors import InvalidInput
from optplan.models.common.units import format_bytes

FilePath = str | os.PathLike[str]

MAX_TEXT_BYTES = 128 * 2**20
MAX_TOML_BYTES = 16 * 2**20

_WINDOWS = "windows-1252"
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


class Decoded(NamedTuple):
    """`start` is the number of bytes that a byte order mark takes."""

    text: str
    encoding: str
    start: int


def decode(data: bytes) -> Decoded | None:
    """Reads Unicode, or else Windows-1252. A guess from the statistics of prose would misread names and numbers."""
    from bs4 import UnicodeDammit  # it takes a tenth of a second to import

    found = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), _WINDOWS])
    encoding, start = found.original_encoding or "", len(data) - len(found.markup)
    if not found.markup:
        return Decoded("", "utf-8", start)
    is_ours = encoding.startswith(("utf-", _WINDOWS)) and not found.contains_replacement_characters
    return Decoded(found.unicode_markup or "", encoding, start) if is_ours else None


def read_text(path: FilePath, limit: int = MAX_TEXT_BYTES) -> str:
    """Reads a file of at most `limit` bytes, and turns every line ending into a newline."""
    text = _text_of(path, _read_bytes(path, limit))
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


def _text_of(path: FilePath, data: bytes) -> str:
    for signature, description in _BINARY_FORMATS.items():
        if data.startswith(signature):
            raise InvalidInput(f"{path}: is {description}")
    if (found := decode(data)) is None:
        raise InvalidInput(f"{path}: is not text in an encoding that can be recognised; save it as UTF-8")
    if found.encoding == _WINDOWS and "\0" not in found.text:
        warnings.warn(f"{path}: is not UTF-8, so it was read as Windows-1252", stacklevel=2)
    return found.text
