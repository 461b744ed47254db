"""A served model gives what the sharded one does."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.modules.embedding_configs import data_type_to_dtype
from torchrec.quant import EmbeddingBagCollection as QuantizedBags

from optplan import PlanMismatch
from optplan.serving import Tables
from optplan.torchrec import serve, shard
from tests.optplan.torchrec.sharded.models import QUICK, Dlrm, WeightsApart, bags, first_rows, here, seeded, train


def train_and_serve(kind, device, folder):
    model = shard(seeded(kind), here(), learning_rate=0.1, **QUICK)
    if kind is Dlrm:
        fully_shard(model.dlrm.over_arch)
    model.sharded_tables.publish(folder, "fp32")
    served, batch = serve(kind(device), folder), kind.batch(9, 0)
    losses = [served(batch).item()]
    for step in range(2):
        train(model.train(), kind, [step])
        assert model.sharded_tables.publish(folder, "fp32") == served.served_tables.refresh() == step + 2
        with torch.no_grad():
            losses.append(model.eval()(batch).item())
        with torch.inference_mode():
            assert served(batch).item() == pytest.approx(losses[-1], rel=1e-5)
    assert len(set(losses)) == 3 and not served.training


@pytest.mark.parametrize(("kind", "device"), [(Dlrm, "meta"), (WeightsApart, "meta"), (WeightsApart, "cpu")])
def test_tables_and_dense_weights_follow_the_trainer(on_ranks, tmp_path, kind, device):
    on_ranks(2, train_and_serve, kind, device, tmp_path)


def wide_bags(device="cpu"):
    torch.manual_seed(0)
    return EmbeddingBagCollection([EmbeddingBagConfig(10, 16, name) for name in "abc"], device=torch.device(device))


@pytest.mark.parametrize("dtype", [DataType.INT8, DataType.INT4])
def test_rows_are_quantised_as_torchrec_does(tmp_path, dtype):
    unsharded = wide_bags()
    model = shard(wide_bags(), here(), **QUICK)
    model.sharded_tables.publish(tmp_path, dtype)
    observer = torch.quantization.PlaceholderObserver.with_args
    unsharded.qconfig = torch.quantization.QConfig(
        observer(dtype=torch.float), observer(dtype=data_type_to_dtype(dtype))
    )
    ours, theirs = serve(wide_bags("meta"), tmp_path)(first_rows()), QuantizedBags.from_float(unsharded)(first_rows())
    assert ours.keys() == theirs.keys() == list(Tables(tmp_path)(first_rows()))
    assert torch.equal(ours.values(), theirs.values())


def test_another_model_is_refused_and_left_as_it_was(tmp_path):
    model = shard(nn.ModuleList([bags(), nn.Linear(2, 3)]), here(), **QUICK)
    model.sharded_tables.publish(tmp_path)
    for parts, message in (
        ([bags("abcd"), nn.Linear(2, 3)], "it has no table 'd'"),
        ([bags(), nn.Linear(2, 4)], r"'1.weight' has the shape \[3, 2\], not \[4, 2\]"),
        ([bags(), nn.Linear(2, 3, bias=False)], "the model has no '1.bias'"),
    ):
        with pytest.raises(PlanMismatch, match=message):
            serve(other := nn.ModuleList(parts), tmp_path)
        assert list(other) == parts
