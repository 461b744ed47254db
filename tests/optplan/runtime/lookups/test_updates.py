"""Stochastic rounding: updates far below the spacing of FP16 reach the weights on average."""

from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

from optplan import Optimizer, Table
from optplan.runtime import Batch, ShardedEmbeddings
from optplan.runtime.lookups import dense, updates
from optplan.runtime.lookups.optimizers import OptimizerSettings
from tests.optplan.runtime.lookups.cache.twins import cached_plan
from tests.optplan.runtime.plans import plan_of
from tests.optplan.runtime.pretend_device import GPU, pretend_device
from tests.optplan.runtime.reference import this_rank

TABLE = Table("t", 8, 16, dtype="fp16", pooling_factors=8)


def take_small_steps(plan, steps=200, rate=1e-4, **options):
    embeddings = ShardedEmbeddings(plan, rate, weights={"t": torch.ones(8, 16)}, **options)
    for _ in range(steps):
        embeddings(Batch.from_bags({"t": [list(range(7))]}))["t"].sum().backward()
    return embeddings.full_weight("t").float()


@pytest.mark.parametrize("kernel", ["fused", "dense", "large dense", "key_value"])
def test_200_steps_of_a_ten_thousandth_take_one_to_098(tmp_path, kernel):
    plan = cached_plan([TABLE], 0.5, optimizer="sgd")
    if kernel != "key_value":
        plan = plan_of(1, [TABLE], "table_wise" if kernel == "fused" else "data_parallel")
    with patch.object(dense, "DENSE_GRADIENT_BYTES", 300) if kernel == "large dense" else nullcontext():
        weights = take_small_steps(plan, storage_dir=tmp_path)
    assert weights[:7].mean().item() == pytest.approx(0.98, abs=0.001)
    assert weights[:7].std(0).min() > 0 < weights[:7].std(1).min() and (weights[7] == 1).all()


@pytest.mark.parametrize(("optimizer", "moved"), [("adagrad", 12.75), ("rowwise_adagrad", 12.75), ("adam", 50)])
def test_under_every_optimizer(optimizer, moved):
    weights = take_small_steps(plan_of(1, [TABLE], "table_wise", optimizer=optimizer), steps=50, rate=2e-4)
    assert weights[:7].mean().item() == pytest.approx(1 - 2e-4 * moved, rel=0, abs=4e-4)


def replicate():
    torch.manual_seed(this_rank())
    return take_small_steps(plan_of(2, [TABLE], "data_parallel"), steps=10).tolist()


def test_copies_of_a_data_parallel_table_round_alike(on_ranks):
    first, second = on_ranks(2, replicate)
    assert first == second and min(first[0]) < 1


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_rounding_is_unbiased_and_leaves_exact_values_alone(device):
    exact = torch.tensor([0, 2**-24, -3 * 2**-20, 2**-14, 1, -1, 1000.5, 65504, float("inf")])
    between = torch.tensor([1e-8, -1e-7, 5e-5, 0.1, 0.9999, -1.0003, 2049.5])
    wanted = torch.cat([exact, between]).expand(20_000, -1)
    with pretend_device():
        rows = updates.Rows([torch.zeros(wanted.shape, dtype=torch.float16, device=device)], 16, key=1)
        updates.update_all(rows, OptimizerSettings(Optimizer.SGD, 1), (-wanted).contiguous().to(device), None)
        found = rows.values[0].cpu().double()
    assert (found[:, :9] == exact).all()
    low, high = found[:, 9:].aminmax(dim=0)
    assert torch.equal(low.half().nextafter(high.half()), high.half()) and (low < between).all()
    assert_close((found[:, 9:].mean(0) - between) / (high - low), torch.zeros(7).double(), atol=0.012, rtol=0)
