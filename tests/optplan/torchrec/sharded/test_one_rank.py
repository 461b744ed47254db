"""What `shard` returns, takes from the model and refuses. None of it needs a process group."""

from unittest import mock

import pytest

pytest.importorskip("torchrec")

import torch
import torchrec
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import comm_ops
from torchrec.distributed.planner import Topology as TorchRecTopology
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.optim import apply_optimizer_in_backward

from optplan import InvalidInput, PlanMismatch, Table, Topology, optimize
from optplan.runtime import TableSettings
from optplan.runtime.step.step import Step
from optplan.torchrec import load_checkpoint, profile_batches, save_checkpoint, shard
from tests.optplan.torchrec.sharded.models import QUICK, Dlrm, Several, here, seeded, whole_weights
from tests.optplan.torchrec.test_training import ManagedCollision


def bags(names="abc", device="cpu", **config):
    torch.manual_seed(0)
    return EmbeddingBagCollection(
        [EmbeddingBagConfig(10, 4, name, **config) for name in names], device=torch.device(device)
    )


def changes(model):
    """How far one step with a gradient of one moves row 0 of each table."""
    before = whole_weights(model)
    model(KeyedJaggedTensor(list("abc"), torch.zeros(3).long(), lengths=torch.ones(3).int())).values().sum().backward()
    return [(before[key] - after)[0, 0].item() for key, after in whole_weights(model).items()]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_outputs_are_torchrecs(mode):
    unsharded, features = seeded(Several), Several.batch(0, 0)
    model = shard(seeded(Several), here(), profile=profile_batches(unsharded, [features]), **QUICK)

    with mode(), pytest.warns(UserWarning, match="ignores this batch's weights"):
        pooled, sequences = model.bags(features), model.sequences(features)

    expected = unsharded.bags(features)
    assert model.alias is model.bags and type(pooled) is torchrec.KeyedTensor
    assert (pooled.keys(), pooled.length_per_key()) == (expected.keys(), expected.length_per_key())
    torch.testing.assert_close(pooled.values(), expected.values())
    torch.testing.assert_close(pooled["a@item"], expected["a@item"])
    assert list(sequences) == list(unsharded.sequences(features))
    for key, each in unsharded.sequences(features).items():
        for part in ("values", "lengths", "offsets", "weights"):
            torch.testing.assert_close(getattr(sequences[key], part)(), getattr(each, part)())
    assert [name for name, _ in model.named_parameters()] == ["top.weight", "top.bias"]
    assert model.bags.embedding_bag_configs()[1].name == model.sequences.embedding_configs()[0].name == "item"


def test_a_keyed_tensor_holds_the_very_memory_that_the_step_filled():
    model, made = shard(seeded(Several), here(), **QUICK), []

    def forward(step, training, run=Step.forward):
        made.extend(run(step, training))
        return made

    with mock.patch.object(Step, "forward", forward):
        pooled = model.bags(Several.batch(0, 0))

    assert [tensor.data_ptr() for tensor in made] == [pooled.values().data_ptr()]


@pytest.mark.parametrize("need_indices", [False, True])
def test_deduplicated_bags_are_expanded(need_indices):
    inverse = ["a", "b"], torch.tensor([[1, 0, 1], [0, 0, 0]])
    features = KeyedJaggedTensor(
        ["a", "b"],
        torch.tensor([3, 4, 5, 6]),
        lengths=torch.tensor([1, 2, 1]),
        stride_per_key_per_rank=[[2], [1]],
        inverse_indices=inverse,
    )
    configs = [torchrec.EmbeddingConfig(10, 4, name) for name in "ab"]
    unsharded = torchrec.EmbeddingCollection(configs, need_indices=need_indices)

    found = shard(unsharded, here(), **QUICK)(features)["a"]

    assert found.lengths().tolist() == [2, 1, 2]
    assert not need_indices or found.weights().tolist() == [4, 5, 3, 4, 5]
    torch.testing.assert_close(found.values(), unsharded.embeddings["a"].weight[[4, 5, 3, 4, 5]])
    torch.testing.assert_close(shard(bags("ab"), here(), **QUICK)(features).values(), bags("ab")(features).values())


def test_training_follows_the_models_marks_unless_an_argument_says_otherwise():
    def marked():
        model = bags()
        apply_optimizer_in_backward(torch.optim.SGD, model.embedding_bags["a"].parameters(), {"lr": 0.5})
        model.embedding_bags["c"].requires_grad_(False)
        return model

    per_table = {"a": TableSettings(frozen=True), "[bc]": TableSettings(learning_rate=2, frozen=False)}
    plain = shard(bags(), TorchRecTopology(1, "cpu"), **QUICK)

    assert changes(plain) == pytest.approx([0.01] * 3, abs=1e-6)
    assert changes(shard(marked(), here(), **QUICK)) == pytest.approx([0.5, 0.01, 0], abs=1e-6)
    assert changes(shard(marked(), here(), learning_rate=1, **QUICK)) == pytest.approx([1, 1, 0])
    assert changes(shard(marked(), here(), per_table=per_table, **QUICK)) == pytest.approx([0, 2, 2])
    plain.sharded_tables.learning_rate = 3
    assert changes(plain) == pytest.approx([3] * 3)


def test_a_plan_needs_only_the_tables_names_and_sizes():
    plan = optimize(here(), [Table(name, 10, 4, feature_names=f"old_{name}") for name in "abc"], **QUICK)

    assert shard(bags(), plan).sharded_tables.plan.job.optimizer == "rowwise_adagrad"
    assert changes(shard(bags(), plan, optimizer="sgd", learning_rate=0.5)) == pytest.approx([0.5] * 3)
    with pytest.raises(PlanMismatch, match="'d' is not in the plan; 'c' is not in the model"):
        shard(bags("abd"), plan)
    with pytest.raises(InvalidInput, match="time_limit is for planning"):
        shard(bags(), plan, time_limit=1)


def test_a_dense_part_on_the_meta_device_is_started():
    model = seeded(Dlrm, "meta")
    model.scale = nn.Parameter(torch.ones(1, device="meta"))

    with pytest.warns(UserWarning, match="Dlrm: on the meta device without a reset_parameters"):
        shard(model, here(), **QUICK)

    assert model(Dlrm.batch(0, 0)).isfinite()
    assert all(weight.any() for weight in model.dlrm.parameters())


class Counted(nn.Module):
    count = 0

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


@pytest.mark.filterwarnings("error:state_dict")
def test_a_checkpoint_serves_for_inference_and_keeps_extra_state(tmp_path):
    def build(device, **options):
        return shard(nn.ModuleDict({"bags": bags(device=device), "counted": Counted()}), here(), **QUICK, **options)

    trained, served = build("cpu", optimizer="adagrad"), build("meta", inference=True)
    trained["counted"].count = 7
    save_checkpoint(tmp_path, trained)

    load_checkpoint(tmp_path, served, optimizer_key=None)

    assert served["counted"].count == 7
    torch.testing.assert_close(whole_weights(served), whole_weights(trained))


class Subclass(EmbeddingBagCollection):
    pass


def tied():
    model = bags()
    model.embedding_bags["b"].weight = model.embedding_bags["a"].weight
    return model


def with_optimizers(*choices):
    model = bags()
    for table, (kind, settings) in zip(model.embedding_bags.values(), choices, strict=False):
        apply_optimizer_in_backward(kind, table.parameters(), {"lr": 0.1} | settings)
    return model


REFUSALS = {
    r"'m.second' \(ManagedCollisionEmbeddingCollection\)": lambda: ManagedCollision().model("meta"),
    r"'m' \(FeatureProcessedEmbeddingBagCollection\)": lambda: FeatureProcessedEmbeddingBagCollection(
        EmbeddingBagCollection([EmbeddingBagConfig(10, 4, "a")], is_weighted=True),
        PositionWeightedModuleCollection({"a": 5}),
    ),
    r"'m' \(Subclass\)": lambda: Subclass([EmbeddingBagConfig(10, 4, "a")]),
    "sharded already": lambda: shard(bags(), here(), **QUICK),
    "table 'a': .* not BF16": lambda: bags(data_type=torchrec.DataType.BF16),
    "table 'a': .* use_virtual_table": lambda: bags(use_virtual_table=True),
    "table 'a': another module shares": tied,
    "table 'a': .* its optimizer, LAMB": lambda: with_optimizers((torchrec.optim.LAMB, {})),
    "table 'a': .* momentum=0.9": lambda: with_optimizers((torch.optim.SGD, {"momentum": 0.9})),
    "one optimizer for all tables, but .* 'a' has adagrad": lambda: with_optimizers((torch.optim.Adagrad, {})),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_cannot_run_is_refused_by_name_and_the_model_stays(message):
    model = nn.ModuleDict({"first": bags("x"), "m": REFUSALS[message]()})

    with pytest.raises(InvalidInput, match=message):
        shard(model, here(), **QUICK)

    assert type(model["first"]) is EmbeddingBagCollection


def test_bad_arguments_are_refused():
    with pytest.raises(InvalidInput, match="has 8 ranks, but there is no process group"):
        shard(bags(), Topology(8))
    with pytest.raises(InvalidInput, match="needs a Topology or an optplan Plan, not str"):
        shard(bags(), "plan.json")
    with pytest.raises(InvalidInput, match="matches no table"):
        shard(bags(), here(), per_table={"z": TableSettings()}, **QUICK)
    with (
        mock.patch.object(comm_ops, "GRADIENT_DIVISION", False),
        pytest.raises(InvalidInput, match="gradient_division"),
    ):
        shard(bags(), here(), **QUICK)
