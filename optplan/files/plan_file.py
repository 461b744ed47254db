"""The plan file: JSON that holds a plan's inputs, placements and figures, and a checksum of them."""

import json
import math
from collections.abc import Sequence
from typing import Any, TextIO

from optplan.files.placements import as_placement, as_placements, placement_json
from optplan.models.common.errors import InvalidInput, about
from optplan.models.common.text_files import FilePath, read_text
from optplan.models.common.validation import format_version
from optplan.models.costs.pricing import Price
from optplan.models.inputs.job import Job
from optplan.models.sharding.legality import check_legal
from optplan.models.sharding.placement import Placement
from optplan.result.fingerprint import fingerprint, placements_digest
from optplan.result.key_order import KeyOrder
from optplan.result.priced_plan import AnyPlan, PricedPlan, SolveReport
from optplan.result.serialization import decode, encode

FORMAT_VERSION = 1
MAX_PLAN_BYTES = 4 * 2**30

_USE_FROM_PLACEMENTS = "to check and price placements of your own, use Plan.from_placements"


def write_plan(plan: PricedPlan, file: TextIO) -> None:
    """Gives each table and each placement a line of its own, so that two plans compare well as text."""
    header = plan_header(plan)
    inputs = header.pop("inputs")
    tables = ",\n".join(map(json.dumps, inputs.pop("tables")))
    file.write("{\n" + "".join(f'"{key}": {json.dumps(value)},\n' for key, value in header.items()))
    file.write(f'"inputs": {json.dumps(inputs)[:-1]}, "tables": [\n{tables}\n]}},\n"placements": [')
    for index, placement in enumerate(plan.placements):
        file.write(",\n" if index else "\n")
        file.write(placement_json(placement))
    file.write("\n]}\n")


def read_plan(path: FilePath, kind: type[AnyPlan]) -> AnyPlan:
    return parse_plan(path, read_text(path, MAX_PLAN_BYTES), kind)


def parse_plan(path: FilePath, text: str, kind: type[AnyPlan]) -> AnyPlan:
    try:
        document = json.loads(text, object_hook=_compacted)
    except json.JSONDecodeError as error:
        raise InvalidInput(
            f"{path}, line {error.lineno}: not a plan file, or a damaged one: not valid JSON ({error.msg})"
        ) from None
    except RecursionError:
        raise InvalidInput(f"{path}: not a plan file: it is nested too deeply") from None
    try:
        _check_version(document)
        return plan_from(document, as_placements(document.get("placements")), kind)
    except (ValueError, OverflowError) as error:
        raise InvalidInput(f"{path}: {error}") from None


def plan_header(plan: PricedPlan) -> dict[str, Any]:
    """Returns all of a plan file but its placements."""
    return {
        "format_version": FORMAT_VERSION,
        **headline(plan),
        "checksum": _checksum(plan),
        "report": encode(plan.report),
        "price": encode(plan.price),
        **({} if plan.key_order is None else {"key_order": encode(plan.key_order)}),
        "inputs": encode(plan.job),
    }


def plan_from(header: dict[str, Any], placements: Sequence[Placement], kind: type[AnyPlan]) -> AnyPlan:
    """Keeps the stored figures, which may come from a perf model or a release that is not here to repeat them."""
    price = _part(header, "price", Price)
    job = _part(header, "inputs", Job).but(replica_count=price.replicas)
    plan = kind(
        job,
        tuple(sorted(placements, key=lambda placement: job.table_index.get(placement.table, -1))),
        price,
        _part(header, "lower_bound_ms", float),
        _part(header, "report", SolveReport | None),
        key_order=_part(header, "key_order", KeyOrder | None),
    )
    if header.get("checksum") != _checksum(plan):
        check_legal(job, placements)  # names the fault where it can
        part = "its placements or figures" if header.get("fingerprint") == plan.fingerprint else "its inputs"
        raise InvalidInput(f"{part} were edited or damaged after it was saved; {_USE_FROM_PLACEMENTS}")
    for key, value in headline(plan).items():
        stored = header.get(key)
        is_near = (
            isinstance(value, float) and isinstance(stored, int | float) and math.isclose(stored, value, abs_tol=1e-12)
        )
        if stored != value and not is_near:  # Python 3.12 changed how floats are summed
            raise InvalidInput(f"its {key} was edited or damaged: it is {stored!r:.60}, but the rest gives {value!r}")
    return plan


def headline(plan: PricedPlan) -> dict[str, Any]:
    return {
        "critical_path_ms": float(plan.critical_path_ms),
        "lower_bound_ms": float(plan.lower_bound_ms),
        "gap": float(plan.gap) if math.isfinite(plan.gap) else None,
        "status": plan.status.value,
        "fingerprint": plan.fingerprint,
    }


def _checksum(plan: PricedPlan) -> str:
    """Hashes a plan's content and not its spelling, so that a file may be reformatted."""
    parts = [plan.fingerprint, plan.price, plan.lower_bound_ms, placements_digest(plan.placements)]
    return fingerprint([*parts, *(plan.key_order or ())])


def _check_version(document: Any) -> None:
    version = document.get("format_version") if isinstance(document, dict) else None
    if type(version) is int:
        format_version(version, FORMAT_VERSION)
    if not isinstance(document, dict) or "placements" not in document:
        raise InvalidInput("not a plan file: it has no placements")
    if version != FORMAT_VERSION or "inputs" not in document:
        raise InvalidInput(f"not a whole plan file: it needs a format_version and its inputs; {_USE_FROM_PLACEMENTS}")


def _part(header: dict[str, Any], key: str, kind: Any) -> Any:
    with about(f"damaged: {key}"):
        return decode(kind, header.get(key))


def _compacted(data: dict[str, Any]) -> Any:
    """Turns each placement into an array as soon as it is parsed, so that a million shards are never all dicts."""
    if "shards" in data and isinstance(data.get("compute_kernel"), str):
        try:
            return as_placement(data)
        except InvalidInput:
            return data  # reported later, once the file is known to have a version that this release reads
    return data
