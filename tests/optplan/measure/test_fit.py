"""The fit, on times that a known calibration made up."""

from dataclasses import replace

import numpy as np
import pytest

from optplan import ShardingType, Topology
from optplan.measure.calibration.fit import Sample, cross_validated_fit
from optplan.measure.calibration.probe_jobs import random_job
from optplan.measure.calibration.probes import FEWEST_PROBES, probe_plans
from optplan.measure.calibration.report import Report, relative_errors
from optplan.measure.timing import Timing
from optplan.models.costs.calibrated_model import CalibratedModel
from optplan.models.costs.pricing import price
from optplan.models.sharding.legality import check_legal
from tests.models.calibrations import calibrated, only, random_calibration

TWO_HOSTS = Topology(4, local_world_size=2, device="cpu", intra_host_bandwidth="4 GB/s", inter_host_bandwidth="1 GB/s")
TRUTH = random_calibration(0)


def made_up(plan, slowdown=1):
    cost = price(CalibratedModel(calibrated(plan.job, TRUTH)), plan.placements)
    phases = [replace(phase, rank_ms=tuple(slowdown * ms for ms in phase.rank_ms)) for phase in cost.phases]
    return Sample(plan, Timing(slowdown * cost.critical_path_ms, tuple(phases)))


@pytest.fixture(scope="module")
def jobs():
    return [probe_plans(TWO_HOSTS, number) for number in range(36)]


@pytest.fixture(scope="module")
def report(jobs):
    calibration, held_out = cross_validated_fit(
        [[made_up(plan) for plan in plans] for plans in jobs], TRUTH.widest_in_loop
    )
    return Report(replace(TWO_HOSTS, calibration=calibration), tuple(held_out))


def test_probes_are_legal_and_cover_every_kind_of_job(jobs):
    for plans in jobs:
        for plan in plans:
            check_legal(plans[0].job, plan.placements)
    kinds = {(plans[0].job.optimizer, plans[0].job.inference) for plans in jobs[:FEWEST_PROBES]}
    used = {placement.sharding_type for plans in jobs for plan in plans for placement in plan.placements}
    assert len(kinds) == 5
    assert used == set(ShardingType) - {ShardingType.TABLE_COLUMN_WISE}
    assert probe_plans(TWO_HOSTS, 7) == jobs[7]


def test_probes_reach_hundreds_of_tables_that_repeat_few_shapes():
    """Without such jobs, the fit overprices a model of 600 tables by a third."""
    jobs = [random_job(Topology(2, device="cpu"), {}, np.random.default_rng(seed)) for seed in range(60)]
    large = [job.tables for job in jobs if len(job.tables) > 200]
    assert len(large) >= 5
    assert np.median([len({table.dim for table in tables}) for tables in large]) <= 5
    assert sum(any(len(set(table.pooling_factors)) > 1 for table in tables) for tables in large) >= 5


def test_the_fit_predicts_unseen_jobs(report):
    assert report.median_error < 0.03
    assert report.topology.calibration.cache == TRUTH.cache


def test_a_job_that_was_disturbed_spoils_no_prediction_and_shows_as_an_error(jobs, report):
    samples = [[made_up(plan, 1 if number else 4) for plan in plans] for number, plans in enumerate(jobs)]
    held_out = cross_validated_fit(samples, TRUTH.widest_in_loop)[1]
    errors = relative_errors(*np.array([[timing.step_ms for timing in pair] for pair in held_out]).T)
    assert held_out[0].predicted == report.held_out[0].predicted  # its own times took no part in that
    assert errors[0] > 0.7
    assert np.median(errors) < 0.04


def test_the_report_warns_of_a_busy_host(report):
    assert "took 40% of the processors' time" in " ".join(repr(replace(report, steal=0.4)).split())
    assert repr(replace(report, steal=0.05)) == repr(report)


def test_the_machine_file_gives_back_the_topology(report, tmp_path):
    for topology in (
        report.topology,
        Topology(1, hbm=12345, hbm_bandwidth=1.23e12, calibration=only("lookup", "ids", 1e-7)),
    ):
        replace(report, topology=topology).save(tmp_path / "machine.toml")
        assert Topology.load(tmp_path / "machine.toml") == topology
