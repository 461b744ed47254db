"""Reads text and TOML files in whatever encoding they were saved."""

import codecs
import os
import re
import tomllib
import warnings
from typing import Any

from optplan.models.common.errors import InvalidInput
from optplan.models.common.units import format_bytes

FilePath = str | os.PathLike[str]

MAX_TEXT_BYTES = 128 * 2**20
MAX_TOML_BYTES = 16 * 2**20

_BYTE_ORDER_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8-sig"),
)
_BINARY_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive; save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"SQLite format 3\0": "a database, not text",
}
_TOML_HINTS = {
    r"^\s*\[constraints\.[^\"']*[*?\[]": 'put a glob in quotes, as in [constraints."user_*"]',
    "[\u201c\u201d\u2018\u2019]": "replace the curly quotes with straight ones",
    "\u00a0": "replace the no-break space with a plain one",
    r'=\s*"[^"]*\\': "write a path with forward slashes",
    r"=\s*(True|False|TRUE|FALSE)\b": "write true and false in lower case",
    r"=\s*\d+[,. ]\d": "write a number with a decimal point and no other separator",
    r"=\s*[\w./][^\"']*$": 'put text in quotes, as in hbm = "80 GiB"',
}


def require_path(given: object) -> None:
    if not isinstance(given, str | os.PathLike):
        raise InvalidInput(f"expected the path of a file, not {type(given).__name__}")


def read_text(path: FilePath, limit: int = MAX_TEXT_BYTES) -> str:
    """The text of a file of at most `limit` bytes, with every line ending as a newline."""
    text = _decode(path, _read_bytes(path, limit))
    if "\0" in text:
        raise InvalidInput(f"{path}, line {line_at(text, text.index(chr(0)))}: holds a NUL byte, so it is not text")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def read_toml(path: FilePath) -> dict[str, Any]:
    return parse_toml(path, read_text(path, MAX_TOML_BYTES))


def parse_toml(path: FilePath, text: str) -> dict[str, Any]:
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
    hint = next((f"; {hint}" for pattern, hint in _TOML_HINTS.items() if re.search(pattern, line[:500])), "")
    raise InvalidInput(f"{path}, line {number}: not valid TOML ({reason}): {line[:80]!r}{hint}")


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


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
    declared = _declared_encoding(data)
    for encoding in [declared] if declared else ["utf-8", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if encoding == "cp1252" and "\0" not in text:
            warnings.warn(f"{path}: is not UTF-8, so it was read as Windows-1252", stacklevel=2)
        return text
    raise InvalidInput(f"{path}: is not text in an encoding that can be recognised; save it as UTF-8")


def _declared_encoding(data: bytes) -> str | None:
    for marks, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(marks):
            return encoding
    start = data[:400]  # without a mark, UTF-16 shows by the zero in every other byte
    for zeros, encoding in ((start[1::2], "utf-16-le"), (start[::2], "utf-16-be")):
        if zeros.count(0) > len(start) / 4:
            return encoding
    return None
