import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from optplan.runtime.comm.compiled import distinct
from optplan.runtime.lookups.cache import Counters, row_store
from optplan.runtime.lookups.cache.folder import Folder, MappedFile
from optplan.runtime.lookups.cache.row_cache import RowCache, ScratchPadFull
from optplan.runtime.lookups.cache.row_store import RowStore
from optplan.runtime.lookups.cache.slots import HostSlots

ROW_BYTES = 8


def cache_of(folder, cache_rows, scratch_rows, rows=10_000, ways=16):
    """Each row is one number, which starts as the row's own."""
    file = MappedFile(Folder.of(folder, 0), RowStore.file_bytes(rows, ROW_BYTES))
    store = RowStore(file, 0, rows, ROW_BYTES, lambda new: new.copy()[:, None].view(np.uint8))
    values = torch.zeros(cache_rows + scratch_rows, 1, dtype=torch.int64)
    return RowCache(store, HostSlots([values]), cache_rows, ways), values.numpy()[:, 0], store


def use(cache, *rows, changed=False):
    before = cache.counters + Counters()
    cache.unpin(cache.pin(np.array(rows)), changed=changed)
    return cache.counters - before


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 30) | st.integers(0, 2**40), max_size=200))
def test_distinct_numbers_rows_in_order_of_first_use(ids):
    rows, places = distinct(np.array(ids, np.int64))

    assert rows.tolist() == list(dict.fromkeys(ids))
    assert rows[places].tolist() == ids


def test_the_least_recently_used_row_leaves_and_only_a_changed_one_is_written(tmp_path):
    cache, _, _ = cache_of(tmp_path, cache_rows=3, scratch_rows=0)
    use(cache, 1)
    use(cache, 2, changed=True)
    use(cache, 3)

    assert use(cache, 1) == Counters(hits=1)
    assert use(cache, 4) == Counters(misses=1, bytes_read=ROW_BYTES, bytes_written=ROW_BYTES)
    assert use(cache, 5) == Counters(misses=1, bytes_read=ROW_BYTES)
    assert (cache.find(np.arange(1, 6)) >= 0).tolist() == [True, False, False, True, True]


def test_conflict_misses_are_written_back_once_the_last_batch_lets_go(tmp_path):
    cache, values, store = cache_of(tmp_path, cache_rows=2, scratch_rows=4)
    first = cache.pin(np.array([10, 11, 12, 13]))
    second = cache.pin(np.array([13, 14]))
    values[first] += 100

    cache.unpin(first, changed=True)
    assert values[second].tolist() == [113, 14]
    assert store.read(np.array([12, 13])).view(np.int64).ravel().tolist() == [112, 13]

    cache.unpin(second, changed=False)
    assert store.read(np.array([13])).view(np.int64).item() == 113
    assert cache.counters == Counters(1, 5, 3, 5 * ROW_BYTES, 2 * ROW_BYTES)


def test_a_batch_that_does_not_fit_pins_nothing(tmp_path):
    cache, values, _ = cache_of(tmp_path, cache_rows=2, scratch_rows=1)
    use(cache, 0)

    with pytest.raises(ScratchPadFull) as full:
        cache.pin(np.arange(5))

    assert full.value.rows == 3
    use(cache, 7)
    use(cache, 7)
    assert values[cache.pin(np.array([7, 8, 9]))].tolist() == [7, 8, 9]


@pytest.mark.parametrize("stride", [1, 16, 64, 1000, 1024])
def test_ids_with_a_common_stride_spread_over_the_sets(tmp_path, stride):
    cache, _, _ = cache_of(tmp_path, cache_rows=1024, scratch_rows=256, rows=2**20)

    assert use(cache, *range(0, 256 * stride, stride)).conflict_misses == 0


def test_a_cache_of_every_row_never_misses_twice(tmp_path):
    cache, _, _ = cache_of(tmp_path, cache_rows=1008, scratch_rows=0, rows=1008)
    use(cache, *range(1008))

    assert use(cache, *range(1008)) == Counters(hits=1008)


def test_rows_past_32_bits(tmp_path):
    cache, values, _ = cache_of(tmp_path, cache_rows=1, scratch_rows=2, rows=2**32 + 6)
    rows = np.array([5, 2**32 + 5, 2**31])

    slots = cache.pin(rows)
    values[slots] += 1
    cache.unpin(slots, changed=True)

    assert cache.read(rows).view(np.int64).ravel().tolist() == (rows + 1).tolist()


def test_reads_that_reach_the_disk_are_queued_together(tmp_path, monkeypatch):
    _, _, store = cache_of(tmp_path, cache_rows=1, scratch_rows=0)
    store.positions(np.arange(10_000))
    requests, blocks = [], iter(range(100))
    monkeypatch.setattr(row_store, "_blocks_read", lambda: next(blocks))
    monkeypatch.setattr(row_store.MappedFile, "read_ahead", lambda _, offset, size: requests.append(size))
    store.read(np.array([0]))

    records = store.read(np.array([9000, 3, 1, 4000]))
    store.read(np.array([], np.int64))

    assert requests == [3 * ROW_BYTES, ROW_BYTES, ROW_BYTES]
    assert records.view(np.int64).ravel().tolist() == [9000, 3, 1, 4000]
