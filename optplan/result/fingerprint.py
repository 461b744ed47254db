"""Hashes that are the same in every process and release, and the differences behind two that are not equal."""

import hashlib
import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import fields
from typing import Any

from optplan.models.common.enums import Exchange
from optplan.models.common.errors import PlanMismatch
from optplan.models.inputs.job import SEARCH_OPTIONS, Job
from optplan.models.sharding.placement import Placement
from optplan.result.serialization import encode

_MOST_DIFFERENCES = 20


def fingerprint(inputs: Any) -> str:
    """32 hex digits that identify a `Job`, or any other dataclasses, lists, dicts, numbers and text.

    A field is left out while it has its default, so that adding one keeps earlier fingerprints.
    """
    if isinstance(inputs, Job):
        inputs = inputs.but(**{option: getattr(Job, option) for option in SEARCH_OPTIONS})
        if inputs.cost_model == inputs.unnamed_cost_model:
            inputs = inputs.naming(None)
    return _digest(encode(inputs, keep_defaults=False), size=16).hex()


def placement_hash(placement: Placement) -> int:
    """A signed 64-bit hash of a table's name, sharding type and kernel."""
    choice = [placement.table, placement.sharding_type.value, placement.compute_kernel.value]
    return int.from_bytes(_digest(choice, size=8), "big", signed=True)


def placements_digest(placements: Sequence[Placement]) -> str:
    """32 hex digits that identify placements, down to each shard."""
    choices: list[Any] = [
        (p.table, p.sharding_type, p.compute_kernel, p.cache_load_factor, len(p.shards)) for p in placements
    ]
    choices += [(p.table, p.exchange) for p in placements if p.exchange is not Exchange.OUTPUTS]
    digest = hashlib.sha256(fingerprint(choices).encode())
    for placement in placements:
        digest.update(placement.shards.array.astype("<i8", copy=False).tobytes())
    return digest.hexdigest()[:32]


def differences(old: Job, new: Job, keys: Collection[str] | None = None) -> list[str]:
    """What differs between two jobs, one phrase each. `keys` limits which fields of `Job` are compared."""
    found: list[str] = []
    for key in (field.name for field in fields(Job) if keys is None or field.name in keys):
        if key == "tables":
            found += _table_differences(old, new)
        elif key == "cost_model":  # a job that names none goes with a plan of any
            found += _changes(key, old.priced_by, new.cost_model or old.priced_by)
        elif key == "constraints":
            for name in sorted((old.constraints.keys() | new.constraints.keys()) & old.table_index.keys()):
                if name in new.table_index:
                    pair = encode(old.constraints_of(name)), encode(new.constraints_of(name))
                    found += _changes(f"constraints of {name!r}", *pair)
        elif key not in SEARCH_OPTIONS:
            found += _changes(key, encode(getattr(old, key)), encode(getattr(new, key)))
    return found


def require_same_inputs(old: Job, new: Job, keys: Collection[str] | None = None, what: str = "the plan") -> None:
    if found := differences(old, new, keys):
        if len(found) > _MOST_DIFFERENCES:
            found[_MOST_DIFFERENCES:] = [f"and {len(found) - _MOST_DIFFERENCES:,} more"]
        raise PlanMismatch("\n  ".join([f"{what} was made for other inputs:", *found]))


def _digest(data: Any, size: int) -> bytes:
    text = json.dumps(data, sort_keys=True, separators=(",", ":"))
    return hashlib.blake2b(text.encode("ascii"), digest_size=size).digest()


def _table_differences(old: Job, new: Job) -> Iterator[str]:
    for table in old.tables:
        if table.name not in new.table_index:
            yield f"table {table.name!r} was dropped"
        elif table != new.table(table.name):
            yield from _changes(f"table {table.name!r}", encode(table), encode(new.table(table.name)))
    yield from (f"table {table.name!r} was added" for table in new.tables if table.name not in old.table_index)


def _changes(subject: str, old: Any, new: Any) -> Iterator[str]:
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _changes(f"{subject}: {key}", old.get(key), new.get(key))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new) > 4:
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _changes(f"{subject}[{index}]", *pair)
    else:
        yield f"{subject} was {_brief(old)}, and is now {_brief(new)}"


def _brief(value: Any) -> str:
    if value is None or isinstance(value, dict):
        return "unset" if value is None else "set"
    text = f"{value:,}" if type(value) is int else repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
