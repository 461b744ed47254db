import json

import pytest

from optplan import BusiestRank, Constraints, InvalidInput, Table, Topology, read_job
from optplan.models.inputs.profile import Profile, TableProfile

TOP = 'tables = "data/tables.csv"\n'
TOPOLOGY = '[topology]\nworld_size = 4\nhbm = "16 GiB"\n'


@pytest.fixture
def read(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/tables.csv").write_text("name,rows,dim\nuser_a,100,64\nuser_b,100,64\nebc.item,10,8\n")

    def read(text, encoding="utf-8"):
        (tmp_path / "job.toml").write_text(text, encoding=encoding)
        return read_job(tmp_path / "job.toml")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_key(read, encoding):
    job = read(
        f'{TOP}Batch-Size = 64\noptimizer = "sgd"\ninference = true\nperf_model = "busiest_rank"\n{TOPOLOGY}'
        '[constraints."user_*"]\nsharding_types = ["row_wise"]\n[constraints.user_b]\nranks = [0, 1]\n'
        '[constraints.ebc.item]\ngroup = "g"\n',
        encoding,
    )
    assert (job.topology, job.batch_size, job.optimizer, job.inference) == (Topology(4, hbm="16 GiB"), 64, "sgd", True)
    assert isinstance(job.perf_model, BusiestRank)
    assert job.constraints == {
        "user_a": Constraints(sharding_types="row_wise"),
        "user_b": Constraints(sharding_types="row_wise", ranks=[0, 1]),
        "ebc.item": Constraints(group="g"),
    }


def test_tables_may_be_inline_and_the_topology_in_a_file(read, tmp_path):
    (tmp_path / "machine.toml").write_text(TOPOLOGY)
    job = read('topology = "machine.toml"\n[[tables]]\nname = "a"\nrows = 5\ndim = 4\npooling_factors = [1, 2]\n')
    assert (job.tables, job.topology.world_size) == ((Table("a", 5, 4, pooling_factors=[1, 2]),), 4)


def test_paths_are_relative_to_the_job_file_even_with_backslashes(read, tmp_path):
    profile = Profile([TableProfile("user_a", 100, pooling_factors={"user_a": 7})])
    (tmp_path / "data/profile.json").write_text(json.dumps(profile.to_dict()))
    job = read(f"tables = 'data\\tables.csv'\nprofile = 'data/profile.json'\n{TOPOLOGY}")
    assert (job.profile, job.table("user_a").pooling_factors) == (profile, (7,))
    (tmp_path / "data/profile.json").unlink()
    assert read_job(tmp_path / "job.toml", profile=None).table("user_a").pooling_factors == (1,)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{TOP}batchsize = 1\n{TOPOLOGY}", "line 2: unknown key 'batchsize'; did you mean 'batch_size'"),
        (f"{TOP}batch_size = 0\n{TOPOLOGY}", "line 2: batch_size must be between"),
        (f"{TOP}\noptimizer = 'adagard'\n{TOPOLOGY}", "line 3: unknown optimizer 'adagard'; did you mean 'adagrad'"),
        (f"{TOP}solver = 'lp'\n{TOPOLOGY}", "line 2: .* as --solver"),
        (f"{TOP}world_size = 2\n", r"line 2: .* belongs under \[topology\]"),
        (f"{TOP}{TOPOLOGY}batch_size = 1", "line 5: .* belongs at the top"),
        (f"{TOP}{TOPOLOGY}hbm_bandwith = 1", "line 5: .* did you mean 'hbm_bandwidth'"),
        (f"{TOP}{TOPOLOGY}ddr = '1 lot'", r"line 5: \[topology\] ddr must be"),
        (
            f"{TOP}{TOPOLOGY}ddr = 80 GiB",
            "line 5: not valid TOML .*'ddr = 80 GiB'\n.*text and globs go in straight quotes",
        ),
        (f"{TOP}[topology]\nworld_size = 1000000", "line 3: .*world_size must be between 1 and 16,384"),
        (f"{TOP}[topology]\nhbm = 1", "line 2: .*world_size is missing"),
        (f"{TOP}topology = 3", "line 2: topology must be a section"),
        (TOP, r"needs a \[topology\] section"),
        (TOPOLOGY, "needs tables ="),
        (f"tables = 'lost.csv'\n{TOPOLOGY}", "line 1: tables: there is no file .*lost.csv"),
        (f"{TOP}{TOPOLOGY}[constraints.user_*]", "line 5: not valid TOML .*constraints.user_"),
        (f"{TOP}{TOPOLOGY}[constraints.user_c]\ngroup = 'g'", "line 5: .*match no table; did you mean"),
        (f"{TOP}{TOPOLOGY}[constraints.user_a]\nrank = 1", "line 6: .*did you mean 'ranks'"),
        (f"{TOP}{TOPOLOGY}[constraints]\nranks = 1", "line 6: .*needs a section that names its tables"),
        (f"{TOPOLOGY}[[tables]]\nname='a'\nrows=1\ndim=4\n[[tables]]\nname='b'\nrows=0\ndim=4", "line 10: .*rows must"),
        (f"{TOPOLOGY}[[tables]]\nname='a'\nrows=1\ndim=4\n[[tables]]\nname='b'\nrows=1", "line 8: .*dim is missing"),
        (f"tables = [\n{{name='a', rows=1, dim=4}},\n{{name='rows', rows=1, dim=0}},\n]\n{TOPOLOGY}", "line 3: .*dim"),
        (f"{TOP}# ddr = 1\ntopology.world_size = 4\ntopology.ddr = -1", "line 4: .*ddr must be"),
        (f"{TOP}[Topology]\nhbm_bandwidth = 2e12\nWorld-Size = 4\nHBM = [\n1,\n2]", "line 5: .*hbm lists 2"),
        (f"{TOP}{TOPOLOGY}[constraints.ebc.item]\n\nranks = 9", "line 7: .*the last rank is 3"),
        (f"{TOP}{TOPOLOGY}[constraints.'z.*']\ngroup = 'g'", "line 5: .*match no table"),
        (f"{TOP}{TOPOLOGY}[constraints.user_a]\ngroup = '''\nranks = 1\n'''\nranks = -1", "line 9: .*ranks must be"),
        (f"tables = [{'{},' * 100_001}]\n{TOPOLOGY}", "more than 100,000 tables"),
        ("a = " + "[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_fault_is_named_with_its_file_and_line(read, text, message):
    with pytest.raises(InvalidInput, match=f"job.toml.*{message}"):
        read(text)


@pytest.mark.parametrize(("name", "message"), [("no.toml", "cannot read"), (".", "cannot read"), ("a.csv", "tables f")])
def test_what_is_not_a_job_file_is_refused(tmp_path, name, message):
    with pytest.raises(InvalidInput, match=message):
        read_job(tmp_path / name)


@pytest.mark.parametrize("form", ["{} = 1", "[{}]", "[[ {} ]]", "x = {{ y = 1, {} = 1 }}"])
@pytest.mark.parametrize("part", ["a.", '"a" . ', "'a'."])
def test_a_key_of_very_many_parts_is_refused_before_it_is_parsed(tmp_path, form, part):
    (tmp_path / "job.toml").write_text("batch_size = 8\n" + form.format(part * 30_000 + "a"))
    with pytest.raises(InvalidInput, match="line 2: a key has more than 24 parts"):
        read_job(tmp_path / "job.toml")
