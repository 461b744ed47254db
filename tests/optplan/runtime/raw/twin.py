"""Tables of raw ids as plain dictionaries of rows, trained beside the runtime on every rank's batches."""

import random
from bisect import bisect_right

import torch

from optplan.runtime import Batch, IdStats, ShardedEmbeddings, TableSettings
from optplan.runtime.comm.hashing import KEYS, key_of_id
from optplan.runtime.lookups.initial_weights import initial_rows
from optplan.runtime.lookups.raw.directory import waiting_per_row
from tests.optplan.runtime.raw.policy import Policy
from tests.optplan.runtime.reference import this_rank

EXTREMES = [-(2**63), 2**63 - 1, -1, 0]
RATE, EPS, SEED = 0.1, 1e-3, 5


def some_ids(count, seed=0):
    rng = random.Random(seed)
    return [*EXTREMES, *(rng.getrandbits(64) - 2**63 for _ in range(count - len(EXTREMES)))]


def bags_of(tables, ids, *seeds, samples=4):
    """Keywords for `Batch.from_bags`. A feature that an ordinary table reads keeps within its rows."""
    rng = random.Random(repr(seeds))
    pools = {name: ids for table in tables for name in table.feature_names}
    pools |= {name: range(table.rows) for table in tables if not table.is_raw for name in table.feature_names}
    bags = {name: [rng.choices(pool, k=rng.randint(0, 3)) for _ in range(samples)] for name, pool in pools.items()}
    return {"bags": bags, "weights": {n: [[rng.uniform(0.5, 2) for _ in bag] for bag in bags[n]] for n in bags}}


def loss_of(outputs):
    return sum(((output - 0.3 * len(key)) ** 2).sum() for key, output in outputs.items())


class DictionaryTable:
    """It takes Adagrad's steps. An ordinary table is one that has room for all its ids."""

    def __init__(self, table, placement, initial_sum, **settings):
        self.table, self.initial_sum, self.rows, self.sums = table, initial_sum, {}, {}
        heights = placement.shards.column_blocks()[0][:, 3].tolist() if table.is_raw else [table.rows]
        self.cuts = [sum(heights[:end]) * KEYS // table.rows for end in range(1, len(heights))]
        each, settings = waiting_per_row(table.rows), settings if table.is_raw else {}
        self.policies = [Policy(rows, rows * each, **settings) for rows in heights]

    @property
    def stats(self):
        return sum((policy.stats for policy in self.policies), IdStats())

    def admit(self, ids, held):
        for holder, policy in enumerate(self.policies):
            for new in policy.look_up([i for i in ids if bisect_right(self.cuts, key_of_id(i)) == holder], held):
                self.rows[new], self.sums[new] = self.first_row(new).requires_grad_(), self.initial_sum
        self.rows = {each: self.rows[each] for policy in self.policies for each in policy.rows}

    def first_row(self, each):
        return initial_rows(self.table, torch.tensor([each]), range(self.table.dim), SEED)[0]

    def row(self, each):
        return self.rows.get(each, torch.zeros(self.table.dim) if self.table.is_raw else self.first_row(each))

    def output(self, bags, weights):
        nothing = torch.zeros(self.table.dim)
        if self.table.is_sequence:
            return torch.stack([nothing, *(self.row(each) for bag in bags for each in bag)])[1:]
        pooled = []
        for bag, own in zip(bags, weights, strict=True):
            terms = [self.row(i) * (weight if self.table.weighted else 1) for i, weight in zip(bag, own, strict=True)]
            pooled.append(sum(terms, nothing) / (max(len(bag), 1) if self.table.pooling == "mean" else 1))
        return torch.stack(pooled)

    def step(self):
        for each, row in self.rows.items():
            if row.grad is not None:
                self.sums[each] = self.sums[each] + row.grad**2
                row.data -= RATE * row.grad / (self.sums[each].sqrt() + EPS)
                row.grad = None
        for policy in self.policies:
            policy.steps += 1


class Twins:
    """With `by_optimizer`, torch's Adagrad steps the tables, from a state that does not start at zero."""

    def __init__(self, plan, ids, by_optimizer=False, compact=None, **settings):
        self.tables, self.ids, self.ranks = plan.job.tables, ids, plan.job.topology.world_size
        options = {"per_table": {"*": TableSettings(**settings)}, "seed": SEED, "eps": EPS, "compact": compact}
        self.embeddings = ShardedEmbeddings(plan, None if by_optimizer else RATE, **options)
        self.optimizer, initial_sum = None, 0.25 * by_optimizer
        if by_optimizer:
            parameters = self.embeddings.parameters()
            self.optimizer = torch.optim.Adagrad(parameters, RATE, eps=EPS, initial_accumulator_value=initial_sum)
        self.twins = {t.name: DictionaryTable(t, plan[t.name], initial_sum, **settings) for t in self.tables}
        self.held, self.batches = {name: set() for name in self.twins}, {}

    def batch(self, number):
        bags = bags_of(self.tables, self.ids, number, this_rank())
        return self.batches.setdefault(number, Batch.from_bags(**bags))

    def forward(self, number, trains=True):
        """Compares the outputs, and returns the sum of both sides' losses."""
        batches = [bags_of(self.tables, self.ids, number, rank) for rank in range(self.ranks)]
        for name, twin in self.twins.items() if trains else ():
            ids = {i for each in batches for f in twin.table.feature_names for bag in each["bags"][f] for i in bag}
            twin.admit(ids, self.held[name])
            self.held[name] |= ids & set(twin.rows)
        outputs = self.embeddings(self.batch(number))
        outputs = {key: (out if torch.is_tensor(out) else out.rows[out.inverse]).cpu() for key, out in outputs.items()}
        expected = [self._outputs(each, outputs) for each in batches]
        torch.testing.assert_close(outputs, expected[this_rank()], atol=2e-4, rtol=2e-4)
        return loss_of(outputs) + sum(map(loss_of, expected)) / self.ranks

    def step(self):
        """Is called after backward."""
        if self.optimizer:
            grads = [row.grad for twin in self.twins.values() for row in twin.rows.values() if row.grad is not None]
            norm = torch.nn.utils.clip_grad_norm_(self.embeddings.parameters(), 1e9)
            torch.testing.assert_close(norm.cpu(), torch.cat(grads).norm(), atol=1e-3, rtol=1e-3)
            self.optimizer.step()
            self.optimizer.zero_grad()
        for name, twin in self.twins.items():
            twin.step()
            self.held[name] = set()

    def compare_state(self):
        for name, twin in self.twins.items():
            if twin.table.is_raw:
                assert self.embeddings.id_stats(name) == twin.stats
                expected = torch.stack([twin.row(each).detach() for each in self.ids])
                torch.testing.assert_close(
                    self.embeddings.read_rows(name, self.ids).cpu(), expected, atol=2e-4, rtol=2e-4
                )

    def _outputs(self, batch, keys):
        return {
            feature if feature in keys else f"{feature}@{name}": twin.output(
                batch["bags"][feature], batch["weights"][feature]
            )
            for name, twin in self.twins.items()
            for feature in twin.table.feature_names
        }
