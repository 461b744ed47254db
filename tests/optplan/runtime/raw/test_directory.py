import random

import numpy as np
import pytest
import torch

from optplan.runtime import TableSettings
from optplan.runtime.comm.hashing import key_of_id, keys_of_ids, mixed
from optplan.runtime.lookups.id_map import IdMap
from optplan.runtime.lookups.raw import coldest
from optplan.runtime.lookups.raw.directory import Directory
from optplan.runtime.lookups.raw.heat import BY_USES, MOST_USES, USE
from optplan.runtime.lookups.raw.residents import Residents
from tests.optplan.runtime.raw.policy import Policy

EXTREMES = [-(2**63), 2**63 - 1, -1, 0]


def ints(values):
    return np.array(list(values), np.int64)


@pytest.mark.parametrize("slots", [1, 7, 300])
def test_the_map_is_a_dictionary(slots):
    rng, mapped, known = random.Random(slots), IdMap(slots), {}
    ids = [*EXTREMES, *(rng.getrandbits(20) << 40 for _ in range(3 * slots))]
    for _ in range(100):
        emptied = set(rng.sample(range(slots), rng.randint(0, slots // 2 + 1)))
        mapped.remove(ints(emptied))
        known = {each: slot for each, slot in known.items() if slot not in emptied}
        new = dict(zip(set(rng.sample(ids, slots)) - set(known), set(range(slots)) - set(known.values()), strict=False))
        mapped.insert(ints(new), ints(new.values()))
        known |= new
        assert mapped.find(ints(ids)).tolist() == [known.get(each, -1) for each in ids]
    assert mapped.grown(2 * slots).find(ints(ids)).tolist() == [known.get(each, -1) for each in ids]


def test_ids_whose_buckets_hold_the_same_hash_stay_apart():
    seen = {}
    first, second = next((seen[h], i) for i in range(10**6) if seen.setdefault(h := mixed(i) >> 32 & 2**31 - 1, i) != i)
    mapped = IdMap(2)  # of one bucket
    mapped.insert(ints([first]), ints([1]))
    assert mapped.find(ints([first, second])).tolist() == [1, -1]
    mapped.insert(ints([second]), ints([0]))
    assert mapped.find(ints([first, second])).tolist() == [1, 0]
    mapped.remove(ints([1]))
    assert mapped.find(ints([first, second])).tolist() == [-1, 0]

    directory = Directory(2, 0, TableSettings())
    for batch, slots in ([first], [0]), ([second, second], [1, 1]), ([second], [1]), ([7], [0]):
        assert directory.look_up(ints(batch))[0].tolist() == slots


def test_the_hash_that_checkpoints_rely_on_stays():
    assert mixed(0x9E3779B97F4A7C15 - 2**64) == 0xE220A8397B1DCDAF  # the first number of SplitMix64 from seed 0


@pytest.mark.parametrize("stride", [1, 1000, 2**16, 2**32, 2**48, 832_040, 2**32 + 1])
def test_ids_with_a_stride_spread_evenly_over_holders_and_buckets(stride):
    ids = torch.arange(-8192, 8192) * stride
    keys = keys_of_ids(ids).numpy()
    assert keys.tolist() == [key_of_id(each) for each in ids.tolist()]
    hashes = ints(mixed(each) % 2**32 for each in ids.tolist())
    for parts in (keys >> 58, hashes >> 28, hashes % 16):
        assert np.abs(np.bincount(parts, minlength=16) - 1024).max() < 160  # five standard deviations


@pytest.mark.parametrize("seed", range(40))
def test_admission_and_eviction_follow_the_reference(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(coldest, "_SAMPLE", rng.choice([3, 4096]))
    monkeypatch.setattr(coldest, "_LEAST_HEAP", rng.choice([2, 256]))
    slots, waiting = rng.choice([1, 5, 40, 150]), rng.choice([1, 10, 200])
    settings = {"admit_after": rng.choice([1, 1, 2, 3]), "evict": rng.choice(["lru", "lfu"])}
    settings["max_age"] = rng.choice([None, None, 1, 4, 20])
    directory, policy = Directory(slots, waiting, TableSettings(**settings)), Policy(slots, waiting, **settings)
    ids = [*EXTREMES, *(rng.getrandbits(64) - 2**63 for _ in range(4 * slots))]
    popularity, held = [1 / rank for rank in range(1, len(ids) + 1)], set()
    for _ in range(120):
        batch = rng.choices(ids, popularity, k=rng.choice([0, 3, 3, 10, 10, 10, 30, 3 * slots]))
        pinned = np.zeros(slots, bool)
        pinned[[policy.rows[each].slot for each in held]] = True
        found, new = directory.look_up(ints(batch), pinned)
        admitted = policy.look_up(batch, held)
        expected = {each: entry.slot for each, entry in policy.rows.items()}
        assert new.tolist() == [expected[each] for each in admitted]
        assert found.tolist() == [expected.get(each, -1) for each in batch]
        assert directory.find(ints(ids)).tolist() == [expected.get(each, -1) for each in ids]
        assert directory.stats == policy.stats
        held = held | (set(batch) & set(expected)) if rng.random() < 0.3 else set()
        if rng.random() < 0.7:
            directory.note_step()
            policy.steps += 1
        if rng.random() < 0.05:
            directory.write(False, slice(0, slots), directory.read(False, slice(0, slots)))


@pytest.mark.parametrize("uses", [1, MOST_USES - 1, MOST_USES])
def test_a_forward_counts_one_use_until_the_count_is_full(uses):
    residents = Residents(2, BY_USES)
    residents.write(slice(0, 2), np.array([[-5, uses * USE + 3], [9, USE + 4]]))
    slots, absent = residents.use(np.array([-5, 7, -5]), now=6)
    assert (slots.tolist(), absent.tolist()) == ([0, -1, 0], [1])
    assert residents.heats.tolist() == [min(uses + 1, MOST_USES) * USE + 6, USE + 4]
