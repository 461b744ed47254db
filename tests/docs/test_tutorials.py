"""Follows each tutorial as a reader does: saves its files, makes its edits, and runs its commands."""

import doctest
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

TUTORIALS = sorted((Path(__file__).parents[2] / "docs" / "tutorials").glob("*.md"))
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)
PROGRAMS = {
    "python": [],
    "optplan": ["-m", "optplan"],
    "torchrun": ["-m", "torch.distributed.run", "--local-addr=127.0.0.1"],
}


def edit(path, diff):
    before, after = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != sign) for sign in "+-")
    text = path.read_text()
    assert text.count(before) == 1, diff
    path.write_text(text.replace(before, after))


def run(command, shown, folder):
    program, *arguments = shlex.split(command)
    result = subprocess.run(
        [sys.executable, *PROGRAMS[program], *arguments],
        cwd=folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert result.returncode == 0, result.stderr
    assert doctest.OutputChecker().check_output(shown, result.stdout, doctest.ELLIPSIS), result.stdout


@pytest.mark.parametrize("tutorial", TUTORIALS, ids=lambda path: path.stem)
def test_it_prints_what_it_shows(tutorial, tmp_path):
    blocks = BLOCK.findall(tutorial.read_text(encoding="utf-8"))
    assert blocks[-1][0] == "console"
    for language, name, text in blocks:
        if language == "console":
            for each in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
                run(*each.split("\n", 1), tmp_path)
        elif language == "diff":
            edit(tmp_path / name, text)
        else:
            (tmp_path / name).write_text(text)
