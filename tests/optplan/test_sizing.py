"""Capacities for tables of raw ids."""

import itertools
from collections import OrderedDict
from dataclasses import replace

import numpy as np
import pytest

from optplan import Infeasible, InvalidInput, Optimizer, Profile, Table, size_tables
from optplan.cli.main import main
from optplan.models.inputs.profile import RAW_ROWS, MissCurve, TableProfile
from optplan.planning.sizing import predicted_miss_rate, stored_bytes
from optplan.profiling import Profiler

TABLE = Table("t", 10, 16, ids="raw")


def zipf_ids(count, exponent, seed=0):
    """Their low bits are all equal, and half of them are negative."""
    return (np.random.default_rng(seed).zipf(exponent, count) % 2**20 * 0x9E3779B1 % 2**32 - 2**31) << 32


def profile_of(ids):
    profiler = Profiler([TABLE])
    profiler.add({"t": (ids, np.ones(len(ids), int))})
    return profiler.profile()


def lru_miss_rate(ids, rows):
    """Over the second half, once the table is full."""
    held, missed = OrderedDict(), []
    for each in ids.tolist():
        missed.append(held.pop(each, None) is None)
        held[each] = True
        if len(held) > rows:
            held.popitem(last=False)
    return np.mean(missed[len(ids) // 2 :])


@pytest.mark.parametrize(("exponent", "target"), [(1.3, 0.15), (1.5, 0.03), (1.1, 0.5)])
def test_a_table_of_that_size_misses_as_asked_on_other_ids(exponent, target):
    [sized] = size_tables([TABLE], profile_of(zipf_ids(100_000, exponent)), miss_rate=target)
    assert lru_miss_rate(zipf_ids(100_000, exponent, seed=1), sized.rows) == pytest.approx(target, abs=0.01)


def made_up(name, sizes, rates, factor=1):
    return TableProfile(name, RAW_ROWS, pooling_factors={name: factor}, miss_curves=[MissCurve(sizes, rates)])


@pytest.mark.parametrize("seed", range(10))
def test_no_other_capacities_within_the_memory_miss_less(seed):
    rng, sizes = np.random.default_rng(seed), np.array([0, 3, 8, 20])
    tables = [Table("plain", 5, 8), *(Table(name, 1, rng.choice([4, 16, 64]), ids="raw") for name in "zab")]
    factors = dict(zip("zab", rng.uniform(1, 9, 3), strict=True))
    profile = Profile([made_up(name, sizes, np.exp(-sizes * rng.uniform(0.05, 0.4)), factors[name]) for name in "zab"])
    memory = int(rng.integers(2000, 6000))

    def size(some):
        return sum(stored_bytes(table, Optimizer.ROWWISE_ADAGRAD) for table in some)

    def misses(table):
        return factors[table.name] * predicted_miss_rate(table, profile)

    sized = size_tables(tables, profile, memory=memory)
    assert [table.name for table in sized] == ["plain", *"zab"] and sized[0] == tables[0] and size(sized) <= memory
    choices = [[replace(table, rows=rows) for rows in range(1, 21)] for table in tables[1:]]
    by_table = [[(size([each]), misses(each)) for each in own] for own in choices]
    totals = np.array(list(itertools.product(*by_table))).sum(1)
    # A whole number of rows may fall one row short of the linear program.
    spare = max(size([table]) for table in tables[1:])
    assert sum(map(misses, sized[1:])) <= totals[totals[:, 0] + size(tables[:1]) + spare <= memory, 1].min()


def test_memory_does_not_go_to_a_cliff_that_it_cannot_reach():
    profile = Profile([made_up("cliff", [0, 999, 1000], [1, 1, 0], 50), made_up("slope", [0, 100], [1, 0])])
    tables = [Table(name, 1, 4, ids="raw") for name in ("cliff", "slope")]
    per_row = stored_bytes(tables[0], Optimizer.ROWWISE_ADAGRAD)
    assert size_tables(tables, profile, memory=500 * per_row)[1].rows == 100
    assert size_tables(tables, profile, memory=1001 * per_row)[0].rows == 1000


@pytest.mark.parametrize(
    ("tables", "goal", "error", "message"),
    [
        ([TABLE], {}, InvalidInput, "either miss_rate or memory"),
        ([TABLE], {"miss_rate": 2}, InvalidInput, "miss_rate"),
        ([TABLE], {"miss_rate": 0.1}, Infeasible, "new ones keep coming"),
        ([TABLE, Table("plain", 10**6, 16)], {"memory": "1 MiB"}, Infeasible, "memory is too small"),
        ([Table("t", 10, 16)], {"miss_rate": 0.1}, InvalidInput, "no table has ids"),
        ([Table("other", 10, 16, ids="raw")], {"miss_rate": 0.1}, InvalidInput, "no miss-rate curve"),
    ],
)
def test_what_cannot_be_sized_is_named(tables, goal, error, message):
    with pytest.raises(error, match=message):
        size_tables(tables, profile_of(np.arange(5000)), **goal)


def test_the_commands_profile_raw_ids_and_size_their_table(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ids = [-(2**63), 2**63 - 1, *zipf_ids(5000, 1.5)]
    (tmp_path / "tables.csv").write_text("name,rows,dim,ids\nt,10,16,raw\n")
    (tmp_path / "samples.csv").write_text("\n".join(map(str, ["t", *ids])))
    assert main(["profile", "tables.csv", "samples.csv"]) == 0
    assert main(["size", "tables.csv", "profile.json", "--miss-rate", "0.1"]) == 0
    [sized] = size_tables([TABLE], profile_of(np.array(ids)), miss_rate=0.1)
    assert f" {sized.rows} " in capsys.readouterr().out.splitlines()[-3]
