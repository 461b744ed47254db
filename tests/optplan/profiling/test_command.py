import numpy as np
import pytest

from optplan import Plan, Profile
from optplan.cli.main import main
from tests.optplan.profiling.streams import power_law

JOB = """
profile = "profile.json"

[topology]
world_size = 2
device = "cpu"
ddr = "8 MiB"
ssd = "1 GiB"

[[tables]]
name = "item"
rows = 100_000
dim = 64
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.toml").write_text(JOB)
    np.savez("samples.npz", item=power_law(100_000, (10_000, 3), np.random.default_rng(0)))


def test_from_samples_to_a_plan_that_holds_its_profile(capsys):
    assert main(["profile", "job.toml", "samples.npz"]) == 0
    name, rows, pooling, *misses, busiest = capsys.readouterr().out.splitlines()[4].split()
    assert main(["plan", "job.toml", "--solver", "greedy", "-o", "plan.json"]) == 0
    plan = Plan.load("plan.json")

    assert (
        name,
        rows,
        pooling,
    ) == ("item", "100,000", "3")
    assert float(busiest[:-1]) == pytest.approx(100 * np.mean(np.load("samples.npz")["item"] < 12_500), abs=1.2)
    assert 50 > float(misses[0][:-1]) > float(misses[1][:-1]) > float(misses[2][:-1]) > 0
    assert plan.job.profile == Profile.load("profile.json")
    assert plan.job.tables[0].pooling_factors == (3,)
    assert plan["item"].compute_kernel == "key_value"
    assert plan["item"].cache_load_factor > 0.2


def test_a_tables_file_will_do_and_modulo_wraps_ids(tmp_path, capsys):
    (tmp_path / "tables.csv").write_text("name,rows,dim\nitem,1000,8\n")

    assert main(["profile", "tables.csv", "samples.npz", "-o", "small.json"]) == 2
    assert "--modulo" in capsys.readouterr().err
    assert not (tmp_path / "small.json").exists()
    assert main(["profile", "tables.csv", "samples.npz", "-o", "small.json", "--modulo"]) == 0
    assert Profile.load("small.json").tables[0].rows == 1000


@pytest.mark.parametrize("output", ["job.toml", "samples.npz", "other.parquet"])
def test_an_input_is_never_overwritten(tmp_path, output):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    assert main(["profile", "job.toml", "samples.npz", "-o", output]) == 2
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
