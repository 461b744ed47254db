"""Every notebook runs from any folder, and reads well as it is committed."""

import ast
import json
import re
import sys
import tomllib
from itertools import product
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
MOST_BYTES = 400_000
# Every cell runs, but these make the searches, the sweep and the calibration shorter.
SHORTER = {
    r"time_limit=[\d.]+": "time_limit=0.4",
    r"SIZES = \[16, 64, 256, 1024\]": "SIZES = [16, 64]",
    r"(?=report = calibrate\()": "import optplan.measure.calibration.session as session; session.FEWEST_PROBES = 3\n",
}

every_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


def outputs(notebook):
    return [output for cell in code_cells(notebook) for output in cell["outputs"]]


def plots_in(notebook):
    return sum(any(kind.startswith("image/") for kind in output.get("data", ())) for output in outputs(notebook))


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def test_the_notebooks_are_numbered_in_order():
    assert len(NOTEBOOKS) >= 4
    assert [int(path.name.partition("_")[0]) for path in NOTEBOOKS] == list(range(1, len(NOTEBOOKS) + 1))


@pytest.mark.notebooks
@every_notebook
def test_it_runs_from_an_empty_folder_and_leaves_it_empty(path, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.delenv("MPLBACKEND", raising=False)  # or the kernel would not show its plots
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    for cell, pattern in product(code_cells(notebook), SHORTER):
        cell.source = re.sub(pattern, SHORTER[pattern], cell.source)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    assert plots_in(notebook) == plots_in(read(path))
    assert not list(tmp_path.iterdir())


@every_notebook
def test_it_is_committed_with_clean_outputs(path):
    notebook = read(path)
    counts = [cell["execution_count"] for cell in code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1))
    assert plots_in(notebook)
    assert not [each for each in outputs(notebook) if each["output_type"] == "error" or each.get("name") == "stderr"]
    assert not re.search(r"[\s\"'(=]/(home|root|tmp|usr|work|Users)/", path.read_text(encoding="utf-8"))
    assert path.stat().st_size < MOST_BYTES


@every_notebook
def test_the_extras_list_all_that_it_imports(path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    needs = project["dependencies"] + extras["cpu"] + extras["notebooks"]
    listed = {re.match(r"[\w-]+", need)[0].replace("-", "_") for need in needs}
    lines = [line for cell in code_cells(read(path)) for line in "".join(cell["source"]).splitlines()]
    imported = set()
    for node in ast.walk(ast.parse("\n".join(line for line in lines if not line.startswith("%")))):
        if isinstance(node, ast.Import):
            imported |= {alias.name.partition(".")[0].lower() for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add(node.module.partition(".")[0].lower())
    assert imported - sys.stdlib_module_names - listed == {"optplan"}
