"""Amounts of memory and bandwidths, to and from text such as "80 GiB" and "25 GB/s"."""

import re

from optplan.models.common.errors import InvalidInput
from optplan.models.common.limits import MAX_BYTES
from optplan.models.common.validation import number

Amount = int | float | str

_PREFIXES = "kmgtp"
_BYTES_PER_UNIT = {
    "": 1,
    "b": 1,
    **{f"{prefix}b": 1000**power for power, prefix in enumerate(_PREFIXES, 1)},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate(_PREFIXES, 1)},
}
_QUANTITY = re.compile(r"\s*((?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)\s*([A-Za-z]*)\s*")


def parse_bytes(field: str, amount: object) -> int:
    return int(_parse(field, amount, example="80 GiB"))


def parse_bandwidth(field: str, amount: object) -> float:
    """Returns bytes per second."""
    if isinstance(amount, str):
        amount = amount.strip().removesuffix("/s")
    bandwidth = _parse(field, amount, example="25 GB/s")
    if bandwidth < 1:
        raise InvalidInput(f"{field} must be at least one byte per second")
    return bandwidth


def format_bytes(amount: float) -> str:
    for unit, size in (("PiB", 2**50), ("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(amount) >= size:
            return f"{amount / size:.2f} {unit}"
    return f"{amount:.0f} B"


def _parse(field: str, amount: object, example: str) -> float:
    if not isinstance(amount, str):
        return number(field, amount, 0, MAX_BYTES)
    match = _QUANTITY.fullmatch(amount)
    if not match or match[2].lower() not in _BYTES_PER_UNIT:
        raise InvalidInput(f"{field} must be a number of bytes or text such as {example!r}, not {amount!r}")
    if re.fullmatch("[KMGTP]i?b", match[2]):
        raise InvalidInput(f"{field}: {match[2]!r} could mean bits; give bytes, as in {example!r}")
    return number(field, float(match[1].replace("_", "")) * _BYTES_PER_UNIT[match[2].lower()], 0, MAX_BYTES)
