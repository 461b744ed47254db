"""`planner_log.txt` is what TorchRec 1.8.0 logged for five tables on two hosts of two H100s."""

import gzip
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

from optplan import InvalidInput, Plan, Topology
from optplan.audit import planner_log, read_logged_plan
from optplan.audit.planner_log import read_planner_log
from optplan.cli.main import main

LOG = Path(__file__).with_name("planner_log.txt")
LINES = LOG.read_text().splitlines()
QUICK = ["--solver", "greedy", "--work-limit", "0.1"]


def audit_of(tmp_path, lines, encoding="utf-8", **options):
    (tmp_path / "job.log").write_text("\n".join(lines), encoding)
    return read_logged_plan(tmp_path / "job.log", **options)


def edited(old, new):
    assert any(old in line for line in LINES)
    return [line.replace(old, new) for line in LINES]


@pytest.fixture(scope="module")
def logged():
    return read_logged_plan(LOG)


def test_tables_and_placements_are_rebuilt(logged):
    plan, user = logged.plan, logged.plan.job.table("user")

    assert {p.table: (p.sharding_type, [shard.rank for shard in p.shards]) for p in plan.placements} == {
        "ad": ("table_row_wise", [0, 1]),
        "country": ("data_parallel", [0, 1, 2, 3]),
        "history": ("row_wise", [0, 1, 2, 3]),
        "item": ("column_wise", [2, 3]),
        "user": ("table_row_wise", [0, 1]),
    }
    assert (user.rows, user.dim, user.pooling_factors, user.batch_sizes) == (40_000_000, 128, (11.5, 11.5), (2048, 512))
    assert plan.job.table("history").is_sequence
    assert (plan.job.batch_size, plan.job.optimizer) == (2048, "rowwise_adagrad")


def test_the_hardware_is_inferred_and_each_guess_is_named(logged):
    topology, said = logged.plan.job.topology, " ".join(logged.assumptions)

    assert (topology.world_size, topology.local_world_size) == (4, 2)
    assert (topology.hbm, topology.hbm_bandwidth) == pytest.approx((80e9, 3350e9), rel=0.02)
    assert topology.inter_host_bandwidth == pytest.approx(50e9, rel=0.02)
    assert logged.plan.critical_path_ms == pytest.approx(logged.printed_critical_path_ms, rel=0.02)
    assert "so an A100's: host_link_bandwidth" in said and "taken to be fp32" in said and "spread evenly" in said


def test_a_topology_replaces_the_guesses():
    topology = Topology.preset("b200", 4, local_world_size=2)

    logged = read_logged_plan(LOG, topology, "adam")

    assert (logged.plan.job.topology, logged.plan.job.optimizer) == (topology, "adam")
    assert not any("bandwidth" in line or "optimizer" in line for line in logged.assumptions)


def test_a_plan_that_does_not_fit_is_still_priced():
    logged = read_logged_plan(LOG, Topology(4, local_world_size=2, hbm="10 GiB", reserved_fraction=0))

    assert logged.overflow.startswith("rank 0 is 9") and logged.overflow.endswith("MiB short of hbm")


@pytest.mark.parametrize(
    "lines",
    [
        [f"INFO:torchrec.distributed.planner.stats:{line}" for line in LINES],
        [f"[rank0]:I0612 10:00:{n % 60:02}.123  4711 stats.py:371] {line}" for n, line in enumerate(LINES)],
        [f"worker #0  | 2025-06-12 10:00:00,123 | \x1b[32m{line}\x1b[0m" for line in LINES],
        [json.dumps({"level": "INFO", "message": line, "rank": 0}) for line in LINES],
        [copy for line in LINES for copy in (line, f"INFO: {line}")],
        [f"[rank{rank}]: {line}" for line in LINES for rank in range(3)],
        [part for line in LINES for part in (line, "[rank1]: step #1: loss 0.69 # warm-up")],
        [f"{line}\r" for line in LINES],
    ],
    ids=["logging", "glog", "colours", "json", "two handlers", "three ranks", "other lines between", "crlf"],
)
def test_what_a_logger_adds_changes_nothing(tmp_path, logged, lines):
    assert audit_of(tmp_path, ["starting", *lines, "done"]).plan == logged.plan


def test_a_log_copied_from_a_web_page_is_read(tmp_path, logged):
    assert audit_of(tmp_path, edited(" ", "\N{NO-BREAK SPACE}")).plan == logged.plan


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_any_form_of_unicode_is_read(tmp_path, logged, encoding):
    assert audit_of(tmp_path, LINES, encoding).plan == logged.plan


def test_stray_bytes_in_other_lines_do_no_harm(tmp_path):
    rng, expected = random.Random(0), read_planner_log(LOG)
    for junk in [
        b"\0",
        b"\0" * 5_000_000,
        b"loss \xe2\x82",
        b"caf\xe9",
        *(rng.randbytes(n) for n in range(1, 400, 10)),
    ]:
        lines = [line.encode() for line in LINES]
        for place in (len(lines), rng.randrange(len(lines)), 0):
            lines.insert(place, junk)
        (tmp_path / "job.log").write_bytes(b"\n".join(lines))

        assert read_planner_log(tmp_path / "job.log") == expected


def test_a_gzipped_log_is_read_up_to_the_limit(tmp_path, monkeypatch):
    (tmp_path / "job.log.gz").write_bytes(gzip.compress(LOG.read_bytes()))
    assert read_planner_log(tmp_path / "job.log.gz") == read_planner_log(LOG)

    monkeypatch.setattr(planner_log, "MAX_LOG_BYTES", 8192)
    for path in (LOG, tmp_path / "job.log.gz"):
        with pytest.raises(InvalidInput, match="is larger than 8"):
            read_planner_log(path)


def test_the_last_of_several_runs_is_audited(tmp_path):
    logged = audit_of(tmp_path, LINES + edited("Batch Size: 2048", "Batch Size: 1024"))

    assert logged.plan.job.batch_size == 1024
    assert "2 planning runs" in logged.assumptions[0]


@pytest.mark.parametrize(
    ("old", "new", "names"),
    [
        ("sequences.history", "sequences.item   ", {"collections.sequences.item", "collections.embeddings.item"}),
        ("embeddings.country", "embeddings.item   ", {"item", "item_2"}),
    ],
)
def test_tables_may_share_a_name(tmp_path, old, new, names):
    assert names <= set(audit_of(tmp_path, edited(old, new)).plan)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["nothing here"], "no Planner Statistics"),
        (LINES[:20], "cut short"),
        ([line for line in LINES if "Sharder" not in line], "debug=True"),
        ([line for line in LINES if ".item" not in line], "counts 5 tables, but 4 rows"),
        (LINES[:7] + LINES[8:], "only 3 of 4"),
        (edited("6000000", "6.0e+06"), "line 22: cannot read the row of 'collections.embeddings.item'"),
        (edited("   2-3", "   2-7"), "'item'"),
        (edited("   0-1", "   1-2"), "do not suit table_row_wise"),
        (edited(" dense ", " novel "), "unknown compute kernel 'novel'"),
        (edited("Hash Size", "Something"), "no column 'Hash Size'"),
        ([*LINES[:-1], "# World Size: 4   #"], "found no plan"),
    ],
)
def test_a_log_that_cannot_be_read_says_why(tmp_path, lines, message):
    with pytest.raises(InvalidInput, match=message):
        audit_of(tmp_path, lines)


def test_a_topology_of_another_size_is_refused():
    with pytest.raises(InvalidInput, match="for 4 ranks, but the topology has 8"):
        read_logged_plan(LOG, Topology(8))


def test_the_command_shows_the_saving_and_saves_both_plans(tmp_path, capsys, logged):
    outputs = ["-o", str(tmp_path / "new.json"), "--save-logged", str(tmp_path / "old.json")]

    assert main(["audit", str(LOG), *QUICK, *outputs]) == 0

    old, new = Plan.load(tmp_path / "old.json"), Plan.load(tmp_path / "new.json")
    shown = capsys.readouterr().out
    assert old.placements == logged.plan.placements and old.cost_model == new.cost_model == "hardware"
    assert f"own model its critical path is {logged.plan.critical_path_ms:.3f} ms; the log says 1.701 ms" in shown
    assert (
        f"By the hardware model, optplan's plan saves {old.critical_path_ms - new.critical_path_ms:.3f} ms a step"
        in shown
    )
    assert all(assumption in shown for assumption in logged.assumptions)


def test_the_command_needs_no_torch_and_prints_json(tmp_path):
    (tmp_path / "cluster.toml").write_text('[topology]\npreset = "h100"\nworld_size = 4\nlocal_world_size = 2\n')
    script = "import sys; sys.modules['torch'] = None; from optplan.cli.main import main; sys.exit(main())"
    arguments = ["audit", str(LOG), *QUICK, "--json", "--topology", str(tmp_path / "cluster.toml")]

    figures = json.loads(
        subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, check=True).stdout
    )

    assert figures["checked_critical_path_ms"] == pytest.approx(figures["printed_critical_path_ms"], rel=0.01)
    assert figures["saving"] == pytest.approx(1 - figures["critical_path_ms"] / figures["logged_critical_path_ms"])
    assert figures["saving"] > 0
    assert (figures["cost_model"], figures["saving_of_whole_step"]) == ("hardware", None)


def test_the_flags_say_how_both_plans_are_priced_and_leave_the_check_alone(tmp_path, capsys, logged):
    def figures(*flags):
        assert main(["audit", str(LOG), *QUICK, "--json", *map(str, flags)]) == 0
        return json.loads(capsys.readouterr().out)

    theirs, plain = figures("--cost-model", "torchrec"), figures()
    whole = figures("--pipelined", "--dense-ms", 10, "-o", tmp_path / "new.json", "--report", tmp_path / "page.html")

    assert {each["checked_critical_path_ms"] for each in (theirs, plain, whole)} == {theirs["logged_critical_path_ms"]}
    assert whole["logged_critical_path_ms"] < plain["logged_critical_path_ms"]
    saved = whole["logged_critical_path_ms"] - whole["critical_path_ms"]
    assert whole["saving_of_whole_step"] == pytest.approx(saved / (whole["logged_critical_path_ms"] + 10))
    assert Plan.load(tmp_path / "new.json").job.pipelined
    assert "Against the log&#x27;s plan" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_the_log_is_never_overwritten(tmp_path, capsys):
    (tmp_path / "job.log").write_text(LOG.read_text())

    assert main(["audit", str(tmp_path / "job.log"), "-o", str(tmp_path / "job.log")]) == 2
    assert (tmp_path / "job.log").read_text() == LOG.read_text()
