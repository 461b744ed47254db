"""A small job that runs alike on sharded tables and on plain ones."""

import torch
from torch import nn

from optplan import Table
from optplan.runtime import Batch, RowwiseAdagrad, ShardedEmbeddings
from tests.optplan.runtime.reference import all_state, this_rank

TABLES = [Table("a", 23, 8), Table("b", 9, 16), Table("c", 5, 4)]
OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "rowwise_adagrad": RowwiseAdagrad,
    "adam": torch.optim.Adam,
}


class PlainTables(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.embedding_bags = nn.ModuleDict({t.name: nn.EmbeddingBag(t.rows, t.dim, mode="sum") for t in tables})

    def forward(self, bags):
        return {name: table(torch.tensor(bags[name])) for name, table in self.embedding_bags.items()}


class Model(nn.Module):
    def __init__(self, tables, width):
        super().__init__()
        self.tables, self.top = tables, nn.Linear(width, 2)

    def forward(self, bags):
        vectors = self.tables(bags if isinstance(self.tables, PlainTables) else Batch.from_bags(bags))
        return (self.top(torch.cat(list(vectors.values()), 1)) - 1).square().mean()


class Job:
    """Without a plan it is unsharded. Unless `by_rank`, all ranks have one batch, so their number does not matter."""

    def __init__(self, plan, kind=None, seed=0, by_rank=False, wrap=None, **options):
        torch.manual_seed(seed)
        self.tables, self.by_rank = plan.job.tables if plan else TABLES, by_rank
        self.embeddings = ShardedEmbeddings(plan, seed=seed, **options) if plan else PlainTables(TABLES)
        self.model = Model(self.embeddings, sum(table.dim for table in self.tables))
        self.model = wrap(self.model) if wrap else self.model
        self.optimizer = OPTIMIZERS[kind or plan.job.optimizer](self.model.parameters(), lr=0.05)
        self.schedule = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 3], 0.5)

    def train(self, steps):
        losses = []
        for step in steps:
            generator = torch.Generator().manual_seed(100 * step + (this_rank() if self.by_rank else 0))
            # Every row is looked up, so that Adam moves the same rows with and without sharding.
            bags = {t.name: (torch.randperm(24, generator=generator) % t.rows).view(4, 6).tolist() for t in self.tables}
            if self.by_rank:
                bags = {name: [bag[:1] for bag in own] for name, own in bags.items()}
            loss = self.model(bags)
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.schedule.step()
            losses.append(loss.item())
        return losses

    def whole_state(self):
        return all_state(self.embeddings)
