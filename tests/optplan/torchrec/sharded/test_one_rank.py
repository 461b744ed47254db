"""What `shard` returns, takes from the model and refuses. None of it needs a process group."""

from unittest import mock

import pytest

pytest.importorskip("torchrec")

import torch
import torchrec
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import comm_ops
from torchrec.optim import apply_optimizer_in_backward

from optplan import InvalidInput, PlanMismatch, Table, Topology, optimize
from optplan.runtime import TableSettings
from optplan.runtime.step.step import Step
from optplan.torchrec import load_checkpoint, profile_batches, save_checkpoint, shard
from tests.optplan.torchrec.sharded.models import QUICK, Several, bags, first_rows, here, seeded, whole_weights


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
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in unsharded.named_parameters()]
    assert model.bags.embedding_bag_configs()[1].name == model.sequences.embedding_configs()[0].name == "item"


def test_a_keyed_tensor_holds_the_very_memory_that_the_step_filled():
    model, made = shard(seeded(Several), here(), **QUICK), []

    def forward(step, *arguments, run=Step.forward):
        made.extend(run(step, *arguments))
        return made

    with mock.patch.object(Step, "forward", forward):
        pooled = model.bags(Several.batch(0, 0))

    assert [tensor.data_ptr() for tensor in made if tensor.numel()] == [pooled.values().data_ptr()]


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


def test_a_collection_keeps_its_hooks_and_its_mode():
    model = bags().eval()
    hook = model.register_forward_hook(lambda module, given, pooled: pooled.keys())

    model = shard(model, here(), **QUICK)

    assert model(first_rows()) == list("abc") and not model.training
    hook.remove()
    assert type(model(first_rows())) is torchrec.KeyedTensor


def test_changes_to_an_inner_module_after_shard_are_refused():
    tables = shard(bags(), here(), **QUICK).embedding_bags

    with pytest.raises(InvalidInput, match="table 'a' is sharded, so its weight cannot be set"):
        tables["a"].weight = nn.Parameter(torch.ones(10, 4))
    with pytest.raises(InvalidInput, match="its padding_idx cannot be set"):
        tables["a"].padding_idx = 0
    with pytest.raises(InvalidInput, match="cannot be replaced"):
        tables["a"] = nn.EmbeddingBag(10, 4)


def test_a_collection_saves_and_loads_only_its_own_tables(tmp_path):
    source = shard(nn.ModuleDict({"first": bags("ab"), "second": bags("c")}), here(), **QUICK)
    target = shard(nn.ModuleDict({"first": bags("ab", "meta"), "second": bags("c", "meta")}), here(), **QUICK)
    expected = whole_weights(source) | {key: each for key, each in whole_weights(target).items() if "second" in key}

    source["first"].save(tmp_path)
    target["first"].load(tmp_path)

    torch.testing.assert_close(whole_weights(target), expected)


def test_a_batch_that_contradicts_itself_is_refused():
    ids, lengths = torch.tensor([1, 7, 8, 9]), torch.ones(4).int()

    with pytest.raises(InvalidInput, match="length_per_key"):
        shard(bags("ab"), here(), **QUICK)(KeyedJaggedTensor(["a", "b"], ids, lengths=lengths, length_per_key=[1, 3]))


def test_compact_features_come_as_their_distinct_rows():
    unsharded, features = seeded(Several), Several.batch(0, 0)
    model = shard(seeded(Several), here(), compact=["b", "c@item"], learning_rate=1, **QUICK)

    found, expected = model.sequences(features), unsharded.sequences(features)
    for key in ("b", "c@item"):
        assert len(found[key].rows) == len(expected[key].weights().unique())
        torch.testing.assert_close(found[key].rows[found[key].inverse], expected[key].values())
        for part in ("lengths", "offsets", "weights"):
            torch.testing.assert_close(getattr(found[key], part)(), getattr(expected[key], part)())
    found["b"].rows[found["b"].inverse].square().sum().backward()
    expected["b"].values().square().sum().backward()

    weight = unsharded.sequences.embeddings["tag"].weight
    torch.testing.assert_close(model.sequences.full_weight("tag"), weight - weight.grad)
    torch.testing.assert_close(found["c@tag"].values(), expected["c@tag"].values())
    assert [table.name for table in model.sharded_tables.plan.job.tables if table.compact] == ["sequences.item"]
    with pytest.raises(InvalidInput, match="no EmbeddingCollection has a feature 'a'"):
        shard(seeded(Several), here(), compact=["a"], **QUICK)


@pytest.mark.parametrize("names", ["ab", "abc"])
def test_reshard_grows_a_table(names):
    unsharded = nn.ModuleDict({"first": bags("ab"), "second": bags("c")})
    config, model = unsharded["first"].embedding_bag_configs()[0], shard(unsharded, here(), learning_rate=1, **QUICK)
    before, handle = whole_weights(model), model.sharded_tables if names == "abc" else model["first"]

    handle.reshard(optimize(here(), [Table(name, 25 if name == "a" else 10, 4) for name in names], **QUICK))

    assert model.sharded_tables.plan.job.table("a").rows == model["first"].plan.job.table("a").rows == 25
    assert [each.num_embeddings for each in model["first"].embedding_bag_configs()] == [25, 10]
    assert (model["first"].embedding_bags["a"].num_embeddings, config.num_embeddings) == (25, 10)
    torch.testing.assert_close({name: weight[:10] for name, weight in whole_weights(model).items()}, before)
    pooled = model["first"](KeyedJaggedTensor(["a", "b"], torch.tensor([24, 0]), lengths=torch.ones(2).int()))
    torch.testing.assert_close(pooled["a"], handle.full_weight("a")[24:])
    with pytest.raises(PlanMismatch, match="'a' is 25 x 4, not 25 x 8"):
        handle.reshard(optimize(here(), [Table(name, 25, 8) for name in names], **QUICK))


def test_a_plan_needs_only_the_tables_names_and_sizes():
    plan = optimize(here(), [Table(name, 10, 4, feature_names=f"old_{name}") for name in "abc"], **QUICK)

    assert shard(bags(), plan).sharded_tables.plan.job.optimizer == "rowwise_adagrad"
    assert shard(bags(), plan, optimizer="sgd").sharded_tables.plan.job.optimizer == "sgd"
    with pytest.raises(PlanMismatch, match="'d' is not in the plan; 'c' is not in the model"):
        shard(bags("abd"), plan)
    with pytest.raises(InvalidInput, match="time_limit is for planning"):
        shard(bags(), plan, time_limit=1)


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


def with_inner(change):
    model = bags()
    change(model.embedding_bags["b"])
    return model


REFUSALS = {
    r"'m' \(Subclass\)": lambda: Subclass([EmbeddingBagConfig(10, 4, "a")]),
    "sharded already": lambda: shard(bags(), here(), **QUICK),
    "table 'a': .* not BF16": lambda: bags(data_type=torchrec.DataType.BF16),
    "table 'a': .* use_virtual_table": lambda: bags(use_virtual_table=True),
    "table 'a': another module shares": tied,
    "table 'a': .* its optimizer, LAMB": lambda: with_optimizers((torchrec.optim.LAMB, {})),
    "table 'a': .* momentum=0.9": lambda: with_optimizers((torch.optim.SGD, {"momentum": 0.9})),
    "table 'b': .* padding_idx=0": lambda: with_inner(lambda inner: setattr(inner, "padding_idx", 0)),
    "table 'b': .* max_norm=1": lambda: with_inner(lambda inner: setattr(inner, "max_norm", 1)),
    "table 'b': .* scale_grad_by_freq": lambda: with_inner(lambda inner: setattr(inner, "scale_grad_by_freq", True)),
    "table 'b': .* mode max, but its config says sum": lambda: with_inner(lambda inner: setattr(inner, "mode", "max")),
    "table 'b': .* dtype torch.float64": lambda: with_inner(nn.Module.double),
    r"table 'b': .* shape \(3, 4\)": lambda: with_inner(lambda inner: setattr(inner.weight, "data", torch.ones(3, 4))),
    "table 'b': .* call the hooks": lambda: with_inner(lambda inner: inner.register_forward_hook(print)),
    "table 'b': .* one's weight": lambda: with_inner(lambda inner: inner.weight.register_hook(print)),
    "table 'b': .* not a plain nn.EmbeddingBag": lambda: with_inner(nn.utils.parametrizations.weight_norm),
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
