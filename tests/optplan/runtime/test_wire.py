"""Outputs, rows and gradients in 16 bits."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from optplan import ShardingType, Table
from optplan.runtime import Batch, ShardedEmbeddings
from optplan.runtime.comm.runs import Places
from optplan.runtime.comm.scaled_halves import ScaledHalves
from optplan.runtime.step import messages
from tests.optplan.runtime.plans import assorted_tables, changed, even_plan, plan_of, topology_of
from tests.optplan.runtime.pretend_device import GPU, pretend_device, pretending
from tests.optplan.runtime.reference import this_rank, train_and_compare, train_from_files
from tests.optplan.runtime.traffic import exchanges_by

WIRES = ["bf16", "fp16"]


@pytest.mark.parametrize("wire", WIRES)
@pytest.mark.parametrize("sharding_type", ShardingType)
def test_every_sharding_type(on_ranks, sharding_type, wire):
    plan = plan_of(4, assorted_tables(sharding_type), sharding_type, wire=wire, distinct=0.3, seed=wire == "fp16")
    variable = (list(ShardingType).index(sharding_type) + (wire == "fp16")) % 2 == 1
    on_ranks(4, train_and_compare, plan, variable)


def test_on_the_pretend_device(on_ranks):
    on_ranks(4, pretending, train_and_compare, plan_of(4, assorted_tables(), seed=3, wire="fp16", distinct=0.3), True)


@pytest.mark.parametrize("wire", WIRES)
def test_cached_tables(on_ranks, tmp_path, wire):
    plan = plan_of(4, assorted_tables()[:2], "column_wise", wire=wire)
    on_ranks(4, train_from_files, changed(plan, compute_kernel="key_value", cache_load_factor=0.3), tmp_path)


def bytes_from_here(plan):
    with exchanges_by(messages) as exchanges:
        ShardedEmbeddings(plan, 0.01)(Batch.from_bags({"a": [[0]] * 5, "b": [[0]] * 3, "c": []}))
    return exchanges


@pytest.mark.parametrize(("wire", "scales"), [("bf16", 0), ("fp16", 2 * 8)])
def test_a_value_takes_two_bytes_and_a_scale_eight(on_ranks, wire, scales):
    plan = even_plan(topology_of(2), [(Table(name, 2, 8), "table_wise", [0]) for name in "abc"], wire=wire)
    assert on_ranks(2, bytes_from_here, plan) == [[[0, (5 + 3) * 8 * 2 + scales]], [[0, 0]]]


def look_up_and_step(plan, weights, gradients):
    """Returns the first value of each output, and of each table's first row afterwards."""
    whole = {name: torch.tensor(column).float()[:, None].expand(-1, 4) for name, column in weights.items()}
    embeddings = ShardedEmbeddings(plan, 1, weights=whole)
    outputs = embeddings(Batch.from_bags({name: [list(range(len(rows)))] for name, rows in weights.items()}))
    sum(outputs[name].sum() * each[this_rank()] for name, each in gradients.items()).backward()
    return [
        {name: values[name][0, 0].item() for name in plan}
        for values in (outputs, {n: embeddings.full_weight(n) for n in plan})
    ]


@pytest.mark.parametrize("wire", WIRES)
def test_sums_are_taken_in_fp32(on_ranks, wire):
    """Each term fits 16 bits, as does each host's sum, and no whole sum does."""
    plan = even_plan(topology_of(4), [(Table("t", 4, 4), "row_wise", [0])], wire=wire, optimizer="sgd")
    for outputs, weights in on_ranks(4, look_up_and_step, plan, {"t": [4096, 0, 1, 2]}, {"t": [4, 4, 4, 2**15]}):
        assert (outputs["t"], weights["t"]) == (4099, 4096 - 2**13 - 3)


@pytest.mark.parametrize("sharding_type", ["table_wise", "table_row_wise"])
def test_fp16_carries_huge_and_tiny_values_in_one_message(on_ranks, sharding_type):
    sizes = {"huge": 1.234e30, "tiny": 1.234e-30}
    choices = [(Table(name, 2, 4), sharding_type, [0]) for name in sizes]
    plan = even_plan(topology_of(4), choices, wire="fp16", optimizer="sgd")
    given = ({name: [size] * 2 for name, size in sizes.items()}, {name: [-size] * 4 for name, size in sizes.items()})
    for found in on_ranks(4, look_up_and_step, plan, *given):
        assert found == [pytest.approx({name: 2 * size for name, size in sizes.items()}, rel=2**-10, abs=0)] * 2


def round_trip(values, rows, widths):
    halves = ScaledHalves(Places(np.cumsum(widths) - widths, widths * 0 + widths.sum()), rows, widths, np.array([0, 4]))
    wire, arrived = values.new_empty(halves.total, dtype=torch.float16), torch.zeros_like(values)
    halves.encode(values.view(-1), wire)
    halves.decode(wire, arrived.view(-1))
    return wire.cpu().view(torch.int16), arrived.cpu()


@pytest.mark.parametrize("seed", range(5))
def test_both_devices_send_the_same_bits_and_keep_what_is_not_finite(seed):
    generator, widths = torch.Generator().manual_seed(seed), np.array([4, 12, 8, 4])
    values = torch.randn(3, 28, generator=generator)
    values *= 10.0 ** torch.randint(-33, 37, [4], generator=generator).repeat_interleave(torch.tensor(widths))
    values[:, :4], values[:, 16:24], values[0, 5], values[1, 6], values[2, 25] = 0, 0, torch.inf, torch.nan, -torch.inf
    wire, arrived = round_trip(values, np.array([3, 3, 0, 3]), widths)
    assert_close(arrived, values, rtol=2**-11, atol=0, equal_nan=True)
    with pretend_device() as device:
        assert_close(
            round_trip(values.to(GPU), np.array([3, 3, 0, 3]), widths), (wire, arrived), rtol=0, atol=0, equal_nan=True
        )
    assert not device.stalls
