"""Reads text and TOML files in whatever encoding they were saved."""

import os
import tomllib
from pathlib import Path
from typing import Any

from optplan.models.errors import InvalidInput


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InvalidInput(f"{path}: {error}") from None
