"""A loop that was written for the unsharded model gives the unsharded numbers, or an error that says what to change."""

import math
import random
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from optplan import InvalidInput, OptplanError, Table
from optplan.runtime import Batch, RowwiseAdagrad, ShardedEmbeddings, TableSettings
from optplan.runtime.lookups.fused import CpuLookup
from optplan.runtime.training.trainer import Trainer
from tests.optplan.runtime.lookups.cache.twins import cached_plan, in_memory
from tests.optplan.runtime.plans import assorted_tables, batch_of, plan_of, random_weights
from tests.optplan.runtime.pretend_device import pretend_device, pretending
from tests.optplan.runtime.reference import all_state, loss_of, this_rank
from tests.optplan.runtime.training.loops import Model, Plain, batch_of_all_rows, compare_loops

TABLES = [Table("t", 3, 4), Table("u", 3, 4)]
BATCH = Batch.from_bags({"t": [[1]], "u": [[1]]})


def zeros(optimizer="adagrad", learning_rate=None, world_size=1, sharding_type="table_wise", **options):
    plan = plan_of(world_size, TABLES, sharding_type, optimizer=optimizer)
    return ShardedEmbeddings(plan, learning_rate, weights={name: torch.zeros(3, 4) for name in plan}, **options)


def row(embeddings, table="t"):
    return pytest.approx(embeddings.full_weight(table)[1, 0].item(), rel=1e-5)


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("world_size", [1, 2, 4])
def test_random_loops(on_ranks, world_size):
    on_ranks(world_size, compare_loops, world_size, range(100 * world_size, 100 * world_size + 24 // world_size))


def clip_beside_fsdp():
    plan, results = plan_of(2, TABLES, "row_wise", optimizer="adagrad"), []
    weights = random_weights(TABLES)
    for sparse in (Plain(TABLES, weights), ShardedEmbeddings(plan, weights=weights)):
        model = fully_shard(Model(sparse, TABLES), mesh=init_device_mesh("cpu", (2,)))
        optimizer, data = torch.optim.Adagrad(model.parameters(), lr=0.1, eps=1e-3), random.Random(this_rank())
        for _ in range(2):
            optimizer.zero_grad()
            model(batch_of_all_rows(TABLES, data)).backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5).full_tensor()
            optimizer.step()
        results.append((norm, sparse.full_weight("t")))
    (norm, weight), found = results
    assert_close(found, (norm, weight.full_tensor()))


def test_the_norm_covers_a_dense_part_under_fsdp2(on_ranks):
    on_ranks(2, clip_beside_fsdp)


@pytest.mark.parametrize("sharding_type", ["table_wise", "data_parallel"])
@pytest.mark.parametrize("in_backward", [False, True])
def test_two_forwards_before_a_backward_are_one_step(sharding_type, in_backward):
    embeddings = zeros(learning_rate=0.1 if in_backward else None, sharding_type=sharding_type)
    optimizer = torch.optim.Adagrad(embeddings.parameters(), lr=0.1)
    (embeddings(BATCH)["t"] - 0.5 * embeddings(BATCH)["t"]).sum().backward()
    optimizer.step()
    assert row(embeddings) == -0.1 and embeddings.table_parameters["t"].steps == 1


def test_so_are_two_within_reentrant_checkpoints():
    embeddings, scale = zeros(learning_rate=0.1), torch.ones([], requires_grad=True)
    parts = [checkpoint(lambda x: x * embeddings(BATCH)["t"], k * scale, use_reentrant=True) for k in (1, -0.5)]
    sum(parts).sum().backward()
    assert row(embeddings) == -0.1


def test_accumulated_batches_take_one_call_of_the_kernel():
    embeddings = zeros()
    optimizer = torch.optim.Adagrad(embeddings.parameters(), lr=0.1)
    for factor in (1, 0.5):
        (factor * embeddings(BATCH)["t"]).sum().backward()
    with patch.object(CpuLookup, "update", autospec=True, side_effect=CpuLookup.update) as update:
        optimizer.step()
    assert row(embeddings) == -0.1 and update.call_count == 1


@pytest.mark.parametrize(("scale", "expected"), [(2**10, -0.1), (2**16, 0)])
def test_a_grad_scaler_unscales_or_skips(scale, expected):
    embeddings, scaler = zeros("sgd"), torch.amp.GradScaler("cpu", init_scale=scale)
    optimizer = torch.optim.SGD(embeddings.parameters(), lr=0.1)
    scaler.scale(embeddings(BATCH)["t"].half().float().sum()).backward()
    scaler.step(optimizer)
    assert row(embeddings) == expected


def test_a_grad_scaler_is_refused_before_backward_steps_a_table():
    embeddings = zeros(learning_rate=0.1)
    with pytest.raises(InvalidInput, match="give the tables no rate, and give their parameters to the optimizer"):
        torch.amp.GradScaler("cpu").scale(embeddings(BATCH)["t"].sum()).backward()
    torch.amp.GradScaler("cpu", enabled=False).scale(embeddings(BATCH)["t"].sum()).backward()
    assert row(embeddings) == -0.1


def overflow_on_one_rank(sharding_type):
    embeddings = zeros(learning_rate=0.1, world_size=2, sharding_type=sharding_type)
    outputs = embeddings(BATCH)
    with pytest.warns(RuntimeWarning, match="'u' is not finite"):
        (outputs["t"] + outputs["u"] * (math.nan if this_rank() else 1)).sum().backward()
    assert not any(tensor.any() for table in all_state(embeddings).values() for tensor in table.values())
    means = embeddings(Batch.from_bags({"t": [[1], []], "u": [[], []]}))["t"] / torch.tensor([[1.0], [0.0]])
    means.nan_to_num().sum().backward()  # the gradient of an empty bag reaches no row
    assert row(embeddings) == -0.1


@pytest.mark.parametrize("sharding_type", ["table_wise", "row_wise", "data_parallel"])
def test_a_gradient_that_is_not_finite_makes_all_ranks_skip_the_step_of_backward(on_ranks, sharding_type):
    on_ranks(2, overflow_on_one_rank, sharding_type)


def test_a_backward_that_fails_leaves_nothing_for_the_next():
    embeddings, early = zeros("sgd", 1), torch.ones([], requires_grad=True)
    early.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (early.exp() * embeddings(BATCH)["t"]).sum().backward()
    embeddings(BATCH)["t"].sum().backward()
    assert row(embeddings) == -1


def test_without_a_rate_or_an_optimizer_backward_names_both():
    embeddings = zeros()
    output = embeddings(BATCH)["t"]
    with pytest.raises(
        InvalidInput, match=r"'t'\. Either give its parameter to your optimizer.*or pass learning_rate="
    ):
        output.sum().backward()
    assert embeddings.learning_rate is None
    embeddings.learning_rate = 0.1
    embeddings(BATCH)["t"].sum().backward()
    assert row(embeddings) == -0.1


class Lookahead(torch.optim.SGD):
    def step(self):
        super().step()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (torch.optim.RMSprop, "RMSprop cannot step the sharded table 't'.* such as torch.optim.Adagrad"),
        (lambda tables: torch.optim.SGD(tables, momentum=0.9), "SGD with momentum=0.9 cannot"),
        (lambda tables: torch.optim.Adam(tables, amsgrad=True), "amsgrad=True cannot"),
        (Lookahead, "Lookahead cannot"),
        (torch.optim.AdamW, "counts memory for adagrad: pass optimizer='adam'"),
    ],
)
def test_an_optimizer_that_the_kernels_or_the_plan_lack_is_refused_unless_backward_steps(make, message):
    embeddings = zeros()
    optimizer = make(embeddings.parameters())
    with pytest.raises(InvalidInput, match=message):
        embeddings(BATCH)["t"].sum().backward()
    embeddings.learning_rate = 0.1
    embeddings(BATCH)["t"].sum().backward()
    optimizer.step()
    assert row(embeddings) == -0.1


@pytest.mark.parametrize("planned", ["rowwise_adagrad", "adam"])
def test_sgd_needs_no_memory_and_so_suits_every_plan(planned):
    def train():
        embeddings = zeros(planned)
        optimizer = torch.optim.SGD(embeddings.parameters(), lr=0.1)
        (3 * embeddings(BATCH)["t"]).sum().backward()
        optimizer.step()
        assert row(embeddings) == -0.3 and not any(
            state.any() for state in embeddings.full_optimizer_state("t").values()
        )

    train()
    if planned != "adam":  # which the pretend device lacks
        pretending(train)


def test_sparse_adam_and_torchrecs_row_wise_adagrad_step_as_they_do_unsharded():
    from torchrec.optim import RowWiseAdagrad

    for kind, make in (("adam", torch.optim.SparseAdam), ("rowwise_adagrad", RowWiseAdagrad)):
        sharded, plain = zeros(kind), nn.EmbeddingBag.from_pretrained(torch.zeros(3, 4), False, sparse=kind == "adam")
        optimizer = make([sharded.table_parameters["t"], plain.weight], lr=0.1, eps=0.01)
        sharded.table_parameters["u"].requires_grad_(False)
        for step, looked_up in enumerate([0, 1, 0]):
            outputs = sharded(Batch.from_bags({"t": [[looked_up]], "u": [[]]}))["t"], plain(torch.tensor([[looked_up]]))
            optimizer.zero_grad()
            sum(loss_of({"t": output}, step) for output in outputs).backward()
            optimizer.step()
        assert_close(sharded.full_weight("t"), plain.weight.data)


def test_a_closure_makes_the_gradients_that_its_step_uses():
    embeddings = zeros()
    optimizer = torch.optim.Adagrad(embeddings.parameters(), lr=0.1)
    assert optimizer.step(lambda: embeddings(BATCH)["t"].sum().backward() or "loss") == "loss"
    assert row(embeddings) == -0.1


def test_a_gradient_outlasts_its_step_and_must_be_zeroed():
    embeddings = zeros("sgd")
    optimizer, parameter = torch.optim.SGD(embeddings.parameters(), lr=1), embeddings.table_parameters["t"]
    output = embeddings(BATCH)["t"]
    output.sum().backward(retain_graph=True)
    output.sum().backward()
    parameter.grad /= 4
    optimizer.step()
    assert row(embeddings) == -0.5 and parameter.grad.data.norm() == 1 and parameter.grad.isfinite().all()
    for use in (embeddings(BATCH)["t"].sum().backward, optimizer.step, parameter.grad.norm):
        with pytest.raises(OptplanError, match="call zero_grad"):
            use()
    optimizer.zero_grad()
    optimizer.step()
    assert row(embeddings) == -0.5 and parameter.grad is None


def test_a_backward_for_some_tensors_trains_only_those():
    embeddings, scale = zeros("sgd", 1), torch.ones([], requires_grad=True)
    torch.autograd.grad((embeddings(BATCH)["t"] * scale).sum(), scale)
    sum(embeddings(BATCH).values()).sum().backward(inputs=[embeddings.table_parameters["u"]])
    assert (row(embeddings), row(embeddings, "u")) == (0, -1)


@pytest.mark.parametrize(
    "use",
    [
        lambda model: sum(each.square().sum() for each in model.parameters()),
        lambda model: nn.init.normal_(model.embedding_bags["t"].weight),
        lambda model: model.embedding_bags["t"].weight.data.copy_(torch.ones(3, 4)),
        lambda model: model.embedding_bags["t"].weight.detach()[0],
        lambda model: nn.utils.clip_grad_value_(model.parameters(), 1),
        lambda model: model.embedding_bags["t"].weight.grad.abs(),
    ],
)
def test_code_that_needs_a_tables_values_is_refused(use):
    embeddings = zeros()
    optimizer = torch.optim.Adagrad(embeddings.parameters())
    embeddings(BATCH)["t"].sum().backward()
    with pytest.raises(OptplanError, match=r"table 't' is sharded, so its (parameter|gradient) has no values"):
        use(embeddings)
    optimizer.step()


def test_a_parent_freezes_and_unfreezes_the_tables():
    embeddings = zeros(learning_rate=0.1)
    model = nn.Sequential(embeddings).requires_grad_(False).to("cpu").float()
    assert not model(BATCH)["t"].requires_grad
    model.requires_grad_()(BATCH)["t"].sum().backward()
    assert row(embeddings) == -0.1
    assert [name for name, _ in model.named_parameters()] == ["0.embedding_bags.t.weight", "0.embedding_bags.u.weight"]


def test_a_scheduler_reaches_the_tables_that_have_a_rate_of_their_own():
    embeddings = zeros("sgd", 0.1, per_table={"u": TableSettings(learning_rate=0.5)})
    scheduler = torch.optim.lr_scheduler.LambdaLR(embeddings.fused_optimizer, lambda step: step / 2)
    for expected in [(0, 0), (-0.05, -0.25)]:
        sum(embeddings(BATCH).values()).sum().backward()
        embeddings.fused_optimizer.step()
        scheduler.step()
        assert (row(embeddings), row(embeddings, "u")) == expected
    assert embeddings.learning_rate == 0.1


def clamp_one_table():
    settings = {"u": TableSettings(max_gradient=0.5)}
    embeddings = zeros("sgd", 1, 2, "row_wise", per_table=settings, concatenate={"both": ["t", "u"]})
    (embeddings(BATCH)["both"] * (6 if this_rank() else 0.5)).sum().backward()
    assert (row(embeddings), row(embeddings, "u")) == (-3.25, -0.75)


def test_max_gradient_clamps_each_ranks_share_of_the_gradient(on_ranks):
    on_ranks(2, clamp_one_table)


def accumulate_and_clip(embeddings, counts, make=RowwiseAdagrad, **options):
    """Ranks without a batch get empty ones, unless they have joined."""
    optimizer, tables = make(embeddings.parameters(), lr=0.1, eps=1e-3, **options), embeddings.plan.job.tables
    empty = Batch.from_bags({name: [] for table in tables for name in table.feature_names}, weights={})
    for step in range(counts[this_rank()] if embeddings.is_joining else max(counts)):
        for part in range(2):
            seed = 100 * step + 10 * part + this_rank()
            outputs = embeddings(batch_of(tables, seed, variable=True) if step < counts[this_rank()] else empty)
            loss_of({key: output.cpu() for key, output in outputs.items()}, seed).backward()
        nn.utils.clip_grad_norm_(embeddings.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()


def clip_unevenly(plan):
    uneven, even = ShardedEmbeddings(plan), ShardedEmbeddings(plan)
    with Join([uneven]):
        accumulate_and_clip(uneven, (1, 3), torch.optim.Adam)
    accumulate_and_clip(even, (1, 3), torch.optim.Adam)
    assert_close(all_state(uneven), all_state(even), atol=0, rtol=0)
    assert all(each.steps == 3 and each.grad is None for each in uneven.parameters())


def test_a_joined_rank_follows_the_others_optimizer(on_ranks):
    on_ranks(2, clip_unevenly, plan_of(2, assorted_tables(), optimizer="adam"))


def trained(plan, weight_decay):
    embeddings = ShardedEmbeddings(plan)
    accumulate_and_clip(embeddings, (2, 2), torch.optim.Adagrad, weight_decay=weight_decay)
    return all_state(embeddings)


def trained_on_the_pretend_device(plan, weight_decay):
    norm = Trainer.norm

    def norm_on_device(*args):  # torch leaves its modes before it asks a subclass of tensors
        with device:
            return norm(*args)

    with pretend_device() as device, patch.object(Trainer, "norm", norm_on_device):
        return trained(plan, weight_decay)


@pytest.mark.parametrize("weight_decay", [0, 0.1])
def test_the_pretend_device_accumulates_and_clips_as_the_cpu_does(on_ranks, weight_decay):
    plan = plan_of(2, [each for each in assorted_tables() if each.dtype == "fp32"], optimizer="adagrad")
    assert_close(*(on_ranks(2, train, plan, weight_decay) for train in (trained_on_the_pretend_device, trained)))


def test_a_cached_table_accumulates_more_rows_than_its_scratch_pad_holds(tmp_path):
    plan = cached_plan([Table("t", 5000, 8)], 0.01, optimizer="adagrad")
    results = []
    for embeddings in (ShardedEmbeddings(plan, storage_dir=tmp_path), ShardedEmbeddings(in_memory(plan))):
        optimizer = torch.optim.Adagrad(embeddings.parameters(), lr=0.1)
        for part in range(40):
            rows = [[(37 * part + 101 * bag) % 5000] for bag in range(plan.job.batch_size)]
            loss_of(embeddings(Batch.from_bags({"t": rows})), part).backward()
        optimizer.step()
        results.append(all_state(embeddings))
    assert_close(*results)
