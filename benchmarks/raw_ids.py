"""Times the map of raw ids beside TorchRec's managed collisions, and a step of a raw table beside an ordinary one's.

python -m benchmarks.raw_ids
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torchrec import JaggedTensor
from torchrec.modules.mc_modules import LFU_EvictionPolicy, LRU_EvictionPolicy, MCHManagedCollisionModule

from benchmarks.cache_workloads import batch_of, power_law_ids
from optplan import Constraints, Table, Topology, optimize
from optplan.runtime import LocalRanks, ShardedEmbeddings, TableSettings
from optplan.runtime.lookups.raw.directory import Directory

CAPACITY, DIM, BATCH_SIZE, POOLING = 1_000_000, 64, 8192, 8
VOCABULARY, EXPONENT = 20_000_000, 1.05
WARM_STEPS = 100  # the tables are full well before these end
POLICIES = {"lru": LRU_EvictionPolicy, "lfu": LFU_EvictionPolicy}
SPELLINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "random": lambda numbers: (numbers * 0x2545F4914F6CDD1D ^ numbers * 0x5851F42D4C957F2D >> 29) & (2**63 - 1),
    "consecutive": lambda numbers: numbers,
    "stride 1,000,003": lambda numbers: numbers * 1_000_003,
    "32 equal low bits": lambda numbers: numbers << 32 | 12345,
}

Run = Callable[[np.ndarray], object]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--parts", nargs="+", choices=["map", "strides", "step"], default=["map", "strides", "step"])
    args = parser.parse_args()
    torch.set_num_threads(1)
    if "map" in args.parts:
        compare_maps(stream_of(args.steps))
    if "strides" in args.parts:
        compare_spellings(stream_of(args.steps))
    for world_size in (1, 2) if "step" in args.parts else ():
        with LocalRanks(world_size) as ranks:
            seconds, evicted = ranks.run(time_steps, args.steps)[0]
        print(f"a step of the table alone on {world_size} rank(s), with an eviction for {evicted:.1%} of the ids")
        report(seconds, "ordinary")


def stream_of(steps: int, seed: int = 0) -> np.ndarray:
    """The popularity ranks of each step's ids, those of the warm-up first."""
    return power_law_ids(VOCABULARY, EXPONENT, (WARM_STEPS + steps, BATCH_SIZE * POOLING), np.random.default_rng(seed))


def compare_maps(stream: np.ndarray) -> None:
    """Both evict in every step. TorchRec's is warmed by a few large batches, since each call sorts all its slots."""
    ids = SPELLINGS["random"](stream)
    for evict, policy in POLICIES.items():
        theirs = MCHManagedCollisionModule(CAPACITY, torch.device("cpu"), policy(), eviction_interval=1)
        for warm in ids[:WARM_STEPS].reshape(2, -1):
            their_map(theirs, warm)
        directory = warmed_directory(ids, evict)
        before = replace(directory.stats)
        runs = {"optplan": partial(our_map, directory), "TorchRec": partial(their_map, theirs)}
        seconds = in_turns({name: (run, ids) for name, run in runs.items()})
        evicted = (directory.stats - before).evicted / ids[WARM_STEPS:].size
        print(f"the map under {evict}, with an eviction for {evicted:.1%} of the ids")
        report(seconds, "optplan")


def compare_spellings(stream: np.ndarray) -> None:
    spelled = {name: spell(stream) for name, spell in SPELLINGS.items()}
    runs = {name: (partial(our_map, warmed_directory(ids, "lru")), ids) for name, ids in spelled.items()}
    print("the map under lru, by the form of the ids")
    report(in_turns(runs), "random")


def time_steps(steps: int) -> tuple[dict[str, list[float]], float]:
    """The table is split by rows, and each rank has a batch of its own. There is no dense model.

    The ordinary table has as many rows, and gets the same ids modulo those. It also returns the part that evict.
    """
    torch.set_num_threads(1)
    topology, stream = Topology(dist.get_world_size(), device="cpu"), stream_of(steps, dist.get_rank())
    gradient, tables = torch.randn(BATCH_SIZE, DIM), []

    def step(embeddings: ShardedEmbeddings, ids: np.ndarray) -> None:
        embeddings(batch_of({"table": ids.reshape(BATCH_SIZE, POOLING)}))["table"].backward(gradient)

    def run_of(ids: np.ndarray, kind: str, evict: str | None = None) -> tuple[Run, np.ndarray]:
        table = Table("table", CAPACITY, DIM, pooling_factors=POOLING, ids=kind)
        by_rows = Constraints(sharding_types="row_wise" if topology.world_size > 1 else "table_wise")
        plan = optimize(topology, [table], batch_size=BATCH_SIZE, constraints={"*": by_rows}, solver="greedy")
        tables.append(ShardedEmbeddings(plan, 0.01, per_table={"*": TableSettings(evict=evict)}))
        for warm in ids[:WARM_STEPS]:
            step(tables[-1], warm)
        return partial(step, tables[-1]), ids

    ids = SPELLINGS["random"](stream)
    runs = {"ordinary": run_of(ids % CAPACITY, "rows")}
    runs |= {f"raw, {evict}": run_of(ids, "raw", evict) for evict in POLICIES}
    runs["raw, few new ids"] = run_of(SPELLINGS["random"](stream % (CAPACITY // 2)), "raw")
    before, seconds = tables[1].id_stats("table").evicted, in_turns(runs)
    return seconds, (tables[1].id_stats("table").evicted - before) / ids[WARM_STEPS:].size / topology.world_size


def our_map(directory: Directory, ids: np.ndarray) -> np.ndarray:
    slots, _ = directory.look_up(ids)
    directory.note_step()
    return slots


def their_map(module: MCHManagedCollisionModule, ids: np.ndarray) -> None:
    module({"table": JaggedTensor(torch.from_numpy(ids), lengths=torch.tensor([len(ids)]))})
    module.evict()


def warmed_directory(ids: np.ndarray, evict: str) -> Directory:
    directory = Directory(CAPACITY, 0, TableSettings(evict=evict))
    for warm in ids[:WARM_STEPS]:
        our_map(directory, warm)
    if not directory.stats.evicted:
        raise RuntimeError("the map is not full after its warm-up")
    return directory


def in_turns(runs: Mapping[str, tuple[Run, np.ndarray]]) -> dict[str, list[float]]:
    """Each step after the warm-up goes through every run, in a new order, since a run warms the next one's code."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for step in range(WARM_STEPS, len(next(iter(runs.values()))[1])):
        for name, (run, ids) in random.Random(step).sample(list(runs.items()), len(runs)):
            start = time.perf_counter()
            run(ids[step])
            seconds[name].append(time.perf_counter() - start)
    return seconds


def report(seconds: Mapping[str, list[float]], base: str) -> None:
    """It gives means, because a scan for the coldest rows falls into only a few of the steps."""
    for name, times in seconds.items():
        mean, ratio = statistics.mean(times), sum(times) / sum(seconds[base])
        print(f"  {name:20} {mean * 1e3:7.2f} ms {mean * 1e9 / (BATCH_SIZE * POOLING):7.1f} ns an id {ratio:6.2f}x")


if __name__ == "__main__":
    main()
