"""The CUDA path. All but the first test skip without a GPU."""

import random

import pytest
import torch

from optplan import Optimizer, Plan, Topology
from optplan.runtime.launch import LocalRanks
from tests.optplan.runtime.plans import SEQUENCE_TYPES, assorted_tables, place
from tests.optplan.runtime.reference import SideBySide

KERNELS = ["fused", "fused_uvm", "fused_uvm_caching"]


def cuda_plan(world_size, kernel, optimizer):
    topology, tables, rng = Topology(world_size), assorted_tables(), random.Random(0)
    kinds = [rng.choice(SEQUENCE_TYPES) for _ in tables]
    placements = [
        place(table, kind, topology, rng, None if kind == "data_parallel" else kernel)
        for table, kind in zip(tables, kinds, strict=True)
    ]
    return Plan.from_placements(topology, tables, placements, optimizer=optimizer)


def train_on(device, plan):
    run = SideBySide(plan, device=device)
    run.train(2, prefetch=True).compare_state()
    with torch.no_grad():
        run.embeddings(run.next_batch)
    run.train(2).compare_state()


@pytest.mark.parametrize("kernel", KERNELS[1:])
def test_a_plan_for_managed_memory_gives_the_right_numbers_on_cpu(kernel):
    train_on("cpu", cuda_plan(1, kernel, "rowwise_adagrad"))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("world_size", [1, 2])
def test_training_on_gpus(world_size, kernel):
    if torch.cuda.device_count() < world_size:
        pytest.skip(f"needs {world_size} GPUs")
    with LocalRanks(world_size, "cuda") as ranks:
        for optimizer in Optimizer:
            ranks.run(train_on, "cuda", cuda_plan(world_size, kernel, optimizer), timeout=300)
