import os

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
