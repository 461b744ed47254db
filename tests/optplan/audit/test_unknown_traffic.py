"""The model has `user`, `item` with two features, and `country`. One log has no pooling factor, and one has user's."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from optplan import InvalidInput, Plan, Profile
from optplan.audit import read_logged_plan
from optplan.cli.main import main
from optplan.models.costs.pricing import price
from optplan.models.costs.registry import cost_model_of
from optplan.profiling import TableProfile, save_profile

NONE_KNOWN = Path(__file__).with_name("logs") / "1.8_no_pooling_factors.txt"
ONE_KNOWN = NONE_KNOWN.with_name("1.8_one_pooling_factor.txt")
USER = TableProfile("user", 20_000_000, pooling_factors={"user": 20})
ITEM = TableProfile("item", 500_000, pooling_factors={"bought": 20, "seen": 20})
COUNTRY = TableProfile("country", 250, pooling_factors={"country": 20})


@pytest.fixture
def audit(capsys):
    def run(*arguments):
        assert main(["audit", *map(str, arguments), "--solver", "greedy", "--work-limit", "0.1"]) == 0
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in arguments else output

    return run


def test_default_pooling_factors_give_no_saving_and_no_other_plan(audit, tmp_path):
    text, figures = audit(NONE_KNOWN, "-o", tmp_path / "new.json"), audit(NONE_KNOWN, "--json")

    assert "sav" not in text and "%" not in text and "gap" not in text
    assert "profile_batches(model, batches)" in text and "--profile" in text
    assert (figures["saving"], figures["lower_bound_ms"], figures["moved_bytes"]) == (None, None, 0)
    assert figures["critical_path_ms"] == figures["logged_critical_path_ms"]
    assert sorted(figures["unknown_traffic"]) == ["country", "item", "user"]
    assert Plan.load(tmp_path / "new.json") == read_logged_plan(NONE_KNOWN).priced_with().plan


def test_a_profile_brings_the_saving_back(audit, tmp_path):
    save_profile(Profile([USER, ITEM, COUNTRY]), tmp_path / "profile.json")

    figures = audit(NONE_KNOWN, "--json", "--profile", tmp_path / "profile.json")

    assert figures["saving"] > 0
    assert (figures["unknown_traffic"], figures["if_unknown_traffic_is_typical"]) == ([], None)


def test_a_profile_replaces_the_traffic_after_the_hardware_is_fitted():
    plain, profiled = read_logged_plan(NONE_KNOWN), read_logged_plan(NONE_KNOWN, profile=Profile([ITEM]))

    assert profiled.plan.job.topology == plain.plan.job.topology
    assert profiled.plan.job.table("item").pooling_factors == (20, 20)
    assert profiled.plan.critical_path_ms > plain.plan.critical_path_ms
    assert profiled.unknown_traffic == ("user", "country")


def test_a_measured_factor_of_one_is_known_and_a_profile_may_have_more_or_fewer_features():
    profile = Profile([USER, replace(COUNTRY, pooling_factors={"home": 1, "away": 1})])

    logged = read_logged_plan(
        NONE_KNOWN.with_name("1.0_mixed.txt"), profile=profile
    )  # its user has 24 ids in two features

    assert [logged.plan.job.table(name).pooling_factors for name in ("user", "country")] == [(20, 12), (1, 1)]
    assert logged.unknown_traffic == ()


def test_a_saving_that_rests_on_some_defaults_is_priced_again_without_them(audit, tmp_path):
    text, figures = audit(ONE_KNOWN), audit(ONE_KNOWN, "--json", "-o", tmp_path / "new.json")
    typical = Profile([replace(ITEM, pooling_factors={"item": 20}), COUNTRY])
    theirs = read_logged_plan(ONE_KNOWN, profile=typical).priced_with().plan
    ours = price(cost_model_of(theirs.job), Plan.load(tmp_path / "new.json").placements)
    saving = 1 - ours.critical_path_ms / theirs.critical_path_ms

    assert figures["if_unknown_traffic_is_typical"] == pytest.approx({"pooling_factor": 20, "saving": saving})
    assert saving != pytest.approx(figures["saving"], rel=0.05)
    assert "one id a bag for 2 of the 3 tables" in text and f"{abs(saving):.1%}" in text


@pytest.mark.parametrize(
    ("table", "message"), [(replace(USER, rows=7), "its profile is of 7"), (replace(USER, name="x"), "other tables")]
)
def test_the_profile_of_another_model_is_refused(table, message):
    with pytest.raises(InvalidInput, match=message):
        read_logged_plan(NONE_KNOWN, profile=Profile([table]))
