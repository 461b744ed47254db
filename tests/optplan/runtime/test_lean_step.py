"""What a step costs in torch operations and in memory."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from optplan import Table
from optplan.measure.peak import peak_growth
from optplan.runtime import ShardedEmbeddings
from optplan.runtime.synthetic import random_batch
from tests.optplan.runtime.plans import even_plan, four_types, topology_of
from tests.optplan.runtime.pretend_device import pretend_device
from tests.optplan.runtime.test_pretend_device import on_gpu


class Operations(TorchDispatchMode):
    """Counts all but views and allocations, which launch no kernel."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view and "empty" not in operation.__name__:
            self.counts[operation.overloadpacket.__name__] += 1
        return operation(*args, **(kwargs or {}))


def operations_of_steps(plan, batch_sizes):
    with pretend_device():
        embeddings, found = ShardedEmbeddings(plan, 0.1), []
        for seed, size in enumerate(batch_sizes):
            batch = on_gpu(random_batch(plan.job.tables, size, seed=seed))
            with Operations() as operations:
                outputs = list(embeddings(batch).values())
                torch.autograd.backward(outputs, [output.detach() for output in outputs])
            found.append(operations.counts - Counter(clone=len(outputs)))  # the pretend device copies each gradient
    return found


@pytest.mark.parametrize("world_size", [2, 4])
def test_a_step_with_four_sharding_types_has_at_most_100_operations_on_a_gpu(on_ranks, world_size):
    for _, counts in on_ranks(world_size, operations_of_steps, four_types(world_size), [8, 8]):
        assert counts.total() <= 100, counts


def test_the_indices_for_a_batch_size_are_built_once(on_ranks):
    for steps in on_ranks(4, operations_of_steps, four_types(4, wire="fp16"), [8, 5, 8, 5]):
        assert [counts["remainder"] > 0 for counts in steps] == [True, True, False, False]


def peak_over_outputs(plan, batch_size):
    embeddings = ShardedEmbeddings(plan, 0.1, weights=dict.fromkeys(plan, torch.zeros(1, 1).expand(1000, 128)))

    def step(batch):
        outputs = embeddings(batch)
        sum(output.sum() for output in outputs.values()).backward()

    step(random_batch(plan.job.tables, 8))
    batches = [random_batch(plan.job.tables, batch_size, seed=seed) for seed in range(2)]
    return peak_growth(lambda: [step(batch) for batch in batches]) / 2**26


@pytest.mark.parametrize("pooling", ["mean", "none"])
@pytest.mark.parametrize("sharding_type", ["table_wise", "column_wise"])
def test_a_step_takes_at_most_three_times_its_64_mib_of_outputs(on_fresh_ranks, sharding_type, pooling):
    tables = [Table(f"t{index}", 1000, 128, pooling=pooling) for index in range(8)]
    choices = [(t, sharding_type, [i % 2] if sharding_type == "table_wise" else [0, 1]) for i, t in enumerate(tables)]
    for ratio in on_fresh_ranks(2, peak_over_outputs, even_plan(topology_of(2), choices), 2**14):
        assert 2 < ratio <= 3
