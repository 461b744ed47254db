from dataclasses import dataclass

import numpy as np
import pytest

torch = pytest.importorskip("torch")
torchrec = pytest.importorskip("torchrec")

import torch.distributed as dist  # noqa: E402
from torchrec import EmbeddingBagConfig, EmbeddingConfig, KeyedJaggedTensor  # noqa: E402
from torchrec.distributed.planner import Topology  # noqa: E402
from torchrec.modules import mc_modules  # noqa: E402
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingCollection  # noqa: E402

from optplan import InvalidInput, OptplanError, Table  # noqa: E402
from optplan.profiling import Profiler  # noqa: E402
from optplan.runtime.launch import LocalRanks  # noqa: E402
from optplan.torchrec import OptimalShardingPlanner, profile_batches  # noqa: E402

META = torch.device("meta")
LONGEST_BAGS = {"unread": 3, "user": 2, "seen": 9, "bought": 4, "history": 20}
TABLES = [  # as the planner names them: two modules have an `item`, and two tables read `seen`
    Table("user", 5000, 16),
    Table("bags.item", 3000, 16, feature_names=["seen", "bought"]),
    Table("sequences.item", 3000, 16, feature_names=["history", "seen"]),
]


def model():
    bags = [
        EmbeddingBagConfig(5000, 16, "user"),
        EmbeddingBagConfig(3000, 16, "item", feature_names=["seen", "bought"]),
    ]
    sequences = [EmbeddingConfig(3000, 16, "item", feature_names=["history", "seen"])]
    return torch.nn.ModuleDict(
        {
            "bags": torchrec.EmbeddingBagCollection(bags, device=META),
            "sequences": torchrec.EmbeddingCollection(sequences, device=META),
        }
    )


def bags(seed, sizes=(400,) * 5):
    rng = np.random.default_rng(seed)
    lengths = {key: rng.integers(0, most + 1, n) for (key, most), n in zip(LONGEST_BAGS.items(), sizes, strict=True)}
    return {key: (rng.zipf(1.2, each.sum()) % 3000, each) for key, each in lengths.items()}


def keyed(batch, **options):
    ids, lengths = (torch.from_numpy(np.concatenate(part)) for part in zip(*batch.values(), strict=True))
    return KeyedJaggedTensor(list(batch), ids, lengths=lengths.int(), **options)


def profile_of(batches):
    profiler = Profiler(TABLES)
    for batch in batches:
        profiler.add({key: each for key, each in batch.items() if key != "unread"} if type(batch) is dict else batch)
    return profiler.profile()


class OnAnotherDevice(torch.Tensor):
    """Like a tensor on a GPU, it becomes an array only by way of `cpu`."""

    def __array__(self, *_, **__):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def test_a_profiler_takes_every_form_of_keyed_jagged_tensor():
    sizes = (5, 3000, 0, 700, 200)
    even, uneven = bags(0, (2000,) * 5), bags(1, sizes)
    plain = keyed(even)
    keys, ids, lengths = plain.keys(), plain.values(), plain.lengths()
    forms = [
        plain,
        keyed(even, weights=torch.rand(len(ids), requires_grad=True)),
        KeyedJaggedTensor(keys, ids.int(), offsets=plain.offsets()),
        KeyedJaggedTensor(keys, ids.as_subclass(OnAnotherDevice), lengths=lengths.as_subclass(OnAnotherDevice)),
    ]

    assert [profile_of([form]) for form in forms] == [profile_of([even])] * len(forms)
    variable = keyed(uneven, stride_per_key_per_rank=[[size] for size in sizes])
    assert profile_of([plain, variable]) == profile_of([even, uneven])


@dataclass
class Batch:
    """Has the fields of TorchRec's own, whose package needs libraries that the tests do without."""

    dense_features: object
    sparse_features: object
    labels: object


@dataclass(slots=True)
class Slotted:
    label: object
    parts: object


@pytest.mark.parametrize(
    "hold",
    [
        lambda tensor: tensor,
        lambda tensor: Batch(torch.zeros(3), tensor, torch.zeros(3)),
        lambda tensor: (torch.zeros(3), {"ids": tensor, "again": tensor, "name": "text"}),
        lambda tensor: Slotted(None, tensor.split([1, 4])),
    ],
    ids=["bare", "Batch", "tuple and dict", "slots and an unread tensor"],
)
def test_batches_are_found_in_whatever_holds_them(hold):
    batches = [bags(seed) for seed in range(4)]

    assert profile_batches(model(), (hold(keyed(batch)) for batch in batches)) == profile_of(batches)


@pytest.mark.filterwarnings("error::optplan.torchrec.DefaultTrafficWarning")
def test_the_planner_takes_the_profile():
    batch = bags(0, (2000,) * 5)
    profile = profile_batches(model(), keyed(batch))
    planner = OptimalShardingPlanner(Topology(2, "cuda"), 512, profile=profile, solver="greedy", work_limit=0.05)

    planner.plan(model())

    assert planner.last_plan.job.profile == profile
    assert planner.last_plan.job.table("bags.item").pooling_factors == (
        batch["seen"][1].mean(),
        batch["bought"][1].mean(),
    )


@pytest.mark.filterwarnings("ignore:these")
def test_only_a_managed_collision_table_takes_raw_ids_unless_modulo_is_asked_for():
    configs = [EmbeddingConfig(100, 16, "user")]
    module = mc_modules.MCHManagedCollisionModule(100, META, mc_modules.LFU_EvictionPolicy(), 1)
    plain = torchrec.EmbeddingCollection(configs, device=META)
    managed = ManagedCollisionEmbeddingCollection(
        plain, mc_modules.ManagedCollisionCollection({"user": module}, configs)
    )
    batches = [keyed({"user": (np.array([2**60, 5, 2**40]), np.array([2, 1]))})]

    assert profile_batches(managed, batches).by_name["user"].pooling_factors == {"user": 1.5}
    with pytest.raises(InvalidInput, match="modulo=True"):
        profile_batches(plain, batches)
    assert profile_batches(plain, batches, modulo=True) == profile_batches(managed, batches)


@pytest.mark.parametrize(
    ("module", "batches", "message"),
    [
        (model(), [], "no samples"),
        (model(), [torch.zeros(3)], "this Tensor has none"),
        (model(), [keyed({"users": bags(0)["user"]})], r"no table reads a batch's features, \['users'\]"),
        (model(), [keyed(bags(0)).to(META)], "meta device"),
        (torch.nn.Linear(2, 2), [keyed(bags(0))], "find no tables"),
    ],
)
def test_what_cannot_be_profiled_says_why(module, batches, message):
    with pytest.raises(InvalidInput, match=message):
        profile_batches(module, batches)


@pytest.fixture(scope="module")
def ranks():
    with LocalRanks(2) as pool:
        yield pool


def together(seeds):
    def batch(seed):
        if seed == "crash":
            raise OSError("the loader failed")
        return keyed({"user": (np.array([10**6]), np.array([1]))} if seed == "bad id" else bags(seed))

    try:
        return profile_batches(model(), map(batch, seeds[dist.get_rank()]), pg=dist.group.WORLD)
    except Exception as error:
        return error


def on_rank_0_alone():
    return profile_batches(model(), [keyed(bags(0))]) if dist.get_rank() == 0 else None


@pytest.mark.parametrize(("seeds", "order"), [([[0, 2], [1, 3, 4, 5]], range(6)), ([[], [0, 1, 2]], range(3))])
def test_all_ranks_get_the_profile_of_all_their_batches_step_by_step(ranks, seeds, order):
    assert ranks.run(together, seeds, timeout=60) == [profile_of(map(bags, order))] * 2


@pytest.mark.filterwarnings("ignore:these")
def test_without_a_group_no_other_rank_is_needed(ranks):
    assert ranks.run(on_rank_0_alone, timeout=60) == [profile_of([bags(0)]), None]


def test_a_failure_on_one_rank_is_raised_on_all(ranks):
    bad_id = ranks.run(together, [[0, 1], [2, "bad id"]], timeout=60)
    other, own = ranks.run(together, [[0, 1], [2, "crash"]], timeout=60)

    assert all(isinstance(error, InvalidInput) and "the id 1000000" in str(error) for error in bad_id)
    assert (type(other), type(own)) == (OptplanError, OSError)
    assert "rank 1: OSError: the loader failed" in str(other)
