"""Trains a small DLRM on sharded tables: `torchrun --standalone --nproc-per-node 2 examples/train_dlrm.py`"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

from optplan import Table, Topology
from optplan.runtime import Batch, ShardedEmbeddings, collective_optimize

DIM, DENSE_FEATURES, BATCH_SIZE, STEPS = 16, 4, 256, 150
TABLES = [
    Table("user", rows=2000, dim=DIM),
    Table("item", rows=500, dim=DIM),
    Table("country", rows=20, dim=DIM),
    Table("history", rows=500, dim=DIM, pooling_factors=[5], pooling="mean"),
]


class Dlrm(nn.Module):
    """An MLP on the dense features, the dot product of every pair of vectors, and an MLP on top."""

    def __init__(self, embeddings: ShardedEmbeddings) -> None:
        super().__init__()
        self.embeddings = embeddings
        self.bottom = nn.Sequential(nn.Linear(DENSE_FEATURES, 32), nn.ReLU(), nn.Linear(32, DIM))
        self.top = nn.Sequential(nn.Linear(DIM + (len(TABLES) + 1) ** 2, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, dense: Tensor, sparse: Batch) -> Tensor:
        bottom = self.bottom(dense)
        vectors = torch.stack([bottom, *self.embeddings(sparse).values()], dim=1)
        pairs = (vectors @ vectors.transpose(1, 2)).flatten(1)
        return self.top(torch.cat([bottom, pairs], dim=1)).squeeze(1)


def synthetic_clicks(device: torch.device) -> tuple[Tensor, Batch, Tensor]:
    """Clicks depend on the item and the country, so the loss falls only if the tables learn."""
    bag_sizes = torch.tensor([int(table.pooling_factors[0]) for table in TABLES])
    ids = {t.name: torch.randint(t.rows, [BATCH_SIZE * size]) for t, size in zip(TABLES, bag_sizes, strict=True)}
    sparse = Batch(list(ids), torch.cat(list(ids.values())), lengths=bag_sizes.repeat_interleave(BATCH_SIZE))
    clicks = torch.bernoulli(torch.sigmoid(4 * ids["item"].sin() + 2 * ids["country"].cos()))
    return torch.randn(BATCH_SIZE, DENSE_FEATURES).to(device), sparse, clicks.to(device)


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    torch.manual_seed(dist.get_rank())

    topology = Topology(dist.get_world_size(), device="cuda" if on_gpus else "cpu")
    plan = collective_optimize(topology, TABLES, batch_size=BATCH_SIZE, time_limit=1)
    embeddings = ShardedEmbeddings(plan, learning_rate=0.1)
    model = nn.parallel.DistributedDataParallel(Dlrm(embeddings).to(embeddings.device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)  # it passes over the tables, which have a rate
    if dist.get_rank() == 0:
        print(plan, end="\n\n")

    upcoming = synthetic_clicks(embeddings.device)
    for step in range(STEPS + 1):
        (dense, sparse, clicks), upcoming = upcoming, synthetic_clicks(embeddings.device)
        loss = nn.functional.binary_cross_entropy_with_logits(model(dense, sparse), clicks)
        embeddings.prefetch(upcoming[1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 25 == 0 and dist.get_rank() == 0:
            print(f"step {step:3}: loss {loss.item():.3f}")

    embeddings.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
