import pickle
from dataclasses import replace
from pathlib import Path

import pytest

from optplan import InvalidInput, Plan, PlanMismatch, Table, Topology, optimize, read_job
from optplan.models.common.text_files import read_toml
from tests.models.calibrations import random_calibration

MACHINE_V1 = Path(__file__).parent / "fixtures" / "machine_v1.toml"
TABLES = [Table("user", 100_000, 64, pooling_factors=10), Table("country", 200, 16)]


def test_a_machine_file_is_read_the_same_in_every_way(tmp_path):
    topology, section = Topology.load(MACHINE_V1), read_toml(MACHINE_V1)["topology"]
    assert topology.calibration.costs == section["calibration"]["costs"]
    (tmp_path / "machine.toml").write_text(MACHINE_V1.read_text())
    tables = '[[tables]]\nname = "t"\nrows = 10\ndim = 8\n'
    (tmp_path / "names.toml").write_text(f'topology = "machine.toml"\n{tables}')
    (tmp_path / "holds.toml").write_text(f"{MACHINE_V1.read_text()}\n{tables}")
    others = [Topology(**section), *(read_job(tmp_path / name).topology for name in ("names.toml", "holds.toml"))]
    assert {*others, replace(topology), pickle.loads(pickle.dumps(topology))} == {topology}


def test_a_plan_keeps_its_calibration_and_knows_another(tmp_path):
    topology = Topology.load(MACHINE_V1)
    optimize(topology, TABLES, solver="greedy").save(tmp_path / "plan.json")
    plan = Plan.load(tmp_path / "plan.json")
    assert plan.job.topology == topology
    for other in (None, random_calibration(0)):
        with pytest.raises(PlanMismatch, match="calibration"):
            plan.validate(replace(topology, calibration=other), TABLES)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda section: section.update(format_version=2), "format_version 2.*upgrade"),
        (lambda section: section.pop("format_version"), "format_version must be a whole number"),
        (lambda section: section.update(cache="lots"), "cache must be a number of bytes"),
        (lambda section: section.update(costs=3), "costs must map names"),
        (lambda section: section["costs"].pop("all_reduce"), "costs: all_reduce is missing"),
        (lambda section: section["costs"]["lookup"].pop("ids"), "costs.lookup: ids is missing"),
        (lambda section: section["costs"]["lookup"].update(idz=1), "unknown key 'idz'; did you mean 'ids'"),
        (lambda section: section["costs"]["lookup"].update(ids=-1), "costs.lookup.ids must be between 0"),
        (lambda section: section["costs"]["lookup"].update(ids=float("nan")), "costs.lookup.ids must be between 0"),
    ],
)
def test_a_damaged_calibration_is_refused(damage, message):
    section = random_calibration(0).to_dict()
    damage(section)
    with pytest.raises(InvalidInput, match=rf"^calibration: .*{message}"):
        Topology(2, calibration=section)


def test_a_path_in_place_of_the_section_gets_advice():
    with pytest.raises(InvalidInput, match=r"Topology\.load"):
        Topology(2, calibration="machine.toml")
