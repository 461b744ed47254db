"""The small file that says which save in a checkpoint's folder is complete, and what it holds."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from optplan.files.atomic import atomic_writer
from optplan.models.common.enums import Optimizer
from optplan.models.common.errors import InvalidInput, PlanMismatch
from optplan.models.common.text_files import read_text
from optplan.models.common.validation import choice, format_version, whole_number
from optplan.plan import Plan
from optplan.runtime.lookups.table_settings import checked_learning_rate

FORMAT_VERSION = 1
FILE_NAME = "optplan-checkpoint.json"
SAVE_NAME = re.compile("save-[0-9a-f]{16}")
TABLES, EXTRA = "tables", "extra"  # the two distributed checkpoints within a save


@dataclass(frozen=True)
class SavedTable:
    """Row-wise state has one column for each of `column_starts`."""

    rows: int
    dim: int
    column_starts: list[int]


@dataclass(frozen=True)
class Manifest:
    """`optimizer` is `None` for a save of an inference plan."""

    save: str
    optimizer: Optimizer | None
    steps: int
    learning_rate: float | None
    tables: dict[str, SavedTable]

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / FILE_NAME
        if not path.is_file():
            raise InvalidInput(f"{folder}: there is no complete checkpoint here ({FILE_NAME} is missing)")
        text = read_text(path)
        try:
            data = json.loads(text)
            format_version(data["format_version"], FORMAT_VERSION)
            if not SAVE_NAME.fullmatch(data["save"]):
                raise InvalidInput(f"{data['save']!r} is not the name of a save")
            return cls(
                data["save"],
                data["optimizer"] and choice("optimizer", data["optimizer"], Optimizer),
                whole_number("steps", data["steps"], 0, 2**63),
                data["learning_rate"] and checked_learning_rate(data["learning_rate"]),
                {name: SavedTable(**table) for name, table in data["tables"].items()},
            )
        except InvalidInput as error:
            raise InvalidInput(f"{path}: {error}") from None
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise InvalidInput(f"{path}: it is damaged ({type(error).__name__}: {error})") from None

    def write(self, folder: Path) -> None:
        with atomic_writer(folder / FILE_NAME) as file:
            json.dump({"format_version": FORMAT_VERSION, **asdict(self)}, file)

    def require_fit(self, plan: Plan, with_state: bool) -> None:
        for table in plan.job.tables:
            saved = self.tables.get(table.name)
            if saved is None:
                raise PlanMismatch(f"the checkpoint has no table {table.name!r}")
            if (saved.rows, saved.dim) != (table.rows, table.dim):
                raise PlanMismatch(
                    f"table {table.name!r} is {saved.rows} x {saved.dim} in the checkpoint, "
                    f"and {table.rows} x {table.dim} in the plan"
                )
        if with_state and self.optimizer is not plan.job.optimizer:
            raise PlanMismatch(
                f"the checkpoint has the state of {self.optimizer or 'no optimizer'}, and the plan uses "
                f"{plan.job.optimizer}; pass weights_only=True to start the state anew"
            )


def keys_of(table: str, state_names: tuple[str, ...]) -> list[str]:
    """The names of a table's tensors in the distributed checkpoint."""
    return [f"{table}.{part}" for part in ("weight", *state_names)]
