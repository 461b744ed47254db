import pickle
from dataclasses import replace

import pytest

from optplan import Constraints, Table, Topology, diff
from tests.optplan.sample_plans import TABLES, Doubled, mixed_plan, plan_of

RELEASED = {"cost_model": "torchrec"}


def test_a_saving_names_its_model_and_what_it_is_a_part_of():
    old, new = mixed_plan(dense_ms=3), plan_of(options={"dense_ms": 3})
    ms = old.critical_path_ms - new.critical_path_ms
    parts = {"of_embeddings": ms / old.critical_path_ms, "of_whole_step": ms / (old.critical_path_ms + 3)}

    assert ms > 0
    assert diff(old, new).saving.figures() == {"cost_model": "hardware", "ms": ms, **parts}
    assert (
        f"By the hardware model, the new plan saves {ms:.3f} ms a step: {parts['of_embeddings']:.1%} of the "
        f"embeddings' time, and {parts['of_whole_step']:.1%} of a whole step"
    ) in str(diff(old, new))
    assert f"the new plan adds {ms:.3f} ms" in str(diff(new, old))
    assert diff(mixed_plan(), plan_of()).saving.of_whole_step is None


@pytest.mark.parametrize(
    "options", [RELEASED, {"perf_model": "busiest_rank"}, {"pipelined": True}, {"batch_size": 8}, {"optimizer": "sgd"}]
)
def test_the_same_placements_save_nothing_however_they_were_priced(options):
    apart = {"user": ("table_wise", [1]), "item": ("column_wise", [2, 3])}  # no rank is the slowest in every phase
    plans = plan_of(options=options, **apart), plan_of(**apart)
    for old, new in (plans, plans[::-1]):
        assert old.critical_path_ms != new.critical_path_ms
        assert diff(old, new).saving.ms == 0
        assert "priced again" in str(diff(old, new)) and "saves none" in str(diff(old, new))


def test_a_plan_keeps_its_replicas_when_it_is_priced_again():
    one, two = plan_of(), plan_of(options={"replicas": 2})
    assert diff(plan_of(options=RELEASED), two).saving.ms == one.critical_path_ms - two.critical_path_ms != 0
    assert diff(plan_of(options=RELEASED | {"replicas": 2}), one).saving.old == two


def test_new_constraints_do_not_stop_the_old_plan_from_being_priced():
    new = plan_of(options={"constraints": {"*": Constraints(sharding_types="table_wise")}})
    assert diff(mixed_plan(**RELEASED), new).saving.old.critical_path_ms == mixed_plan().critical_path_ms


@pytest.mark.parametrize(
    "new",
    [
        plan_of([*TABLES, Table("ad", 7, 4)]),
        plan_of([replace(TABLES[0], rows=5000), *TABLES[1:]]),
        plan_of(topology=Topology(2)),
        pickle.loads(pickle.dumps(plan_of(options={"perf_model": Doubled()}))),
        replace(plan_of(), price=mixed_plan().price),
    ],
    ids=["added", "grown", "fewer ranks", "absent perf model", "other costs"],
)
def test_plans_that_cannot_be_priced_alike_are_not_subtracted(new):
    result = diff(mixed_plan(**RELEASED), new)
    assert result.saving is None
    assert "ms (by the torchrec model) ->" in str(result) and "is no saving" in str(result)


def test_explain_names_its_model():
    assert "of the embeddings, by the torchrec model" in str(mixed_plan(**RELEASED).explain("user"))
