"""The runtime communicates as the planner priced it."""

import gc
import sys
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from optplan import Plan, ShardingType, Table, Topology
from optplan.runtime import Batch, ShardedEmbeddings
from optplan.runtime.comm import all_reduce
from optplan.runtime.comm.buffers import Buffers
from optplan.runtime.comm.ranks import Ranks
from optplan.runtime.comm.replicas import Replicas
from optplan.runtime.comm.watchdog import Watchdog
from optplan.runtime.inputs import input_dist
from optplan.runtime.lookups.base import Context
from optplan.runtime.lookups.kernels import make_lookup
from optplan.runtime.lookups.optimizers import OptimizerSettings
from optplan.runtime.routing.routing import Routing
from optplan.runtime.step import messages
from optplan.runtime.step.kept import KeptGradients
from optplan.runtime.step.runner import StepRunner
from optplan.runtime.step.step import Step
from optplan.runtime.synthetic import random_batch
from tests.optplan.runtime.plans import assorted_tables, even_plan, four_types, plan_of, topology_of
from tests.optplan.runtime.reference import SideBySide, this_rank
from tests.optplan.runtime.traffic import distributed_calls, exchanges_by

BAGS = 5
VECTORS = BAGS * 8 * 4  # the bytes of one feature for one rank
TABLE = Table("t", 12, 8)


def step(embeddings):
    outputs = embeddings(Batch.from_bags({name: [[1, 9]] * BAGS for name in embeddings.plan}, weights={}))
    sum(output.sum() for output in outputs.values()).backward()


def exchanges_of_a_step(plan, module):
    embeddings = ShardedEmbeddings(plan, 0.01)
    with exchanges_by(sys.modules[module]) as exchanges:
        step(embeddings)
    return exchanges


@pytest.fixture
def sent(on_ranks):
    """The bytes that each rank sends to each, in each of a module's exchanges, on two hosts of two ranks."""

    def run(module, *choices, topology=None):
        plan = even_plan(topology or topology_of(4), choices)
        return np.array(on_ranks(plan.job.topology.world_size, exchanges_of_a_step, plan, module.__name__)).swapaxes(
            0, 1
        )

    return run


def test_whole_vectors_go_once_between_holder_and_consumer(sent):
    forward, backward = sent(messages, (TABLE, "column_wise", [1, 2])) / (VECTORS / 2)
    assert forward.tolist() == backward.T.tolist() == [[0, 0, 0, 0], [1, 0, 1, 1], [1, 1, 0, 1], [0, 0, 0, 0]]


@pytest.mark.parametrize(("sharding_type", "hosts"), [("table_row_wise", 1), ("grid_shard", 1), ("row_wise", 2)])
def test_each_host_sends_one_sum_from_the_rank_with_the_consumers_local_index(sent, sharding_type, hosts):
    to_relays, to_consumers, from_consumers, from_relays = sent(messages, (TABLE, sharding_type, [0])) / VECTORS
    holds = (np.arange(4) < 2 * hosts)[:, None]
    assert (to_relays == holds * [[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1], [0, 0, 1, 0]]).all()
    assert (to_consumers == holds * [[0, 1, 1, 0], [1, 0, 0, 1], [1, 0, 0, 1], [0, 1, 1, 0]]).all()
    assert (from_consumers == to_consumers.T).all() and (from_relays == to_relays.T).all()


@pytest.mark.parametrize("sharding_type", [kind for kind in ShardingType if kind != "data_parallel"])
def test_the_bytes_between_hosts_are_those_of_the_plan(on_ranks, sharding_type):
    """Ids are spread evenly over the rows, and the dims need padding."""
    tables = [Table("odd", 8, 6, pooling_factors=8, weighted=True), Table("t", 8, 16, pooling_factors=8)]
    first_ranks = {"column_wise": [1, 2], "table_column_wise": [2, 3], "grid_shard": [0, 2]}.get(sharding_type, [0])
    choices = [(tables[0], sharding_type, first_ranks[:1]), (tables[1], sharding_type, first_ranks)]
    plan = even_plan(topology_of(4), [*choices, (Table("copied", 8, 8), "data_parallel", [0])])
    assert on_ranks(4, bytes_to_other_hosts, plan) == list(plan.network_bytes)


@pytest.mark.parametrize("wire", ["fp32", "bf16"])
@pytest.mark.parametrize("sharding_type", ["column_wise", "row_wise", "grid_shard"])
def test_so_are_those_of_distinct_rows_and_a_narrow_wire(on_ranks, sharding_type, wire):
    """Every rank asks for all rows, as the model expects of so many ids."""
    tables = [Table(name, 8, 16, pooling_factors=factor) for name, factor in (("rows", 1000), ("t", 8))]
    first_ranks = {"column_wise": [1, 2], "grid_shard": [0, 2]}.get(sharding_type, [0])
    choices = [(table, sharding_type, first_ranks) for table in tables]
    plan = even_plan(topology_of(4), [*choices, (Table("copied", 8, 8), "data_parallel", [0])], ["rows"], wire=wire)
    assert on_ranks(4, bytes_to_other_hosts, plan) == list(plan.network_bytes)


def bytes_to_other_hosts(plan):
    embeddings = ShardedEmbeddings(plan, 0.01)
    with exchanges_by(input_dist) as ids, exchanges_by(messages) as vectors, exchanges_by(all_reduce) as sums:
        outputs = embeddings(Batch.from_bags({name: [list(range(8))] * 8 for name in plan}, weights={}))
        sum(output.sum() for output in outputs.values()).backward()
    return np.sum([*ids[1:], *vectors, *sums], axis=0)[np.arange(4) // 2 != this_rank() // 2].sum()


def test_each_column_shard_gets_its_ids_lengths_and_weights(sent):
    headers, ids = sent(input_dist, (Table("t", 12, 12, weighted=True), "column_wise", [1, 1, 2]))
    assert ids[0].tolist() == [0, 2 * 4 * (BAGS + 4 * BAGS), 4 * (BAGS + 4 * BAGS), 0]
    assert headers[0].tolist() == [4, 4 * 4, 4 * 3, 4]


def test_each_id_goes_to_the_holder_of_its_row_and_lengths_to_all(sent):
    assert sent(input_dist, (TABLE, "row_wise", [0]))[1][0].tolist() == [0, 4 * BAGS, 4 * BAGS, 4 * 2 * BAGS]


@pytest.mark.parametrize(("hosts", "per_host"), [(2, 2), (4, 2), (2, 4)])
def test_the_all_reduce_loads_every_link_between_hosts_alike(sent, hosts, per_host):
    topology, host = (
        Topology(hosts * per_host, local_world_size=per_host, device="cpu"),
        np.arange(hosts).repeat(per_host),
    )
    total = sent(all_reduce, (TABLE, "data_parallel", [0]), topology=topology).sum(0)
    assert ((total * (host[:, None] != host)).sum(1) == 2 * (hosts - 1) / hosts * 12 * 8 * 4 / per_host).all()


def count_calls(plan):
    run = SideBySide(plan).train(1, prefetch=True)
    run.embeddings.flush()  # waits for the prefetch
    batch, take = random_batch(plan.job.tables, 8), Buffers.take
    dirty = patch.object(Buffers, "take", lambda *args: take(*args).fill_(torch.nan))  # as new memory may be
    with distributed_calls() as calls, dirty:
        outputs = run.embeddings(run.next_batch)
        run.embeddings.prefetch(batch)
        torch.autograd.backward(list(outputs.values()), [torch.zeros_like(output) for output in outputs.values()])
        run.embeddings.flush()
    return calls


@pytest.mark.parametrize(
    ("world_size", "per_host", "calls"), [(2, 2, 7), (4, 1, 7), (4, 2, 11), (8, 4, 11), (8, 2, 12)]
)
def test_a_step_with_four_sharding_types_and_a_prefetch_makes_at_most_12_calls(on_ranks, world_size, per_host, calls):
    for found in on_ranks(world_size, count_calls, four_types(world_size, per_host)):
        assert len(found) == calls and set(found) <= {"all_to_all_single", "all_reduce"}, found


SENDING_LESS = {"distinct": ["column_wise", "row_wise"], "wire": "fp16"}


@pytest.mark.parametrize(("world_size", "replicas", "calls"), [(4, 1, 11), (4, 2, 13), (8, 4, 13), (8, 2, 17)])
def test_sending_less_adds_calls_only_for_replicas(on_ranks, world_size, replicas, calls):
    plan = four_types(world_size, replicas=replicas, **SENDING_LESS)
    assert max(map(len, on_ranks(world_size, count_calls, plan))) <= calls


def test_more_modules_and_kinds_of_table_make_no_more_calls(on_ranks):
    assert max(map(len, on_ranks(4, count_calls, plan_of(4, assorted_tables(), seed=3, optimizer="adam")))) <= 12


def train_with_hosts_of(plan, per_host):
    topology = Topology(plan.job.topology.world_size, local_world_size=per_host, device="cpu")
    SideBySide(Plan.from_placements(topology, plan.job.tables, plan.placements), variable=True).train(2).compare_state()


@pytest.mark.parametrize(("sharding_type", "per_host"), [("row_wise", 2), ("row_wise", 4), ("data_parallel", 2)])
def test_sums_over_several_hosts_are_right(on_ranks, sharding_type, per_host):
    on_ranks(8, train_with_hosts_of, plan_of(8, assorted_tables()[:6], sharding_type), per_host)


def python_calls_of_a_step(world_size, **options):
    """Runs rank 0 of a large job, whose peers all send what it sends to itself."""

    def echo(self, incoming, outgoing, received, sent):
        incoming.zero_()
        if sent[0] and not incoming.is_floating_point():  # the headers
            incoming.copy_(outgoing[: sent[0]].repeat(world_size))
        return FINISHED

    plan, ranks, count = four_types(world_size, 8, **options), Ranks(), [0]
    ranks.size = world_size
    routing = Routing(plan, 0)
    context = Context(torch.device("cpu"))
    lookups = {kind: make_lookup(kind.kernel, routing.shards_of(kind), context) for kind in routing.held}
    replicas = Replicas(ranks, ranks, Ranks())
    runner = StepRunner(routing, lookups, {}, replicas, replicas, context, dict.fromkeys(plan, 0), Watchdog(ranks, ""))
    with patch.object(Ranks, "start_all_to_all", echo):
        for size in (2, 3):  # the second has new sizes, and so a new layout
            batch, count[0] = Batch.from_bags(dict.fromkeys(plan, [[]] * size)), 0
            gc.collect()  # or the finalizers of other tests' garbage would count
            sys.setprofile(lambda *_: count.__setitem__(0, count[0] + 1))
            try:
                step = Step(runner, runner.input_dist.distribute(batch)[0], None)
                kept = KeptGradients(runner)
                kept.add(step.backward(step.forward({})), plan)
                kept.apply(dict.fromkeys(plan, OptimizerSettings(plan.job.optimizer, 0.01)))
            finally:
                sys.setprofile(None)
    return count[0]


FINISHED = SimpleNamespace(is_completed=lambda: True, wait=lambda: True)


@pytest.mark.parametrize("options", [{}, SENDING_LESS])
def test_python_does_hardly_more_for_a_step_on_256_ranks_than_on_32(options):
    assert python_calls_of_a_step(256, **options) <= 1.1 * python_calls_of_a_step(32, **options)


MIXED = [
    (Table(f"t{index}", 10, 8, module=module), kind, [rank])
    for index, (module, kind, rank) in enumerate(
        [
            ("m", "table_wise", 0),
            ("m", "table_wise", 1),
            ("m", "row_wise", 0),
            ("n", "row_wise", 0),
            ("n", "data_parallel", 0),
        ]
    )
]


def time_a_step(plan):
    embeddings = ShardedEmbeddings(plan, 0.01)
    with embeddings.timed() as timer:
        step(embeddings)
    seconds = dict(timer.seconds)
    step(embeddings)
    assert timer.seconds == seconds and "forward comms (n, row_wise)" in seconds
    return {str(key.merged()) for key, value in seconds.items() if value > 0}


def test_the_timer_names_the_phases_of_the_plan(on_ranks):
    plan = even_plan(topology_of(2), MIXED)
    names = {"input dist", *(phase.name for phase in plan.phases)}
    assert on_ranks(2, time_a_step, plan) == [names] * 2


def test_it_names_the_averaging_too(on_ranks):
    plan = even_plan(topology_of(4), MIXED[:4], replicas=2, distinct=["t1", "t2"])
    assert on_ranks(4, time_a_step, plan) == [{phase.name for phase in plan.phases}] * 4


def train_phase_by_phase(plan):
    run = SideBySide(plan)
    with run.embeddings.timed():
        run.train(2).compare_state()


def test_timed_steps_have_the_same_numbers(on_ranks):
    on_ranks(4, train_phase_by_phase, plan_of(4, assorted_tables(), seed=2))


def count_lookups(plan):
    return len(ShardedEmbeddings(plan, 0.01).lookups)


def test_shards_of_all_types_widths_and_modules_share_a_tbe(on_ranks):
    tables = [Table(f"t{i}", 50, 8 + 4 * i, pooling=["sum", "mean"][i % 2], module=f"m{i % 3}") for i in range(12)]
    kinds = [kind for kind in ShardingType if kind != "data_parallel"] * 2
    placements = [plan_of(2, [table], kind)[table.name] for table, kind in zip(tables, kinds, strict=True)]
    assert on_ranks(2, count_lookups, Plan.from_placements(topology_of(2), tables, placements)) == [1, 1]


def test_tables_that_declare_very_different_batch_sizes_are_not_padded_to_one():
    tables = [Table(f"t{size}", 50, 8, batch_sizes=size) for size in (8, 9, 4096)]
    assert count_lookups(plan_of(1, tables, "table_wise")) == 2
