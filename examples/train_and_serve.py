"""Trains a TorchRec model on two ranks, while this process serves it: `python examples/train_and_serve.py`

The two sides share only a folder. In production they are separate jobs, and the folder is on a shared file system.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

from optplan import Topology
from optplan.torchrec import profile_batches, serve, shard

ROWS, DIM = {"user": 50_000, "item": 500}, 16
RANKS, BATCH_SIZE, VERSIONS, STEPS_PER_VERSION = 2, 128, 10, 10


class Clicks(nn.Module):
    """It starts on the meta device, so neither side ever has the tables in FP32 in one process."""

    def __init__(self) -> None:
        super().__init__()
        configs = [EmbeddingBagConfig(rows, DIM, name) for name, rows in ROWS.items()]
        self.tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
        self.top = nn.Sequential(nn.Linear(len(ROWS) * DIM, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        return self.top(self.tables(features).values()).squeeze(1)


def batch_of(samples: int, seed: int) -> tuple[KeyedJaggedTensor, Tensor]:
    """Clicks depend on the item, so the loss falls only if the tables learn."""
    generator = torch.Generator().manual_seed(seed)
    ids = {name: torch.randint(rows, [samples], generator=generator) for name, rows in ROWS.items()}
    clicks = torch.bernoulli(torch.sigmoid(5 * ids["item"].sin()), generator=generator)
    lengths = torch.ones(len(ids) * samples, dtype=torch.int32)
    return KeyedJaggedTensor(list(ids), torch.cat(list(ids.values())), lengths=lengths), clicks


def loss_of(model: nn.Module, samples: int, seed: int) -> Tensor:
    features, clicks = batch_of(samples, seed)
    return nn.functional.binary_cross_entropy_with_logits(model(features), clicks)


def train(folder: Path) -> None:
    dist.init_process_group("gloo")
    model, topology = Clicks(), Topology(RANKS, device="cpu")
    profile = profile_batches(model, (batch_of(BATCH_SIZE, seed)[0] for seed in range(10)))
    model = shard(model, topology, batch_size=BATCH_SIZE, optimizer="adagrad", profile=profile, time_limit=1)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.01)
    for step in range(VERSIONS * STEPS_PER_VERSION):
        optimizer.zero_grad()
        loss_of(model, BATCH_SIZE, seed=1 + RANKS * step + dist.get_rank()).backward()
        optimizer.step()
        if step % STEPS_PER_VERSION == 0:
            model.sharded_tables.publish(folder, dtype="int8")
            time.sleep(0.2)  # which stands for the minutes between real versions
    dist.destroy_process_group()


def serve_while_training(folder: Path) -> None:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    with subprocess.Popen([*torchrun, f"--nproc-per-node={RANKS}", __file__, folder]) as trainer:
        model, shown = None, 0
        while shown < VERSIONS and not trainer.poll():
            time.sleep(0.05)
            if model is None and any(folder.glob("version-*")):
                model = serve(Clicks(), folder, version=1)
            elif model is not None:
                model.served_tables.refresh()
            if model is not None and model.served_tables.version > shown:
                shown = model.served_tables.version
                print(f"version {shown:2}: served loss {loss_of(model, 4096, seed=0):.3f}", flush=True)
    if trainer.returncode:
        sys.exit("the trainer failed")
    subprocess.run([sys.executable, "-m", "optplan", "show", folder], check=True)


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            serve_while_training(Path(temporary))
