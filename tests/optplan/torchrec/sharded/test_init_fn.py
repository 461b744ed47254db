"""A table on the meta device starts as the unsharded one would, though its `init_fn` runs for one block at a time."""

from unittest import mock

import pytest

pytest.importorskip("torchrec")

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

from optplan import InvalidInput, Table, optimize
from optplan.runtime.lookups import base
from optplan.torchrec import shard
from tests.optplan.torchrec.sharded.models import QUICK, here

ROWS, DIM = 1003, 8
GIVEN = torch.arange(ROWS * DIM).view(ROWS, DIM).float()


def unsharded(init_fn, device="cpu", shape=(ROWS, DIM)):
    return EmbeddingBagCollection([EmbeddingBagConfig(*shape, "t", init_fn=init_fn)], device=torch.device(device))


def expected_weights(init_fn):
    return unsharded(torch.no_grad()(init_fn)).embedding_bags["t"].weight.detach()


@pytest.fixture(scope="module")
def weights():
    plan = optimize(here(), [Table("t", ROWS, DIM)], **QUICK)

    def in_blocks(init_fn, rows=100):
        with mock.patch.object(base, "CHUNK_VALUES", rows * DIM):
            return shard(unsharded(init_fn, "meta"), plan).full_weight("t")

    return in_blocks


def test_xavier_sees_the_whole_shape_of_a_table_of_several_blocks():
    weight = shard(unsharded(nn.init.xavier_normal_, "meta", (200_000, 64)), here(), **QUICK).full_weight("t")

    assert [weight.std(), weight[-1000:].std()] == pytest.approx([0.00316] * 2, rel=0.02)


def some_rows(weight):
    weight.fill_(1)
    weight[0] = 0
    weight[-1, 2] = 5
    weight[150:777:7][3:].mul_(GIVEN[150:777:7][3:])
    weight.data[95:105, :3] = -1
    weight[500].div_(weight[500].sum())


EXACT = {
    "some rows": some_rows,
    "given": lambda weight: weight.copy_(GIVEN),
    "assigned": lambda weight: setattr(weight, "data", GIVEN + torch.ones_like(weight)),
    "by shape": lambda weight: nn.init.constant_(weight, len(weight)),
    "by row number": lambda weight: weight.copy_(torch.arange(len(weight))[:, None]),
    "normalized": lambda weight: weight.copy_(nn.functional.normalize(weight.copy_(GIVEN), dim=-1)),
}


@pytest.mark.parametrize("name", EXACT)
def test_each_row_gets_the_values_that_it_would_unsharded(weights, name):
    torch.testing.assert_close(weights(EXACT[name]), expected_weights(EXACT[name]))


RANDOM = {
    "xavier": nn.init.xavier_uniform_,
    "kaiming": lambda weight: nn.init.kaiming_normal_(weight, mode="fan_out"),
    "truncated": lambda weight: nn.init.trunc_normal_(weight, std=0.5, a=-0.5, b=0.5),
    "narrowly truncated": lambda weight: nn.init.trunc_normal_(weight, a=-0.1, b=0.1),
    "made apart": lambda weight: weight.copy_(torch.randn(weight.shape) * 3),
    "own generator": lambda weight: weight.uniform_(generator=torch.Generator().manual_seed(1)),
    "left alone": lambda weight: None,
}


@pytest.mark.parametrize("name", RANDOM)
def test_random_rows_have_the_unsharded_spread_and_do_not_repeat(weights, name):
    found = weights(RANDOM[name])

    assert found.std().item() == pytest.approx(expected_weights(RANDOM[name]).std().item(), rel=0.06)
    assert len(found.unique(dim=0)) == ROWS


def test_what_is_drawn_for_all_rows_is_the_same_in_all_blocks(weights):
    assert len(weights(lambda weight: weight.copy_(torch.randn(DIM))).unique(dim=0)) == 1


ACROSS_ROWS = {
    "orthogonal": nn.init.orthogonal_,
    "eye": nn.init.eye_,
    "centred": lambda weight: weight.sub_(weight.mean(0)),
    "scaled": lambda weight: weight.div_(weight.std()),
    "copied row": lambda weight: weight[0].copy_(weight[700]),
    "shifted": lambda weight: weight[1:].copy_(weight[:-1].clone()),
    "read": lambda weight: weight.fill_(weight[0, 0].item()),
    "flat": lambda weight: weight.view(-1)[:5].zero_(),
    "listed": lambda weight: weight.index_fill_(0, torch.tensor([1, 2]), 0),
    "numpy": lambda weight: weight.numpy().fill(1),
}


@pytest.mark.parametrize("name", ACROSS_ROWS)
def test_rows_that_depend_on_others_are_refused_unless_the_table_is_one_block(weights, name):
    with pytest.raises(InvalidInput, match=r"table 't': its init_fn fails on a block of rows .* on the CPU"):
        weights(ACROSS_ROWS[name])

    assert weights(ACROSS_ROWS[name], ROWS).isfinite().all()
