"""The runtime's CUDA paths, on the pretend device."""

import random
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from optplan import InvalidInput, Optimizer, Plan, Table, Topology
from optplan.runtime import Batch, RowwiseAdagrad, ShardedEmbeddings
from optplan.runtime.comm.threads import in_background
from optplan.runtime.inputs import lookup_bags
from optplan.runtime.lookups import base, tbe, updates
from optplan.runtime.lookups.managed import CachedManagedLookup
from optplan.runtime.routing.routing import Routing
from optplan.runtime.synthetic import random_batch
from tests.optplan.runtime import test_batch_checks, test_prefetch
from tests.optplan.runtime.lookups import test_dense, test_managed, test_quant
from tests.optplan.runtime.lookups.cache import test_exactness, twins
from tests.optplan.runtime.plans import assorted_tables, changed, four_types, place, plan_of, random_tables
from tests.optplan.runtime.pretend_device import GPU, TRAINING, MixedDevices, pretend_device, pretending
from tests.optplan.runtime.reference import SideBySide, train_and_compare
from tests.optplan.runtime.state import test_reshard
from tests.optplan.runtime.state.checkpoint import test_checkpoint

FUSED_OPTIMIZERS = ["sgd", "adagrad", "rowwise_adagrad"]


@pytest.mark.parametrize(
    "fault",
    [
        lambda there: there + torch.ones(3),
        lambda there: torch.cat([torch.ones(3), there[1:]]),
        lambda there: torch.ones(3).index_select(0, there.long()),
        lambda there: torch.ops.fbgemm.permute_1D_sparse_data(torch.zeros(1).int(), there[:1].long(), there),
        lambda there: there.numpy(),
    ],
)
def test_mixed_devices_fail(fault):
    with pretend_device(checked=__name__), pytest.raises(MixedDevices):
        fault(torch.ones(3, device=GPU))


def test_each_kind_of_stall_is_counted():
    with pretend_device(checked=__name__) as device:
        there = torch.ones(3, pin_memory=True).to(GPU, non_blocking=True).long()
        assert (there * 2 + torch.tensor(1)).repeat_interleave(there, output_size=3).device == GPU and not device.stalls
        there.sum().item(), there.tolist(), there.cpu(), bool(there[0]), there.nonzero(), there[there > 0]
        there.repeat_interleave(there), torch.ones(3).to(GPU), torch.tensor([1], device=GPU), torch.cuda.synchronize()
        torch.ones(3).to(GPU, non_blocking=True)
    assert [stall.stream for stall in device.stalls] == [TRAINING] * 11


def test_a_fault_in_the_runtime_fails():
    plan = plan_of(1, assorted_tables(), "table_wise")
    with patch.object(lookup_bags, "to_device", lambda array, _: torch.from_numpy(array)), pytest.raises(MixedDevices):
        pretending(train_and_compare, plan, True)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("world_size", [1, 4])
def test_random_mixed_plans(on_ranks, world_size, seed):
    plan = plan_of(world_size, random_tables(10 * world_size + seed), seed=seed, optimizer=FUSED_OPTIMIZERS[seed % 3])
    on_ranks(world_size, pretending, train_and_compare, plan, seed % 2 == 1, seed, seed >= 3)


@pytest.mark.parametrize("sharding_type", ["row_wise", "grid_shard"])
def test_sums_across_hosts(on_ranks, sharding_type):
    on_ranks(4, pretending, train_and_compare, plan_of(4, assorted_tables(sharding_type), sharding_type))


@pytest.mark.parametrize("optimizer", Optimizer)
def test_data_parallel_tables_small_and_large(on_ranks, optimizer):
    plan = plan_of(2, assorted_tables(), "data_parallel", optimizer=optimizer)
    on_ranks(2, pretending, test_dense.train_in_blocks, plan, optimizer == "adam")


def test_serving(on_ranks):
    plan = plan_of(2, random_tables(21, test_quant.DTYPES), seed=1, inference=True)
    on_ranks(2, pretending, test_quant.serve, plan, 1)


@pytest.mark.parametrize("kernel", ["fused_uvm", "fused_uvm_caching"])
def test_managed_memory(kernel):
    pretending(test_managed.train_on, None, test_managed.cuda_plan(1, kernel, "rowwise_adagrad"))


@pytest.mark.parametrize("order", twins.ORDERS[:3])
def test_the_row_cache(tmp_path, order):
    counters = pretending(test_exactness.train_twins, twins.cached_plan([twins.TABLE], 0.1), tmp_path, order)
    assert counters.conflict_misses > 0


def test_moves_and_checkpoints(on_ranks, tmp_path):
    old, new = (plan_of(2, assorted_tables(), seed=seed, optimizer="adagrad") for seed in (1, 2))
    on_ranks(2, pretending, test_reshard.train_across_a_move, old, new)
    on_ranks(2, pretending, test_checkpoint.resume, old, tmp_path)


def test_other_calls_and_other_batches_after_a_prefetch(on_ranks, tmp_path):
    on_ranks(2, pretending, test_prefetch.interleave_other_calls, plan_of(2, assorted_tables()[:4]), tmp_path)
    on_ranks(2, pretending, test_prefetch.change_the_batch_on_one_rank, plan_of(2, [Table("t", 10, 4)], "column_wise"))


def on_gpu(batch):
    def moved(value):
        return value.to(GPU) if isinstance(value, torch.Tensor) else value

    inverse = {name: moved(indices) for name, indices in (batch.inverse_indices or {}).items()}
    fields = {field: moved(getattr(batch, field)) for field in ("ids", "lengths", "weights")}
    return replace(batch, inverse_indices=inverse, **fields)


def test_a_fault_in_a_batch_on_the_device_is_named():
    with pretend_device():
        embeddings = ShardedEmbeddings(plan_of(1, test_batch_checks.TABLES, "table_wise"))
        for message, batch in test_batch_checks.FAULTS.items():
            with pytest.raises(InvalidInput, match=message):
                embeddings(on_gpu(batch) if isinstance(batch, Batch) else batch)


def stalls_of_a_step(plan, prefetch, learning_rate=None):
    """Returns the stalls within `prefetch`, and those of the whole step."""
    with pretend_device() as device:
        embeddings = ShardedEmbeddings(plan, learning_rate)
        optimizer = RowwiseAdagrad(embeddings.parameters(), lr=0.01)
        batches = [on_gpu(random_batch(plan.job.tables, 8, seed=seed)) for seed in range(3)]
        batches = [replace(batch, inverse_indices={"column_wise": batch.lengths[:8].clamp(max=7)}) for batch in batches]
        for step in range(2):
            device.stalls.clear()
            outputs = embeddings(batches[step])
            before = len(device.stalls)
            if prefetch:
                embeddings.prefetch(batches[step + 1])
            within = device.stalls[before:]
            sum(output.sum() for output in outputs.values()).backward()
            optimizer.step()
            optimizer.zero_grad()
    return within, device.stalls


@pytest.mark.parametrize("world_size", [2, 4, 8])
def test_a_step_with_four_sharding_types_has_three_stalls(on_ranks, world_size):
    for _, stalls in on_ranks(world_size, stalls_of_a_step, four_types(world_size), False):
        assert len(stalls) == 3, stalls


def test_a_step_in_backward_has_one_more_to_see_that_its_gradients_are_finite(on_ranks):
    assert [len(stalls) for _, stalls in on_ranks(2, stalls_of_a_step, four_types(2), False, 0.01)] == [4, 4]


def test_with_prefetch_the_stream_that_trains_never_stalls(on_ranks):
    for within, stalls in on_ranks(4, stalls_of_a_step, four_types(4), True):
        assert not within and len(stalls) == 4 and TRAINING not in {stall.stream for stall in stalls}, stalls


@pytest.mark.parametrize(("replicas", "prefetch", "most"), [(1, False, 3), (2, True, 6)])
def test_only_an_averaging_adds_stalls_when_sending_less(on_ranks, replicas, prefetch, most):
    plan = four_types(4, replicas=replicas, distinct=["column_wise", "row_wise"], wire="fp16")
    assert max(len(stalls) for _, stalls in on_ranks(4, stalls_of_a_step, plan, prefetch)) <= most


def test_a_shard_too_wide_for_cuda_is_refused_there():
    plan = plan_of(1, [Table("narrow", 3, 2048), Table("wide", 3, 2052)], "table_wise")
    ShardedEmbeddings(plan, 0.01)
    with pytest.raises(InvalidInput, match="'wide' has a shard of 2,052 columns, and FBGEMM takes at most 2,048"):
        pretending(ShardedEmbeddings, plan)


def test_a_tbe_is_split_before_its_features_times_bags_overflow():
    tables, topology = [Table(f"t{index}", 128, 4) for index in range(1024)], Topology(128, hbm="1 TiB")
    placements = [place(table, "table_wise", Topology(1), random.Random(0)) for table in tables]
    routing = Routing(Plan.from_placements(topology, tables, placements, batch_size=16_384), 0)
    assert routing.features_per_lookup.sum() == 1024 and routing.largest_batches.min() >= 16_384
    for features in routing.features_per_lookup.tolist():
        torch.ops.fbgemm.get_infos_metadata(torch.empty(0), 128 * int(routing.largest_batches.min()), features)
    with pytest.raises(RuntimeError, match="Not enough infos bits"):
        torch.ops.fbgemm.get_infos_metadata(torch.empty(0), 128 * 16_384, 1024)


def train_with_few_bits(plan):
    with patch.object(tbe, "PACKED_BITS", 9):
        run = SideBySide(plan).train(2)
        run.compare_state()
        with pytest.raises(InvalidInput, match="has 300 bags, and its TBE takes"):
            run.embeddings(random_batch(plan.job.tables, 300))
    return len(run.embeddings.lookups)


def test_split_tbes_train_and_refuse_a_batch_that_would_still_overflow(on_ranks):
    plan = plan_of(2, [Table(f"t{index}", 9, 8) for index in range(7)], "grid_shard")
    assert on_ranks(2, pretending, train_with_few_bits, plan) == [5, 5]


def test_a_managed_cache_is_flushed_once_for_a_save_and_reset_once_for_a_load(tmp_path):
    with pretend_device(), patch.object(base, "CHUNK_VALUES", 50):
        run = SideBySide(test_managed.cuda_plan(1, "fused_uvm_caching", "rowwise_adagrad")).train(1)
        run.embeddings.save(tmp_path)
        run.embeddings.load(tmp_path)
        calls = [lookup.tbe.calls for lookup in run.embeddings.lookups if isinstance(lookup, CachedManagedLookup)]
    assert calls and all(each == {"flush": 1, "reset": 1} for each in calls)


def test_rows_of_a_managed_cache_may_be_written_between_a_forward_and_its_update():
    plan = changed(plan_of(1, [Table("t", 9, 4)], "table_wise"), Topology(1), compute_kernel="fused_uvm_caching")
    with pretend_device():
        embeddings = ShardedEmbeddings(plan, 1, weights={"t": torch.zeros(9, 4)})
        output = embeddings(Batch.from_bags({"t": [[1]]}))["t"]
        embeddings.lookups[0].scatter(0, torch.tensor([1], device=GPU), [torch.full([1, 4], 5.0, device=GPU)])
        output.sum().backward()
        assert embeddings.full_weight("t")[1].tolist() == [4] * 4


def test_a_second_thread_may_not_send_on_the_default_stream():
    with pretend_device(checked=__name__), pytest.raises(MixedDevices, match="from a second thread"):
        in_background("second", lambda: dist.all_reduce(torch.ones(1, device=GPU))).result()


def test_a_data_parallel_table_of_64_mib_is_updated_in_two_steps():
    plan = plan_of(1, [Table("t", 2**18, 64)], "data_parallel", optimizer="adam")
    with pretend_device(), patch.object(updates, "_updated", side_effect=lambda rows, *_: rows.values) as updated:
        embeddings = ShardedEmbeddings(plan, 0.01, weights={"t": torch.zeros(1, 1).expand(2**18, 64)})
        embeddings(Batch.from_bags({"t": [[1]]}))["t"].sum().backward()
    assert updated.call_count == 2
