"""What the first release wrote on two ranks, after two steps of this job, and the losses with which it went on."""

from pathlib import Path

import pytest
import torch
from torch import nn

from optplan import Placement, Plan, Shard, Table, Topology
from optplan.runtime import ShardedEmbeddings

torchrec = pytest.importorskip("torchrec")

from optplan.torchrec import load_checkpoint, shard  # noqa: E402

RELEASED = Path(__file__).parent / "released"
LOSSES = {"adam": [8.8671227, 4.8784213, 7.5922689], "rowwise_adagrad": [9.0503454, 5.4751530, 8.5426159]}
TABLES = [Table("a", 6, 8), Table("b", 4, 4)]


def plan(optimizer):
    a = Placement("a", "column_wise", "fused", [Shard(0, (0, 0), (6, 4)), Shard(0, (0, 4), (6, 4))])
    b = Placement("b", "table_wise", "fused", [Shard(0, (0, 0), (4, 4))])
    return Plan.from_placements(Topology(1, device="cpu"), TABLES, [a, b], optimizer=optimizer, batch_size=2)


class Model(nn.Module):
    def __init__(self, bags=None):
        super().__init__()
        configs = [torchrec.EmbeddingBagConfig(t.rows, t.dim, t.name, feature_names=[t.name]) for t in TABLES]
        self.bags, self.top = bags or torchrec.EmbeddingBagCollection(configs), nn.Linear(12, 1, bias=False)

    def forward(self, step):
        ids, lengths = torch.tensor([step, 5, step % 4, 3]), torch.ones(4, dtype=torch.int32)
        vectors = self.bags(torchrec.KeyedJaggedTensor(["a", "b"], ids, lengths=lengths))
        return self.top(torch.cat([vectors["a"], vectors["b"]], 1)).square().mean()


def go_on(model, optimizer):
    losses = []
    for step in range(2, 5):
        optimizer.zero_grad()
        loss = model(step)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return pytest.approx(losses, rel=1e-5)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_the_runtimes_checkpoint_opens_whole_through_either_call(is_sharded):
    """Its optimizer had no parameters for the tables, so the dense one has another number now."""
    model = shard(Model(), plan("adam")) if is_sharded else Model(ShardedEmbeddings(plan("adam")))
    optimizer = torch.optim.Adam(model.parameters())
    extra = {"dense": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 0}
    if is_sharded:
        load_checkpoint(RELEASED / "runtime", model, extra=extra)
    else:
        model.bags.load(RELEASED / "runtime", extra)
    model.load_state_dict(extra["dense"])
    optimizer.load_state_dict(extra["optimizer"])

    assert extra["epoch"] == 7 and go_on(model, optimizer) == LOSSES["adam"]


@pytest.mark.parametrize("kind", LOSSES)
def test_the_checkpoint_in_torchrecs_form_opens_whole_through_either_call(kind):
    model = shard(Model(), plan(kind), learning_rate=0.05)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    load_checkpoint(RELEASED / f"torchrec_{kind}", model, dense_optimizer=optimizer)
    embeddings = ShardedEmbeddings(plan(kind))
    embeddings.load(RELEASED / f"torchrec_{kind}")

    assert torch.equal(embeddings.full_weight("a"), model.state_dict()["bags.embedding_bags.a.weight"])
    assert all(state.any() for state in embeddings.full_optimizer_state("b").values())
    assert go_on(model, optimizer) == LOSSES[kind]
