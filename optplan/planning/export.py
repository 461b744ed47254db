"""Writes a job's integer program as a file that any MIP solver reads."""

import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from optplan.files.atomic import atomic_writer
from optplan.models.common.enums import Exchange
from optplan.models.common.errors import InvalidInput
from optplan.models.common.text_files import FilePath
from optplan.models.costs.registry import cost_model_of
from optplan.models.encoding.encoding import Encoding, encode
from optplan.models.encoding.infeasibility import is_too_large
from optplan.models.encoding.split_loads import memory_order
from optplan.models.inputs.job import Job
from optplan.models.sharding.splits import Split
from optplan.planning.last_resorts import attempts
from optplan.solvers.program.literal import LiteralProgram, Names

MOST_COEFFICIENTS = 2_000_000
_LONGEST_WORD = 36  # PuLP takes names of up to 100 characters


def export_program(job: Job, path: FilePath) -> LiteralProgram:
    """Writes an LP file, or an MPS file, as the path's suffix says."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".lp", ".mps"):
        raise InvalidInput(f"{path}: must end in .lp or .mps")
    program = literal_program(job)
    with tempfile.TemporaryDirectory() as folder:  # PuLP writes only to a path
        draft = Path(folder, "model")
        (program.model.writeLP if suffix == ".lp" else program.model.writeMPS)(str(draft))
        with draft.open() as text, atomic_writer(path) as file:
            shutil.copyfileobj(text, file)
    return program


def literal_program(job: Job) -> LiteralProgram:
    if job.replicas == "auto":
        raise InvalidInput("each number of replicas has a program of its own; name one to export")
    _require_small(len(job.tables) * job.replica.world_size)
    encoding = _first_that_may_fit(job)
    problem, loads = encoding.problem, encoding.problem.loads
    _require_small(int((loads.stop - loads.start) @ (problem.ranks // problem.candidates.span[loads.candidate])))
    return LiteralProgram(problem, _names(encoding))


def _first_that_may_fit(job: Job) -> Encoding:
    """Leaves out the last resorts, as `optimize` does, unless the sizes of the tables alone show that it needs them."""
    for model, _ in attempts(cost_model_of(job)):
        encoding = encode(model, merge_identical=False)
        if not is_too_large(encoding):
            break
    return encoding


def _require_small(coefficients: int) -> None:
    if coefficients > MOST_COEFFICIENTS:
        raise InvalidInput(
            f"this job is too large to export: its program has at least {coefficients:,} coefficients, and the limit "
            f"is {MOST_COEFFICIENTS:,}. `optplan plan` still solves it; to export, take fewer tables or ranks, or "
            "constrain sharding_types and compute_kernels."
        )


def _names(encoding: Encoding) -> Names:
    job, problem = encoding.job, encoding.problem
    tables = [job.tables[item[0]].name for item in encoding.items]
    candidates = [
        _words(_describe(encoding.splits_for(item, candidate)[0][1]) for candidate in problem.candidates_of(item))
        for item in range(len(tables))
    ]
    return Names(
        tables=_words(
            job.constraints_of(name).group or name if len(item) > 1 else name
            for name, item in zip(tables, encoding.items, strict=True)
        ),
        candidates=[name for names in candidates for name in names],
        phases=_words(encoding.phases, longest=2 * _LONGEST_WORD),
        memories=memory_order(job),
        setups=_words((" ".join(setup) for setup in encoding.setups), longest=2 * _LONGEST_WORD),
    )


def _describe(split: Split) -> str:
    distinct = " distinct" if split.exchange is Exchange.DISTINCT_ROWS else ""
    return f"{split.sharding_type} {split.kernel} {split.width}{distinct}"


def _words(texts: Iterable[str], longest: int = _LONGEST_WORD) -> list[str]:
    """Only letters, digits and underscores are safe in every solver. Words that would be equal get a number."""
    words = ["_".join(re.findall("[A-Za-z0-9]+", text))[:longest] for text in texts]
    count = Counter(words)
    return [word if word and count[word] == 1 else f"{word}__{index}" for index, word in enumerate(words)]
