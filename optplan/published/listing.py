"""What `optplan show` says of a folder of versions."""

from typing import Any

from optplan.display.text import Block, Grid, as_text, counted
from optplan.models.common.errors import InvalidInput
from optplan.models.common.units import format_bytes
from optplan.published.folder import Folder
from optplan.published.index import Index

_MOST_LINES = 20


class Listing:
    """Reads the indexes, and none of the rows.

    Attributes:
        fault: Why the indexes do not lead to the newest version, if they do not.
    """

    def __init__(self, folder: Folder) -> None:
        self._path, self._indexes, self._unreadable = folder.path, [], []
        newest = folder.newest()
        for version in folder.versions():
            try:
                self._indexes.append(folder.index(version))
            except InvalidInput as error:
                self._unreadable.append(str(error))
        self.fault: InvalidInput | None = None
        try:
            list(folder.way_to(newest))
        except InvalidInput as error:
            self.fault = error

    def as_data(self) -> dict[str, Any]:
        tables = self._indexes[-1].tables if self._indexes else ()
        return {
            "versions": [_summary(index) for index in self._indexes],
            "tables": [{"name": each.name, "rows": each.rows, "dim": each.dim, "ids": each.ids} for each in tables],
            "unreadable": self._unreadable,
        }

    def describe(self, full: bool = False) -> str:
        data, total = self.as_data(), format_bytes(sum(index.bytes for index in self._indexes))
        blocks: list[Block] = [f"{self._path}: {counted(len(self._indexes), 'version')}, {total}"]
        for noun, align in (("version", "><<>>><<"), ("table", "<>><")):
            lines = data[f"{noun}s"]
            if shown := lines if full else lines[-_MOST_LINES:]:
                cells = [[f"{each:,}" if isinstance(each, int) else each for each in line.values()] for line in shown]
                blocks.append(Grid([title.replace("name", "table") for title in shown[0]], align, cells))
            if len(shown) < len(lines):
                blocks.append(f"--full also lists the {counted(len(lines) - len(shown), noun)} before these.")
        return as_text([*blocks, *self._unreadable])


def _summary(index: Index) -> dict[str, Any]:
    return {
        "version": index.version,
        "kind": "full" if index.is_full else "delta",
        "dtype": ", ".join(dict.fromkeys(table.dtype for table in index.tables)),
        "rows": sum(part.rows for part in index.parts),
        "evicted": sum(part.evicted for part in index.parts),
        "bytes": index.bytes,
        "time": index.time,
        "run": index.run,
    }
