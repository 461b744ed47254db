"""The table shapes of published benchmarks."""

from typing import NamedTuple

from optplan.models.inputs.table import Table


class Group(NamedTuple):
    """Identical tables. `ids` has the ids in a sample for each of a table's features."""

    tables: int
    rows: int
    dim: int
    ids: tuple[int, ...] = (1,)


Workload = tuple[Group, ...]


def tables_of(workload: Workload) -> list[Table]:
    groups = [group for group in workload for _ in range(group.tables)]
    return [Table(f"t{index}", group.rows, group.dim, pooling_factors=group.ids) for index, group in enumerate(groups)]


# The 26 categorical features of Criteo's 1 TB click logs: distinct values, and ids in a sample in MLPerf's multi-hot
# version. MLPerf's DLRM-DCNv2 caps each table at 40 million rows. Sources: facebookresearch/dlrm, torchrec_dlrm
# (MIT), and the dcnv2 set of the HugeCTR benchmark below.
_CRITEO = (
    (227_605_432, 3), (39_060, 2), (17_295, 1), (7_424, 2), (20_265, 6), (3, 1), (7_122, 1), (1_543, 1), (63, 1),
    (130_229_467, 7), (3_067_956, 3), (405_282, 8), (10, 1), (2_209, 6), (11_938, 9), (155, 5), (4, 1), (976, 1),
    (14, 1), (292_775_614, 12), (40_790_948, 100), (187_188_510, 27), (590_152, 10), (12_973, 3), (108, 1), (36, 1),
)  # fmt: skip
MLPERF_DLRM = tuple(Group(1, min(rows, 40_000_000), 128, (ids,)) for rows, ids in _CRITEO)
CRITEO_1TB = tuple(Group(1, rows, 128) for rows, _ in _CRITEO)

# Source: NVIDIA-Merlin/HugeCTR, benchmarks/embedding_collection/benchmark.sh (Apache-2.0), the sets
# 7table_470B_hotness20 and 180table_130B_hotness80. The second has 177 tables.
HUGECTR_7 = (
    Group(1, 10_000_000, 256, (80,)),
    Group(1, 400_000_000, 64, (20,)),
    Group(1, 1_000_000_000, 128, (20,)),
    Group(1, 5_000_000_000, 32, (40,)),
    Group(1, 1_000_000_000, 128),
    Group(1, 10_000_000, 64),
    Group(1, 10_000_000, 128),
)
HUGECTR_180 = (
    Group(5, 10_000, 128, (100,)),
    Group(5, 4_000_000, 128, (50,)),
    Group(5, 4_000_000, 128, (30,)),
    Group(5, 50_000_000, 128, (50,)),
    Group(20, 1_000, 128, (50,)),
    Group(30, 10_000, 128, (30,)),
    Group(10, 5_000_000, 128, (20,)),
    Group(20, 4_000_000, 128, (20,)),
    Group(10, 10, 128, (100,)),
    Group(10, 1_000, 128, (10,)),
    Group(10, 10_000, 128, (100,)),
    Group(5, 100_000, 128, (100,)),
    Group(40, 4_000_000, 128, (200,)),
    Group(1, 50_000_000, 128, (100,)),
    Group(1, 500_000_000, 128, (100,)),
)

# Source: NVIDIA-Merlin/distributed-embeddings, examples/benchmarks/synthetic_models/config_v3.py (Apache-2.0).
NVIDIA_TINY = (
    Group(1, 10_000, 8, (1, 10)),
    Group(1, 1_000_000, 16, (1, 10)),
    Group(1, 25_000_000, 16, (1, 10)),
    Group(1, 25_000_000, 16),
    Group(16, 10, 8),
    Group(10, 1_000, 8),
    Group(4, 10_000, 8),
    Group(2, 100_000, 16),
    Group(19, 1_000_000, 16),
)
NVIDIA_SMALL = (
    Group(5, 10_000, 16, (1, 30)),
    Group(3, 4_000_000, 32, (1, 30)),
    Group(1, 50_000_000, 32, (1, 30)),
    Group(1, 50_000_000, 32),
    Group(30, 10, 16),
    Group(30, 1_000, 16),
    Group(5, 10_000, 16),
    Group(5, 100_000, 32),
    Group(27, 4_000_000, 32),
)
NVIDIA_MEDIUM = (
    Group(20, 100_000, 64, (1, 50)),
    Group(5, 10_000_000, 64, (1, 50)),
    Group(1, 100_000_000, 128, (1, 50)),
    Group(1, 100_000_000, 128),
    Group(80, 10, 32),
    Group(60, 1_000, 32),
    Group(80, 100_000, 64),
    Group(24, 200_000, 64),
    Group(40, 10_000_000, 64),
)
