import errno
import os
import subprocess
import sys
from unittest.mock import patch

import pytest

from optplan import InvalidInput
from optplan.files.atomic import atomic_writer, check_writable


def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "plan.json"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_writer(path) as file:
        file.write("new")
        raise KeyboardInterrupt
    assert (path.read_text(), os.listdir(tmp_path)) == ("old", ["plan.json"])


def test_a_link_and_the_mode_survive(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(mode=0o600)
    link.symlink_to(target)
    with atomic_writer(link) as file:
        file.write("new")
    assert (link.is_symlink(), target.read_text(), target.stat().st_mode & 0o777) == (True, "new", 0o600)


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    with atomic_writer(tmp_path / "pipe") as file:
        file.write("new")
    assert os.read(reader, 10) == b"new"
    os.close(reader)


@pytest.mark.parametrize(("name", "message"), [("missing/plan.json", "no folder"), (".", "is a folder")])
def test_an_unwritable_path_is_known_beforehand(tmp_path, name, message):
    with pytest.raises(InvalidInput, match=message):
        check_writable(tmp_path / name)
    check_writable(tmp_path / "plan.json")
    assert not os.listdir(tmp_path)


def test_a_full_disk_is_named_and_costs_nothing(tmp_path):
    path = tmp_path / "plan.json"
    path.write_text("old")
    full = patch("os.fsync", side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
    with full, pytest.raises(InvalidInput, match=r"plan\.json: .*No space left"), atomic_writer(path) as file:
        file.write("new")
    assert (path.read_text(), os.listdir(tmp_path)) == ("old", ["plan.json"])


def test_the_next_write_removes_the_draft_of_a_killed_writer_but_not_of_a_live_one(tmp_path):
    program = "import sys; from optplan.files.atomic import *\nwith atomic_writer(sys.argv[1]): os.kill(os.getpid(), 9)"
    with atomic_writer(tmp_path / "live"):
        subprocess.run([sys.executable, "-c", program, tmp_path / "killed"])
        assert len(os.listdir(tmp_path)) == 2
        with atomic_writer(tmp_path / "next"):
            pass
    assert sorted(os.listdir(tmp_path)) == ["live", "next"]


def test_a_draft_from_elsewhere_goes_only_when_it_is_old(tmp_path):
    for name in (".optplan-0123456789abcdef.tmp", "mine.tmp", ".optplan-0-999999999-young.tmp"):
        (tmp_path / name).touch()
        if "young" not in name:
            os.utime(tmp_path / name, (0, 0))
    check_writable(tmp_path / "plan.json")
    assert sorted(os.listdir(tmp_path)) == [".optplan-0-999999999-young.tmp", "mine.tmp"]
