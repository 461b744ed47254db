import os
import subprocess
import sys
from dataclasses import dataclass, fields, make_dataclass, replace
from typing import Annotated

from optplan import Constraints, Profile, examples
from optplan.models.common.checked import Checked
from optplan.models.common.validation import number
from optplan.models.inputs.job import SEARCH_OPTIONS, Job
from optplan.models.inputs.profile import TableProfile
from optplan.models.inputs.table import Rows
from optplan.result.fingerprint import differences, fingerprint, placement_hash
from optplan.result.serialization import decode
from tests.optplan.sample_plans import TABLES, TOPOLOGY, ComputeOnly, Doubled, mixed_plan


def test_hashes_never_change():
    """Users' stores are keyed by these. A new field must have a default, and leave them as they are."""
    assert mixed_plan(cost_model="torchrec").fingerprint == "d806fe1b11906d2ca817dc47060e3d73"
    assert mixed_plan().fingerprint == "6b7c214a190a268cbc8892819a7ce9d2"
    assert placement_hash(mixed_plan()["user"]) == -4670708734752810463


def test_another_process_agrees():
    code = "import optplan as o; print(o.result.fingerprint.fingerprint(o.examples.load('nvidia-tiny')))"
    for seed in ("1", "2"):
        output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed})
        assert output.decode().strip() == fingerprint(examples.load("nvidia-tiny"))


def test_order_and_spelling_do_not_matter():
    limit = Constraints(sharding_types=["row_wise", "table_wise"])
    one = Job(TOPOLOGY, TABLES, constraints={"*": limit})
    same = Constraints(sharding_types=["TABLE_WISE", "row_wise"])
    other = Job(TOPOLOGY, TABLES[::-1], batch_size=512.0, constraints={table.name: same for table in TABLES})
    assert fingerprint(one) == fingerprint(other)


def test_every_input_matters_and_is_named_when_it_differs():
    class Revised(ComputeOnly):
        name, version = "ComputeOnly", 3

    changes = {
        "topology": [replace(TOPOLOGY, reserved_fraction=0.2), replace(TOPOLOGY, hbm=[1, 2, 3, 4])],
        "tables": [TABLES[1:], [replace(TABLES[0], weighted=True), *TABLES[1:]]],
        "batch_size": [513],
        "optimizer": ["sgd"],
        "constraints": [{"user": Constraints(ranks=0)}],
        "inference": [True],
        "perf_model": ["busiest_rank", ComputeOnly(), Revised(), Doubled()],
        "profile": [Profile([TableProfile("user", 1000)])],
        "cost_model": ["hardware"],
        "pipelined": [True],
        "dense_ms": [3],
        "wire": ["bf16", "fp16"],
        "replicas": [2, "auto"],
        "sync_every": [4],
        "balance_memory": [True],
        "runtime": ["torchrec"],
        "exact_training": [False],
        "dense_bytes": ["1 GiB"],
    }
    assert changes.keys() == {field.name for field in fields(Job)} - set(SEARCH_OPTIONS)
    base = Job(TOPOLOGY, TABLES)
    jobs = [replace(base, **{key: value}) for key, values in changes.items() for value in values]
    assert len({fingerprint(job) for job in [base, *jobs]}) == len(jobs) + 1
    assert all(differences(base, job) for job in jobs)


def test_a_new_version_of_a_nested_format_changes_nothing(monkeypatch):
    job = Job(TOPOLOGY, TABLES, profile=Profile([TableProfile("user", 1000)]))
    before = fingerprint(job)
    monkeypatch.setattr("optplan.models.inputs.profile.FORMAT_VERSION", 2)
    assert (job.profile.to_dict()["format_version"], fingerprint(job)) == (2, before)


def test_a_new_field_is_left_out_while_it_has_its_default():
    @dataclass
    class Today:
        rows: int

    later = make_dataclass("Later", [("rows", int), ("speed", float, 1.5), ("note", str | None, None)])
    assert fingerprint(Today(3)) == fingerprint(later(3)) != fingerprint(later(3, speed=2))


def test_a_new_field_of_an_input_has_the_default_of_its_constructor():
    @dataclass(frozen=True, init=False)
    class Later(Checked):
        rows: Rows
        speed: Annotated[float, number, 0, 10]

        def __init__(self, rows, *, speed=1.5):
            self._set(locals())

    unpickled = object.__new__(Later)
    vars(unpickled).update(rows=3)
    assert unpickled == Later(3) == decode(Later, {"rows": 3})
    assert fingerprint({"rows": 3}) == fingerprint(Later(3)) != fingerprint(Later(3, speed=2))
