import multiprocessing
import pickle
import random
import shutil
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest

from optplan import InvalidInput, PlanMismatch, PlanStore, Table
from optplan.result.fingerprint import placement_hash
from optplan.store import Entry, Request
from tests.optplan.sample_plans import TABLES, TOPOLOGY, mixed_plan, plan_of, solved

FIXTURES = Path(__file__).parent.parent / "fixtures"


@pytest.fixture
def store(tmp_path):
    return PlanStore(tmp_path / "plans? #1.db")


def execute(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        return database.execute(statement).fetchall()


def test_a_plan_is_found_by_id_name_or_fingerprint(store):
    plan = solved(mixed_plan())
    plan_id = store.put(plan, name="x'; DROP TABLE plans")
    for reference in (plan_id, str(plan_id), "x'; DROP TABLE plans", plan.fingerprint, plan.fingerprint[:6]):
        found = pickle.loads(pickle.dumps(store)).get(reference)
        assert (found, found.price, found.gap, found.report) == (plan, plan.price, plan.gap, plan.report)
    assert set(execute(store.path, "SELECT hash FROM placements")) == {(placement_hash(p),) for p in plan.placements}
    with pytest.raises(PlanMismatch, match="'country' was dropped"):
        store.get(plan_id).validate(TOPOLOGY, TABLES[:2])


def test_history_rollback_and_removal(store):
    first, second, other = store.put(plan_of(), "prod"), store.put(mixed_plan()), store.put(plan_of(TABLES[:1]))
    key = plan_of().fingerprint
    assert store.get(key) == mixed_plan()
    store.rollback("prod")
    assert store.get(key) == plan_of()
    assert [(r.id, r.current, r.names) for r in store.records(key)] == [(first, True, ("prod",)), (second, False, ())]
    with pytest.raises(InvalidInput, match="'prodd'; did you mean 'prod'"):
        store.remove(other, "prodd")
    assert store.remove("prod", other) == [first, other]
    assert [(r.id, r.current) for r in store.records()] == [(second, True)]
    assert execute(store.path, "SELECT DISTINCT plan FROM placements UNION SELECT plan FROM names") == [(second,)]
    assert store.put(plan_of()) > other


@pytest.mark.parametrize("name", ["", "12", "a\nb", "0" * 31 + "f"])
def test_a_bad_name_stores_nothing(store, name):
    with pytest.raises(InvalidInput, match="name"):
        store.put(mixed_plan(), name)
    assert not store.records()


def test_version_1_still_opens(tmp_path):
    store = PlanStore(shutil.copyfile(FIXTURES / "store_v1.db", tmp_path / "plans.db"))
    assert store.get("prod") == mixed_plan(cost_model="torchrec")
    assert store.lookup(store.get("prod").fingerprint, Request("auto", 10))[1]
    assert store.put(plan_of()) == 2


def overwrite(path, position, data):
    with path.open("r+b") as file:
        file.seek(position)
        file.write(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_text("x"), "not a plan store"),
        (lambda path: path.write_text("name,rows,dim\n" * 500), "not a plan store"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "damaged"),
        (lambda path: overwrite(path, 4096, b"\xff" * 4096), "damaged"),
        (lambda path: execute(path, "PRAGMA user_version = 2"), "version 2.*upgrade"),
        (lambda path: execute(path, "PRAGMA application_id = 0"), "SQLite database, but not a plan store"),
        (lambda path: execute(path, "UPDATE plans SET lower_bound_ms = 9"), "damaged.*checksum"),
        (lambda path: execute(path, "UPDATE placements SET shards = x'00'"), "damaged"),
        (lambda path: execute(path, "DELETE FROM placements WHERE name = 'user'"), "damaged.*checksum"),
    ],
)
def test_a_damaged_or_newer_store_is_refused_and_left_as_it_is(store, damage, message):
    store.put(mixed_plan())
    damage(store.path)
    before = store.path.read_bytes()
    with pytest.raises(InvalidInput, match=message):
        PlanStore(store.path).offer(Entry.of(plan_of()), None)
    assert (store.path.read_bytes(), list(store.path.parent.iterdir())) == (before, [store.path])


@pytest.mark.parametrize(("name", "message"), [(".", "not a plan store"), ("missing/plans.db", "no folder")])
def test_a_bad_path_is_refused(tmp_path, name, message):
    with pytest.raises(InvalidInput, match=message):
        PlanStore(tmp_path / name)


def numbered_plan(number):
    return plan_of([Table(f"t{index}", 1 + number, 4) for index in range(20)])


def write(path, number, count, start, acknowledgements):
    plan = numbered_plan(number)
    start.wait()
    store = PlanStore(path)
    for index in range(count):
        store.put(plan, name=f"{number}-{index}")
        acknowledgements.send(f"{number}-{index}")


@pytest.fixture(scope="module")
def processes():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["optplan", "pytest"])
    return context


def test_eight_writers_make_one_store_and_lose_nothing(tmp_path, processes):
    start, (_receiver, sender) = processes.Barrier(8), processes.Pipe(duplex=False)
    writers = [processes.Process(target=write, args=(tmp_path / "s.db", n, 5, start, sender)) for n in range(8)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    store = PlanStore(tmp_path / "s.db")
    assert ([writer.exitcode for writer in writers], len(store)) == ([0] * 8, 40)
    assert all(store.get(f"{n}-{index}") == numbered_plan(n) for n in range(8) for index in range(5))


def test_kills_in_the_middle_of_writes_lose_no_committed_plan(tmp_path, processes):
    path, delays, acknowledged, torn_writes = tmp_path / "s.db", random.Random(0), [], 0
    for number in range(200):
        start, (receiver, sender) = processes.Barrier(1), processes.Pipe(duplex=False)
        writer = processes.Process(target=write, args=(path, number, 1000, start, sender))
        writer.start()
        sender.close()
        acknowledged.append(receiver.recv())
        time.sleep(delays.uniform(0, 0.01))
        writer.kill()
        writer.join()
        with suppress(EOFError):
            while True:
                acknowledged.append(receiver.recv())
        torn_writes += Path(f"{path}-journal").exists()
        if torn_writes == 5:
            break
    assert torn_writes == 5
    store = PlanStore(path)
    names = [name for record in store.records() for name in record.names]
    assert set(acknowledged) <= set(names) and len(names) == len(store)
    assert all(store.get(name) == numbered_plan(int(name.split("-")[0])) for name in names)
