"""Our shard times equal TorchRec 1.8.0's estimates, and our memory is never below them."""

import random
from collections import defaultdict
from itertools import product

import pytest

from optplan import ComputeKernel, Optimizer, PerfModel, Placement, ShardingType, Table, Topology
from optplan.models.common.enums import Memory
from optplan.models.costs.pricing import price
from optplan.models.costs.registry import cost_model_of
from optplan.models.inputs.job import Job
from optplan.models.sharding.splits import make_shards, span_of

torchrec = pytest.importorskip("torchrec")

import torch  # noqa: E402
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder  # noqa: E402
from torchrec.distributed.planner import shard_estimators, stats, types, utils  # noqa: E402
from torchrec.distributed.planner.enumerators import get_partition_by_type  # noqa: E402
from torchrec.distributed.quant_embeddingbag import QuantEmbeddingBagCollectionSharder  # noqa: E402
from torchrec.distributed.types import CacheParams  # noqa: E402

COMPONENTS = ("fwd_compute", "fwd_comms", "bwd_comms", "bwd_compute")
OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "rowwise_adagrad": torchrec.optim.RowWiseAdagrad,
    "adam": torch.optim.Adam,
}
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "int8": torch.uint8}
MODULES = {name: torch.nn.Module() for name in "ab"}
CUDA_ONLY = (ComputeKernel.FUSED_UVM, ComputeKernel.FUSED_UVM_CACHING, ComputeKernel.KEY_VALUE)  # in TorchRec


class EachComponent(PerfModel):
    def phases(self, shard):
        return {component: getattr(shard, component) for component in COMPONENTS}


def runs(sharding_type, kernel, device):
    if device == "cpu" and kernel in CUDA_ONLY:
        return False
    return kernel is ComputeKernel.QUANT or (kernel is ComputeKernel.DENSE) == (sharding_type == "data_parallel")


COMBINATIONS = [case for case in product(ShardingType, ComputeKernel, ["cuda", "cpu"]) if runs(*case)]


def random_topology(rng, device):
    local, pod_size, pods = rng.choice([1, 2, 4, 8]), rng.choice([1, 1, 2]), rng.choice([1, 2, 3])
    links = ("hbm", "ddr", "ssd", "host_link", "intra_host", "inter_host")
    bandwidths = {f"{link}_bandwidth": 10 ** rng.uniform(9, 12.5) for link in links}
    size = local * pod_size * pods
    return Topology(size, local_world_size=local, pod_size=pod_size, device=device, warn=False, **bandwidths)


def random_table(rng, name, sharding_type, inference):
    features = range(rng.randint(1, 3))
    can_be_sequence = sharding_type in ("table_wise", "column_wise", "row_wise", "data_parallel")
    pooling = rng.choice(["sum", "mean", "none"] if can_be_sequence else ["sum", "mean"])
    return Table(
        name,
        rows=rng.choice([3, 1000, rng.randint(1, 10**8)]),
        dim=rng.choice([4, 16, 48, 64, 96, 128, 256, 1024]),
        pooling_factors=[rng.choice([rng.random(), 1, rng.uniform(1, 200)]) for _ in features],
        num_poolings=rng.choice([None, [rng.uniform(0.5, 20) for _ in features]]),
        batch_sizes=rng.choice([None, [rng.randint(1, 8192) for _ in features]]),
        pooling=pooling,
        dtype=rng.choice(["fp16", "int8"] if inference else ["fp32", "fp16"]),
        weighted=pooling != "none" and rng.random() < 0.4,
        module=rng.choice(list(MODULES)),
    )


def random_placement(rng, table, sharding_type, kernel, topology):
    span = span_of(sharding_type, topology)
    pieces = rng.choice([n for n in (1, 2, 3, 4) if table.dim % (4 * n) == 0]) if sharding_type.splits_columns else 1
    first_ranks = [rng.randrange(0, topology.world_size, span) for _ in range(pieces)]
    shards = make_shards(table, sharding_type, topology, first_ranks)
    return Placement(table.name, sharding_type, kernel, shards, rng.uniform(0.01, 0.9))


def their_topology(topology):
    return types.Topology(
        world_size=topology.world_size,
        local_world_size=topology.local_world_size,
        pod_size=topology.pod_size,
        compute_device=topology.device.value,
        hbm_mem_bw=topology.hbm_bandwidth / 1000,
        ddr_mem_bw=topology.ddr_bandwidth / 1000,
        ssd_mem_bw=topology.ssd_bandwidth / 1000,
        hbm_to_ddr_mem_bw=topology.host_link_bandwidth / 1000,
        intra_host_bw=topology.intra_host_bandwidth / 1000,
        inter_host_bw=topology.inter_host_bandwidth / 1000,
    )


def their_estimate(job, placement):
    table = job.table(placement.table)
    weight = torch.empty(table.rows, table.dim, dtype=DTYPES[table.dtype], device="meta")
    weight._optimizer_classes = [OPTIMIZERS[job.optimizer]]
    option = types.ShardingOption(
        name=table.name,
        tensor=weight,
        module=(table.module, MODULES[table.module]),
        input_lengths=list(table.pooling_factors),
        batch_size=job.batch_size,
        sharding_type=placement.sharding_type.value,
        partition_by=get_partition_by_type(placement.sharding_type.value),
        compute_kernel=placement.compute_kernel.value,
        shards=[types.Shard(list(shard.size), list(shard.offset), rank=shard.rank) for shard in placement.shards],
        cache_params=CacheParams(load_factor=placement.cache_load_factor),
        is_pooled=not table.is_sequence,
    )
    traffic = types.ParameterConstraints(
        num_poolings=list(table.num_poolings), batch_sizes=list(table.batch_sizes or ()), is_weighted=table.weighted
    )
    sharder = QuantEmbeddingBagCollectionSharder() if job.inference else EmbeddingBagCollectionSharder()
    for estimator in (shard_estimators.EmbeddingPerfEstimator, shard_estimators.EmbeddingStorageEstimator):
        estimator(their_topology(job.topology), {table.name: traffic}, is_inference=job.inference).estimate(
            [option], {option.module_type_key: utils.build_sharder_data(sharder)}
        )
    return option


def per_rank(option, world_size, amount_of):
    amounts = [0] * world_size
    for shard in option.shards:
        amounts[shard.rank] += amount_of(shard)
    return amounts


@pytest.mark.parametrize(("sharding_type", "kernel", "device"), COMBINATIONS)
def test_times_agree_and_memory_is_never_lower(sharding_type, kernel, device):
    rng = random.Random(f"{sharding_type} {kernel} {device}")
    inference = kernel is ComputeKernel.QUANT
    for _ in range(25):
        topology, table = random_topology(rng, device), random_table(rng, "t", sharding_type, inference)
        settings = {"batch_size": rng.randint(1, 8192), "optimizer": rng.choice(list(Optimizer))}
        job = Job(topology, [table], inference=inference, perf_model=EachComponent(), cost_model="torchrec", **settings)
        placement = random_placement(rng, table, sharding_type, kernel, topology)
        ours, theirs = price(cost_model_of(job), [placement]), their_estimate(job, placement)

        times = defaultdict(lambda n=topology.world_size: [0] * n, {phase.name: phase.rank_ms for phase in ours.phases})
        for component in COMPONENTS:
            expected = per_rank(theirs, topology.world_size, lambda shard, c=component: getattr(shard.perf, c))
            assert times[component] == pytest.approx(expected, rel=1e-6), (component, job, placement)
        for memory in Memory:
            floor = per_rank(theirs, topology.world_size, lambda shard, m=memory: getattr(shard.storage, m))
            shortfall = max(least - used for least, used in zip(floor, ours.used[memory], strict=True))
            assert shortfall <= 0, (memory, job, placement)


@pytest.mark.parametrize("seed", range(10))
def test_the_critical_path_of_a_mixed_plan_is_the_one_torchrec_prints(seed):
    rng = random.Random(seed)
    topology = random_topology(rng, "cuda")
    shapes = rng.choices([case[:2] for case in COMBINATIONS if case[1] is not ComputeKernel.QUANT], k=20)
    tables = [random_table(rng, f"t{index}", shape[0], inference=False) for index, shape in enumerate(shapes)]
    placements = [random_placement(rng, table, *shape, topology) for table, shape in zip(tables, shapes, strict=True)]
    job = Job(topology, tables, cost_model="torchrec")

    theirs = stats._calculate_critical_path([their_estimate(job, placement) for placement in placements])

    assert price(cost_model_of(job), placements).critical_path_ms == pytest.approx(theirs.total(), rel=1e-6)
