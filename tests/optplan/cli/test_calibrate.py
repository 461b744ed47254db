import os
import subprocess
import sys

import pytest

from optplan import Table, Topology, optimize
from optplan.cli.main import main

WITH_TWO_JOBS = """
import runpy
from optplan.measure.calibration import session
session.FEWEST_PROBES = 2
runpy.run_module("optplan", run_name="__main__")
"""


def assert_usable(path, output, plans):
    topology = Topology.load(path)
    plan = optimize(topology, [Table("user", 100_000, 64, pooling_factors=10)], solver="greedy")
    assert (topology.world_size, topology.local_world_size, topology.device) == (2, 2, "cpu")
    assert plan.phases[0].name == "input dist"
    assert output.count("whole step") == output.count(f"Timed {plans} plans on 2 ranks") == 1


def test_it_starts_ranks_and_replaces_a_machine_file(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("optplan.measure.calibration.session.FEWEST_PROBES", 2)
    path = tmp_path / "machine.toml"
    path.write_text("[topology]\nworld_size = 8\n")
    assert main(["calibrate", "--world-size", "2", "--device", "cpu", "--seconds", "0", "-o", str(path)]) == 0
    assert_usable(path, capsys.readouterr().out, plans=6)


def test_it_runs_under_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    (tmp_path / "short.py").write_text(WITH_TWO_JOBS)
    command = [*torchrun, "--nproc-per-node", "2", "short.py", "calibrate", "--device", "cpu", "--seconds", "0"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert_usable(tmp_path / "machine.toml", result.stdout, plans=6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give the world size"),
        (["--world-size", "0"], "must be between 1 and"),
        (["--world-size", "2", "--seconds", "-1"], "seconds must be between 0 and"),
        (["--world-size", "2", "-o", "missing/machine.toml"], "there is no folder"),
        (["--world-size", "2", "-o", "job.toml"], "would be overwritten"),
    ],
)
def test_a_mistake_is_refused_before_any_measuring(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    job = 'tables = "tables.csv"\n[topology]\nworld_size = 2\n'
    (tmp_path / "job.toml").write_text(job)
    assert main(["calibrate", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"job.toml": job}
