"""The literal PuLP program is the reference: brute force checks it, and it checks the fast program."""

import math
from dataclasses import replace

import highspy
import numpy as np
import pytest

from optplan import Constraints, Table, Topology, examples, optimize
from optplan.cli.main import main
from optplan.models.costs.registry import cost_model_of
from optplan.models.encoding.encoding import encode
from optplan.models.inputs.job import Job
from optplan.planning.export import export_program
from optplan.solvers.engines import highs
from optplan.solvers.program.formulation import Formulation
from optplan.solvers.program.program import EngineLimits
from tests.models.calibrations import calibrated, random_calibration
from tests.solvers.test_brute_force import known_optimum
from tests.solvers.tiny import UNEVEN_SEEDS, tiny_job


def optimum_of_file(path):
    solver = highspy.Highs()
    solver.silent()
    solver.setOptionValue("threads", 1)  # HiGHS cannot change this within a process
    solver.setOptionValue("mip_rel_gap", 1e-7)
    solver.setOptionValue("mip_abs_gap", 0)
    assert solver.readModel(str(path)) == highspy.HighsStatus.kOk
    solver.run()
    is_solved = solver.getModelStatus() == highspy.HighsModelStatus.kOptimal
    return solver.getInfo().objective_function_value if is_solved else math.inf


def literal_optimum(job, folder, suffix="lp"):
    export_program(job, folder / f"model.{suffix}")
    return optimum_of_file(folder / f"model.{suffix}")


def fast_optimum(job, scale):
    formulation = Formulation(encode(cost_model_of(job)).problem, scale, np.inf)
    formulation.place_pieces(1)
    return highs.solve(formulation.program, EngineLimits(10, 1e-7), lambda _: None).bound * scale


@pytest.mark.parametrize("seed", [*range(16), *UNEVEN_SEEDS])
def test_both_programs_have_the_optimum_of_brute_force(seed, tmp_path):
    job, best = tiny_job(seed), known_optimum(seed)
    assert literal_optimum(job, tmp_path, ["lp", "mps"][seed % 2]) == pytest.approx(best, rel=1e-4)
    assert fast_optimum(job, min(best, 1)) == pytest.approx(best, rel=1e-4)


@pytest.mark.parametrize("seed", [0, 2, 3, 5, 7, 8])
def test_both_programs_pay_for_each_collective_once(seed, tmp_path):
    job = calibrated(tiny_job(seed).naming(None), random_calibration(seed))
    assert encode(cost_model_of(job)).problem.setup_cost.all()
    best = literal_optimum(job, tmp_path)
    assert fast_optimum(job, best) == pytest.approx(best, rel=1e-5)
    assert optimize(job, work_limit=3).critical_path_ms == pytest.approx(best, rel=2e-4)


def test_both_programs_keep_a_table_column_wise_table_on_one_host(tmp_path):
    def job_with(sharding_type):
        allowed = {"t": Constraints(sharding_types=[sharding_type], compute_kernels=["fused"], max_partition=128)}
        return Job(
            Topology(4, local_world_size=2),
            [Table("t", 1000, 512, pooling_factors=50)],
            constraints=allowed,
            cost_model="torchrec",
        )

    on_one_host, anywhere = (literal_optimum(job_with(kind), tmp_path) for kind in ("table_column_wise", "column_wise"))
    assert on_one_host == pytest.approx(2 * anywhere)
    assert fast_optimum(job_with("table_column_wise"), anywhere) == pytest.approx(on_one_host)


def test_the_command_writes_any_names_safely_and_its_optimum_is_the_plan(tmp_path, capsys):
    names = ["user id", "user-id", "é: <= 5\\\\", "x" * 300]
    tables = "".join(f'[[tables]]\nname = "{name}"\nrows = 90000\ndim = 64\npooling_factors = 9\n' for name in names)
    (job := tmp_path / "job.toml").write_text(f"[topology]\nworld_size = 2\n{tables}", encoding="utf-8")
    assert main(["export", str(job), "-o", str(tmp_path / "model.lp")]) == 0
    assert main(["plan", str(job), "--work-limit", "2"]) == 0
    assert f"Critical path {optimum_of_file(tmp_path / 'model.lp'):.3g}" in capsys.readouterr().out
    assert "uses.user_id__0.row_wise_fused_64" in (tmp_path / "model.lp").read_text()


def test_a_large_job_and_an_unknown_suffix_are_refused(tmp_path):
    job = examples.load("nvidia-medium")
    with pytest.raises(ValueError, match="too large to export"):
        export_program(replace(job, topology=Topology(1024)), tmp_path / "model.lp")
    with pytest.raises(ValueError, match=r"must end in \.lp or \.mps"):
        export_program(job, tmp_path / "model.txt")
    assert not list(tmp_path.iterdir())
