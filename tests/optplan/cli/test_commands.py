import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from optplan import Plan, PlanStore, read_job
from optplan.cli.main import COMMANDS, main
from tests.optplan.sample_plans import mixed_plan, plan_of

TABLES = "name,rows,dim,pooling_factors\nuser,1000000,64,20\nitem,50000,32,3\ncountry,200,8,1\n"
JOB = 'tables = "tables.csv"\n[topology]\nworld_size = 2\n'
QUICK = "--solver greedy --work-limit 0.1"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tables.csv").write_text(TABLES)
    (tmp_path / "job.toml").write_text(JOB)
    return tmp_path


@pytest.fixture
def run(capsys):
    def run(command, exit_code=0):
        try:
            code = main(command.split())
        except SystemExit as stop:
            code = stop.code
        output = capsys.readouterr()
        assert code == exit_code, output.err
        return output.err if exit_code else output.out

    return run


def test_plan_prints_saves_shows_and_validates(run, folder):
    printed = run(f"plan job.toml {QUICK} -o plan.json")
    plan = Plan.load("plan.json")
    assert plan.job.tables == read_job("job.toml").tables
    assert printed == f"{plan}\n\nSaved to plan.json\n"
    assert run("show plan.json") == f"{plan}\n"
    assert plan.fingerprint in run("validate plan.json job.toml")
    (folder / "tables.csv").write_text(TABLES.replace("200", "300"))
    assert "'country': rows was 200, and is now 300" in run("validate plan.json job.toml", 5)


def test_json_is_the_plan_file_and_nothing_else(run, folder):
    assert run(f"plan --example mlperf-dlrm {QUICK} --json -o plan.json") == (folder / "plan.json").read_text()
    assert len(Plan.load("plan.json")) == 26


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "usage"),
        ("pln", "did you mean 'plan'"),
        ("plan", "either a job file or an example"),
        ("plan lost.toml", "lost.toml: cannot read it"),
        ("plan job.toml --timelimit 3", "did you mean '--time-limit'"),
        ("plan job.toml --time-limit nan", "time_limit must be"),
        ("plan job.toml --solver cpsta", "did you mean 'cpsat'"),
        ("plan job.toml -o lost/plan.json", "there is no folder"),
        ("plan job.toml -o tables.csv", "would be overwritten"),
        ("plan job.toml --report tables.csv", "would be overwritten"),
        ("plan job.toml -o p.html --report p.html", "would be overwritten"),
        ("plan job.toml --store s.db -o s.db", "would be overwritten"),
        ("plan job.toml --store tables.csv", "not a plan store"),
        ("plan job.toml --max-moved 1GiB", "needs the previous plan"),
        ("plan job.toml --previous job.toml", "job.toml, line 1: not a plan file"),
        ("plan job.toml --profile lost.json", "lost.json"),
        ("plan job.toml --replay 1", "needs --store"),
        ("compare job.toml --solvers greedy,lpp", "did you mean 'lp'"),
        ("store list lost.db", "no such plan store"),
    ],
)
def test_bad_input_is_refused_before_solving(run, folder, monkeypatch, command, message):
    monkeypatch.setitem(sys.modules, "optplan.planning.plan_job", None)
    assert message in run(command, 2)
    assert (sorted(os.listdir()), (folder / "tables.csv").read_text()) == (["job.toml", "tables.csv"], TABLES)


def test_an_infeasible_job_exits_with_3(run, folder):
    (folder / "job.toml").write_text(f'{JOB}hbm = "8 MiB"\nddr = "1 MiB"')
    assert "user" in run("plan job.toml -o plan.json", 3)
    assert not (folder / "plan.json").exists()


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(run, command):
    assert f"usage: optplan {command}" in run(f"{command} --help")


def test_compare(run):
    figures = json.loads(run("compare job.toml --work-limit 0.1 --json -o best.json"))
    assert list(figures) == ["greedy", "lp", "cpsat", "auto"]
    assert {row["cost_model"] for row in figures.values()} == {"hardware"}
    assert Plan.load("best.json").critical_path_ms == min(row["critical_path_ms"] for row in figures.values())


def test_plan_with_a_store(run, folder):
    assert "Replayed" not in run(f"plan job.toml {QUICK} --store s.db -o first.json")
    assert "Replayed" in run(f"plan job.toml {QUICK} --store s.db -o again.json")
    assert (folder / "first.json").read_text() == (folder / "again.json").read_text()
    assert run("plan job.toml --store s.db --replay 1 --json") == (folder / "first.json").read_text()
    (folder / "tables.csv").write_text(f"{TABLES}ad,10,4,1")
    assert "table 'ad' was added" in run("plan job.toml --store s.db --replay 1", 5)


def test_replanning_prints_what_moves(run, folder):
    run(f"plan job.toml {QUICK} -o plan.json")
    (folder / "tables.csv").write_text(f"{TABLES}ad,10,4,1")
    printed = run("plan job.toml --work-limit 0.1 --previous plan.json --max-moved 0B -o plan.json --report p.html")
    assert "Against the previous plan" in (folder / "p.html").read_text(encoding="utf-8")
    assert "(1 added); 0 B moves" in printed
    assert "ad" in Plan.load("plan.json")


def test_store_and_diff(run):
    plan_of().save("old.json")
    mixed_plan().save("new.json")
    run("store add s.db old.json --name prod")
    run("store add s.db new.json")
    run("store name s.db 2 next")
    assert "*2  next" in run("store list s.db")
    assert run("store show s.db next") == f"{mixed_plan()}\n"
    assert run("diff prod next --store s.db") == run("diff old.json new.json")
    moves = json.loads(run("diff old.json new.json --json --full"))
    assert moves["moved_bytes"] == 1000 * 2 * (32 * 4 + 4) + 300 * (32 * 4 + 4) + 3 * 10 * (8 * 4 + 4)
    assert moves["saving"]["ms"] == pytest.approx(plan_of().critical_path_ms - mixed_plan().critical_path_ms)
    assert moves["cost_model"] == {"old": "hardware", "new": "hardware"}
    assert len(moves["transfers"]) == 2 + 3 + 3
    run("store rollback s.db prod")
    assert [record["current"] for record in json.loads(run("store list s.db prod --json"))] == [True, False]
    run("store export s.db prod -o exported.json")
    assert Plan.load("exported.json") == plan_of()
    run("store remove s.db prod next")
    assert not PlanStore("s.db").records()


def test_a_terminal_shows_progress_and_ctrl_c_saves_the_best_plan():
    terminal, child_end = pty.openpty()
    command = [sys.executable, "-m", "optplan", "plan", "--example", "nvidia-medium", "--time-limit", "600", "-o", "p"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=child_end,
        env=os.environ | {"TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
    ) as child:
        os.close(child_end)
        shown = b""
        while b"Ctrl-C keeps it" not in shown:
            shown += os.read(terminal, 1000)
        child.send_signal(signal.SIGINT)
        printed = child.communicate()[0]
    os.close(terminal)
    assert (child.returncode, Plan.load("p").report.termination) == (0, "interrupted")
    assert b"until it was interrupted" in printed
    assert b"the first run compiles" in shown


def test_a_closed_pipe_and_an_ascii_terminal_give_no_traceback(folder):
    (folder / "tables.csv").write_text(TABLES.replace("user", "用户"), encoding="utf-8")
    plan_of(read_job("job.toml").tables).save("plan.json")
    command = [sys.executable, "-m", "optplan", "show", "plan.json"]
    assert b"\\u7528" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")
