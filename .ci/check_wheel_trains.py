"""Run after check_wheel.py, with the wheel's files in `installed`: they must train its plan, and serve the result."""

import sys
from pathlib import Path

import torch

from optplan import Plan
from optplan.runtime import Batch, RowwiseAdagrad, ShardedEmbeddings
from optplan.serving import Tables

embeddings, batch = ShardedEmbeddings(Plan.load("small.json")), Batch.from_bags({"item": [[1, 2], [3]]})
optimizer, losses = RowwiseAdagrad(embeddings.parameters(), lr=0.1), []
for _ in range(10):
    loss = (embeddings(batch)["item"] - 1).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
assert losses[-1] < losses[0] / 2, losses

embeddings.publish("published", dtype="fp32")
torch.testing.assert_close(Tables("published")(batch)["item"], embeddings(batch)["item"])

files = [module.__file__ for name, module in sys.modules.items() if name.partition(".")[0] == "optplan"]
assert all(Path(file).is_relative_to(Path("installed").absolute()) for file in files), files
print("The wheel trains and serves.")
