"""Both devices' ways to move values, against plain indexing."""

from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from optplan.runtime.comm import matrix_copy, runs, tensors
from optplan.runtime.comm.matrix_copy import DIVIDED, PLAIN, WRITTEN_IN_ORDER, ByRow, MatrixCopy
from optplan.runtime.comm.runs import Places, runs_of
from optplan.runtime.comm.tensors import gather_segments, starts_of, to_device
from tests.optplan.runtime.pretend_device import GPU, pretend_device

CPU = torch.device("cpu")
STRIDED = [
    lambda values: values,
    lambda values: torch.cat([values, values], 1)[:, : values.shape[1]],
    lambda values: values.T.contiguous().T,
    lambda values: values[:, :1].expand_as(values),
    lambda values: values[:1, :1].expand_as(values),
]


@pytest.mark.parametrize("seed", range(24))
def test_random_copies_and_their_reverse(seed):
    """Each source, less its first column, goes beside the others. The first is then added once more."""
    rng, count = np.random.default_rng(seed), 5
    widths = rng.choice([1, 3, 4, 20, 64, 92, 200], count)
    rows = rng.integers(1, 6, count) if seed % 2 else np.full(count, rng.integers(1, 6))
    sources = [STRIDED[rng.integers(5)](torch.randn(n, w + 1)) for n, w in zip(rows, widths, strict=True)]
    ways, firsts = rng.choice([PLAIN, DIVIDED, WRITTEN_IN_ORDER], count), starts_of(rows)
    by_row = ByRow(torch.rand(firsts[-1]) + 1, torch.cat([torch.randperm(n) for n in rows]))
    each, columns = np.append(range(count), 0), starts_of(widths)
    source = Places(starts_of(rows * (widths + 1))[each] + 1, widths[each] + 1)
    target = Places(columns[each], np.full(count + 1, columns[-1]))

    leaves, expected = [part.clone().requires_grad_() for part in sources], torch.zeros(rows.max(), columns[-1])
    for i in each:
        own, values = slice(firsts[i], firsts[i + 1]), leaves[i][:, 1:] / 2
        written = by_row.order[own] if ways[i] == WRITTEN_IN_ORDER else slice(rows[i])
        expected[written, columns[i] : columns[i + 1]] += (
            values / by_row.divisors[own, None] if ways[i] == DIVIDED else values
        )
    expected.backward(gradient := torch.randn(expected.shape))
    leaves[0].grad /= 2  # both of its terms get their gradient at the same place

    for device in (CPU, GPU):
        with ExitStack() as stack:
            if device is GPU:
                stack.enter_context(pretend_device())
                stack.enter_context(patch.object(runs, "_FEW_RUNS", [0, 2**16][seed % 4 == 3]))
                stack.enter_context(patch.object(matrix_copy, "_VALUES_AT_ONCE", [1, 2**22][seed % 3 > 0]))
                stack.enter_context(patch.object(torch, "are_deterministic_algorithms_enabled", lambda: seed % 5 == 4))
            copy = MatrixCopy(
                source, target, rows[each], widths[each], np.arange(count + 1) == count, (ways[each], firsts[each])
            )
            found, back = (torch.zeros(size, device=device) for size in (expected.numel(), int(rows @ (widths + 1))))
            there = ByRow(*(values.to(device) for values in by_row))
            copy.run([part.to(device) for part in sources], found, 0.5, there)
            copy.reverse.run([gradient.to(device)], back, 0.5, there)
        assert_close(found, expected.detach().view(-1))
        assert_close(back, torch.cat([leaf.grad.reshape(-1) for leaf in leaves]))


def test_one_narrow_table_does_not_make_the_index_large():
    widths, rows = np.array([128] * 8 + [1]), np.full(9, 4096)
    places = Places(starts_of(widths)[:-1], np.full(9, widths.sum()))
    found = runs_of([places, places], None, rows, widths, 1, CPU)
    assert sum(index.nbytes for each in found for index in each.indices) < 0.04 * 4 * (rows @ widths)


@pytest.mark.parametrize("seed", range(5))
def test_segments_are_gathered_in_short_pieces_on_a_gpu(seed):
    rng, operator = np.random.default_rng(seed), torch.ops.fbgemm.permute_1D_sparse_data
    sizes, order = rng.choice([0, 1, 1024, 1025, 5000], 9), rng.integers(9, size=12)
    values = torch.arange(sizes.sum())
    expected = torch.cat([values.split(sizes.tolist())[segment] for segment in order])
    assert torch.equal(gather_segments(values, sizes, order), expected)
    with pretend_device(), patch.object(torch.ops.fbgemm, "permute_1D_sparse_data", side_effect=operator) as permute:
        assert torch.equal(gather_segments(to_device(values, GPU), sizes, order), expected)
    assert permute.call_args.args[1].max() <= tensors._LONGEST_SEGMENT
