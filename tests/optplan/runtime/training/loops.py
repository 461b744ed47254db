"""One model with and without sharding, and random training loops that cannot tell which they have."""

import random
from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from optplan import Plan, ShardingType, Table
from optplan.runtime import Batch, RowwiseAdagrad, ShardedEmbeddings
from tests.optplan.runtime.plans import SEQUENCE_TYPES, plan_of, random_weights, topology_of
from tests.optplan.runtime.reference import this_rank

EPS = 1e-3  # large enough that rounding in a tiny gradient does not decide a step's sign
OPTIMIZERS = {
    "sgd": [partial(torch.optim.SGD), partial(torch.optim.SGD, weight_decay=0.1, fused=True)],
    "adagrad": [
        partial(torch.optim.Adagrad, eps=EPS),
        partial(torch.optim.Adagrad, eps=EPS, lr_decay=0.3, initial_accumulator_value=0.2, weight_decay=0.1),
    ],
    "rowwise_adagrad": [partial(RowwiseAdagrad, eps=EPS), partial(RowwiseAdagrad, eps=EPS, weight_decay=0.1)],
    "adam": [
        partial(torch.optim.Adam, eps=EPS, betas=(0.8, 0.9), weight_decay=0.1, foreach=True),
        partial(torch.optim.Adam, eps=EPS, maximize=True),
        partial(torch.optim.AdamW, eps=EPS, weight_decay=0.3, fused=True),
    ],
}


class Plain(nn.Module):
    """Takes bags by feature, and has the parameters that `ShardedEmbeddings` has."""

    def __init__(self, tables, weights):
        super().__init__()
        self.tables, self.embedding_bags, self.embeddings = tables, nn.ModuleDict(), nn.ModuleDict()
        for table in tables:
            weight = weights[table.name].clone()
            if table.is_sequence:
                self.embeddings[table.name] = nn.Embedding.from_pretrained(weight, freeze=False)
            else:
                self.embedding_bags[table.name] = nn.EmbeddingBag.from_pretrained(
                    weight, False, mode=table.pooling.value
                )

    def forward(self, batch):
        lengths = dict(zip(batch.features, batch.lengths.split(batch.batch_sizes), strict=True))
        ids = dict(zip(lengths, batch.ids.split([int(each.sum()) for each in lengths.values()]), strict=True))
        return {
            feature: self.embeddings[table.name](ids[feature])
            if table.is_sequence
            else self.embedding_bags[table.name](ids[feature], lengths[feature].cumsum(0) - lengths[feature])
            for table in self.tables
            for feature in table.feature_names
        }

    def full_weight(self, name):
        return (self.embeddings if name in self.embeddings else self.embedding_bags)[name].weight.data


class Model(nn.Module):
    def __init__(self, sparse, tables):
        super().__init__()
        torch.manual_seed(0)
        self.sparse = sparse
        self.heads = nn.ModuleDict({name: nn.Linear(table.dim, 1) for table in tables for name in table.feature_names})

    def forward(self, *batches, without=None):
        outputs = [each for batch in batches for each in self.sparse(batch).items()]
        return sum(self.heads[name](vectors).sin().sum() for name, vectors in outputs if name != without)


def random_job(world_size, seed):
    """Returns a plan whose tables have up to two optimizers. No columns are split under row-wise Adagrad."""
    rng, topology, tables, placements = random.Random(seed), topology_of(world_size), [], []
    kinds = [list(OPTIMIZERS)[seed % 4], rng.choice(list(OPTIMIZERS))][: rng.choice([1, 1, 2])]
    for index in range(rng.randint(2, 5)):
        features, kind = [f"a{index}", f"b{index}"][: rng.randint(1, 2)], kinds[index % len(kinds)]
        shape, pooling = (rng.choice([2, 7]), rng.choice([6, 8, 8])), rng.choice(["sum", "sum", "mean", "none"])
        tables.append(Table(f"t{index}", *shape, feature_names=features, pooling=pooling, optimizer=kind))
        allowed = SEQUENCE_TYPES if pooling == "none" else ShardingType
        sharding_type = rng.choice([each for each in allowed if kind != "rowwise_adagrad" or not each.splits_columns])
        placements += plan_of(world_size, tables[-1:], sharding_type, seed=seed + index, distinct=0.3).placements
    return Plan.from_placements(topology, tables, placements, batch_size=8)


def batch_of_all_rows(tables, rng):
    """Adam and weight decay change only the rows that were looked up, so each is."""
    size, bags = rng.randint(2, 4), {}
    for table in tables:
        for feature in table.feature_names:
            others = [[rng.randrange(table.rows) for _ in range(rng.randint(0, 3))] for _ in range(size - 1)]
            bags[feature] = [list(range(table.rows)), *others]
    return Batch.from_bags(bags)


def make_optimizers(model, tables, rng):
    """One for each kind that the tables have, with groups of different rates. The first has the dense part too."""
    named, by_kind = dict(model.named_parameters()), {}
    for table in tables:
        folder = "embeddings" if table.is_sequence else "embedding_bags"
        groups = by_kind.setdefault(table.optimizer, [{"params": []}, {"params": [], "lr": 0.03}])
        rng.choice(groups)["params"].append(named[f"sparse.{folder}.{table.name}.weight"])
    next(iter(by_kind.values()))[0]["params"] += model.heads.parameters()
    return [rng.choice(OPTIMIZERS[kind])(groups, lr=0.1) for kind, groups in by_kind.items()]


def random_loop(model, tables, seed):
    """Every rank draws the same idioms, and its own batches. Returns all that the loop saw."""
    rng, data, seen = random.Random(seed), random.Random(f"{seed} {this_rank()}"), []
    optimizers = make_optimizers(model, tables, rng)
    schedulers = [torch.optim.lr_scheduler.LambdaLR(each, lambda step: step / 3) for each in optimizers]
    scaler = torch.amp.GradScaler("cpu", init_scale=2**10, enabled=rng.random() < 0.4)
    skips = rng.random() < 0.5
    wrapped = DistributedDataParallel(model, find_unused_parameters=skips) if dist.is_initialized() else model
    for step in range(6):
        zeroed = [model] if rng.random() < 0.3 else optimizers
        frozen, without = rng.choice(tables).name, rng.choice(tables).feature_names[0]
        for name, module in model.sparse.named_modules():
            if name.endswith(f".{frozen}") and skips:
                module.requires_grad_(step != 2)
        parts = rng.randint(1, 3)
        for part in range(parts):
            with wrapped.no_sync() if part < parts - 1 and wrapped is not model else nullcontext():
                batches = [batch_of_all_rows(tables, data) for _ in range(rng.randint(1, 2))]
                loss = wrapped(*batches, without=without if skips and step == 3 else None) / parts
                for each in zeroed if part == 0 else ():
                    each.zero_grad(set_to_none=skips or seed % 2 == 0)
                overflows = scaler.is_enabled() and step == 4 and this_rank() == 0
                scaler.scale(loss * (1e38 if overflows else 1)).backward()
            seen.append(loss.detach())
        if rng.random() < 0.5:
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            options = {"norm_type": rng.choice([1, 2, 2, "inf"]), "foreach": rng.choice([None, True])}
            seen.append(
                nn.utils.clip_grad_norm_(model.parameters(), rng.choice([0.5, 1e3]), **options).nan_to_num(-1, -1)
            )
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            scaler.step(optimizer)
            scheduler.step()
        scaler.update()
        model.requires_grad_()
        seen.append(scaler.get_scale())
    return seen, model.heads.state_dict(), {table.name: model.sparse.full_weight(table.name) for table in tables}


def compare_loops(world_size, seeds):
    for seed in seeds:
        plan = random_job(world_size, seed)
        tables, weights = plan.job.tables, random_weights(plan.job.tables, seed)
        sharded = ShardedEmbeddings(plan, weights=weights)
        found, expected = (random_loop(Model(each, tables), tables, seed) for each in (sharded, Plain(tables, weights)))
        assert_close(found, expected, atol=5e-4, rtol=5e-4, msg=lambda text, seed=seed: f"seed {seed}: {text}")
        sharded.close()
