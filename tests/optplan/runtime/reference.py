"""The same tables in plain, unsharded PyTorch, and a run of both side by side."""

import copy
from collections import Counter

import torch
import torch.distributed as dist
from torch.testing import assert_close

from optplan.runtime import Batch, ShardedEmbeddings, TableSettings
from tests.optplan.runtime.plans import random_bags, random_weights

EPS = 1e-3  # large enough that rounding in a tiny gradient does not decide a step's sign


def this_rank():
    return dist.get_rank() if dist.is_initialized() else 0


def rounded(table, weight):
    return weight.half().float() if table.dtype == "fp16" else weight


class Reference:
    def __init__(self, plan, weights, per_table=None):
        self.plan, self.tables = plan, plan.job.tables
        self.settings = {table.name: (per_table or {}).get(table.name, TableSettings()) for table in self.tables}
        self.weights = {t.name: rounded(t, weights[t.name]).clone().requires_grad_() for t in self.tables}
        self.looked_up = {table.name: torch.zeros(table.rows, dtype=torch.bool) for table in self.tables}
        kinds = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "adam": torch.optim.Adam}
        self.optimizer = kinds.get(plan.job.optimizer, torch.optim.SGD)(
            [{"params": weight, "eps": EPS} for weight in self.weights.values()], lr=1
        )

    def __deepcopy__(self, memo):
        other = copy.copy(self)
        other.weights, other.looked_up, other.optimizer = copy.deepcopy((self.weights, self.looked_up, self.optimizer))
        return other

    def forward(self, bags, weights, inverse_indices):
        readers = Counter(name for table in self.tables for name in table.feature_names)
        outputs = {}
        for table in self.tables:
            for name in table.feature_names:
                samples = inverse_indices.get(name, range(len(bags[name])))
                ids = torch.tensor([row for sample in samples for row in bags[name][sample]], dtype=torch.long)
                lengths = torch.tensor([len(bags[name][sample]) for sample in samples], dtype=torch.long)
                self.looked_up[table.name][[row for bag in bags[name] for row in bag]] = True
                vectors = self.weights[table.name][ids]
                if table.weighted:
                    vectors = vectors * torch.tensor([w for sample in samples for w in weights[name][sample]])[:, None]
                if not table.is_sequence:
                    vectors = torch.zeros(len(lengths), table.dim).index_add(
                        0, torch.repeat_interleave(lengths), vectors
                    )
                if table.pooling == "mean":
                    vectors = vectors / lengths.clamp(min=1)[:, None]
                outputs[name if readers[name] == 1 else f"{name}@{table.name}"] = vectors
        return outputs

    @torch.no_grad()
    def step(self, learning_rate):
        for group, (name, settings) in zip(self.optimizer.param_groups, self.settings.items(), strict=True):
            group["lr"] = learning_rate if settings.learning_rate is None else settings.learning_rate
            if settings.frozen:
                self.weights[name].grad.zero_()
            else:
                self.weights[name][self.looked_up[name]] *= 1 - group["lr"] * (settings.weight_decay or 0)
        before = {table.name: [value.clone() for value in self._values(table)] for table in self.tables}
        if self.plan.job.optimizer == "rowwise_adagrad":
            for table in self.tables:
                self._scale_by_rows(table)
        self.optimizer.step()
        for table in self.tables:
            if self.plan.job.optimizer == "adam":  # FBGEMM's Adam steps only the rows that were looked up
                for value, old in zip(self._values(table), before[table.name], strict=False):
                    value.copy_(torch.where(self.looked_up[table.name][:, None], value, old))
            self.weights[table.name].copy_(rounded(table, self.weights[table.name]))
            self.looked_up[table.name].zero_()
        self.optimizer.zero_grad()

    def state(self, table):
        return {key: value for key, value in self.optimizer.state[self.weights[table.name]].items() if key != "step"}

    def _values(self, table):
        return [self.weights[table.name], *self.state(table).values()]

    def _scale_by_rows(self, table):
        """Row-wise Adagrad by its definition: each column shard sums the mean of a row's squared gradient."""
        weight = self.weights[table.name]
        blocks = sorted({(shard.offset[1], shard.size[1]) for shard in self.plan[table.name].shards})
        sums = self.optimizer.state[weight].setdefault("sum", torch.zeros(table.rows, len(blocks)))
        for index, (column, width) in enumerate(blocks):
            gradient = weight.grad[:, column : column + width]
            sums[:, index] += gradient.square().mean(1)
            gradient /= sums[:, index, None].sqrt() + EPS


@torch.no_grad()
def average(references):
    for table in references[0].tables:
        for copies in zip(*(reference._values(table) for reference in references), strict=True):
            mean = torch.stack(copies).mean(0)
            for values in copies:
                values.copy_(mean)


def loss_of(outputs, seed):
    generator = torch.Generator().manual_seed(seed)
    return sum((outputs[key] * torch.randn(outputs[key].shape, generator=generator)).sum() for key in sorted(outputs))


def tolerance(table, wire=None):
    """FP16 rounds at every step, and a sum that differs in its last bit can round the other way.

    A narrow wire's error is relative to the terms of a sum, which here reach about 10, and not to the sum.
    """
    atol, rtol = (2e-2, 5e-3) if table.dtype == "fp16" else (5e-5, 1e-4)
    spacing = {"bf16": 2**-7, "fp16": 2**-10}.get(wire, 0)
    return {"atol": atol + 6 * spacing, "rtol": rtol + spacing}


class SideBySide:
    """Trains sharded tables and their reference on the same batches, and compares them.

    Each replica has a reference of its own, which trains on the mean loss of that replica's ranks.
    """

    def __init__(self, plan, *, variable=False, seed=0, **options):
        weights = random_weights(plan.job.tables, seed)
        self.embeddings = ShardedEmbeddings(plan, 0.01, weights=weights, eps=EPS, **options)
        self.references = [Reference(plan, weights, options.get("per_table")) for _ in range(plan.replicas)]
        self.sync_every, self.unsynced = plan.job.sync_every, 0
        self.tables, self.world_size = plan.job.tables, plan.job.topology.world_size
        self.variable, self.seed, self.steps = variable, seed, 0
        self.next_batch = self._batch(0)

    def train(self, steps, prefetch=False):
        for _ in range(steps):
            learning_rate = self.embeddings.learning_rate = 0.1 / (1 + self.steps)
            outputs = {key: value.cpu() for key, value in self.embeddings(self.next_batch).items()}
            self.next_batch = self._batch(self.steps + 1)
            if prefetch:
                self.embeddings.prefetch(self.next_batch)
            loss_of(outputs, self._seed(self.steps, this_rank())).backward()
            size = self.world_size // len(self.references)
            for rank in range(self.world_size):
                seed = self._seed(self.steps, rank)
                expected = self.references[rank // size].forward(**random_bags(self.tables, seed, self.variable))
                (loss_of(expected, seed) / size).backward()
                if rank == this_rank():
                    self.compare_outputs(outputs, expected)
            for reference in self.references:
                reference.step(learning_rate)
            self.steps, self.unsynced = self.steps + 1, self.unsynced + 1
            if self.unsynced == self.sync_every:
                self.average()
        return self

    def average(self, replicas=None):
        """Averages the references, and may change their number."""
        average(self.references)
        if replicas:
            self.references = [copy.deepcopy(self.references[0]) for _ in range(replicas)]
        self.unsynced = 0

    def compare_outputs(self, outputs, expected):
        assert list(outputs) == list(expected)
        tables = [table for table in self.tables for _ in table.feature_names]
        for table, key in zip(tables, outputs, strict=True):
            assert_close(
                outputs[key], expected[key], **self._tolerance(table), msg=lambda text, key=key: f"{key}: {text}"
            )

    def compare_state(self):
        references = copy.deepcopy(self.references)
        average(references)
        for table in self.tables:
            found = {"weight": self.embeddings.full_weight(table.name).float()}
            found |= self.embeddings.full_optimizer_state(table.name)
            expected = {"weight": references[0].weights[table.name], **references[0].state(table)}
            assert_close({table.name: found}, {table.name: expected}, **self._tolerance(table), check_device=False)

    def _tolerance(self, table):
        plan = self.embeddings.plan
        return tolerance(table, None if plan[table.name].sharding_type == "data_parallel" else plan.job.wire)

    def _seed(self, step, rank):
        return self.seed * 10_000 + step * 100 + rank

    def _batch(self, step):
        return Batch.from_bags(**random_bags(self.tables, self._seed(step, this_rank()), self.variable))


def train_and_compare(plan, variable=False, seed=0, prefetch=False, per_table=None):
    SideBySide(plan, variable=variable, seed=seed, per_table=per_table).train(3, prefetch).compare_state()


def train_from_files(plan, folder):
    run = SideBySide(plan, variable=True, storage_dir=folder).train(3, prefetch=True)
    run.compare_state()
    run.embeddings.close()


def all_state(embeddings):
    return {
        name: {"weight": embeddings.full_weight(name), **embeddings.full_optimizer_state(name)}
        for name in embeddings.plan
    }
