"""A folder of versions. Each is written under another name and then renamed, so it appears whole or not at all."""

import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from optplan.files.atomic import sync_folder
from optplan.models.common.errors import InvalidInput, about
from optplan.models.common.text_files import FilePath, require_path
from optplan.published.index import File, Index, Part, decode, encode

INDEX = "index.json"
_DRAFT, _TRASH = ".optplan-draft-", ".optplan-trash-"


class Folder:
    """Any number of processes may read it while one job writes."""

    def __init__(self, path: FilePath) -> None:
        require_path(path)
        self.path = Path(path).resolve()

    def versions(self) -> list[int]:
        with _naming_failures(self.path, "read"):
            found = (re.fullmatch(r"version-([0-9]{8}|[1-9][0-9]{8,17})", name) for name in os.listdir(self.path))
            return sorted(int(match[1]) for match in found if match)

    def newest(self) -> int:
        if not (versions := self.versions()):
            raise InvalidInput(f"{self.path}: no version has been published there")
        return versions[-1]

    def index(self, version: int) -> Index:
        if not (folder := self._folder_of(version)).is_dir():
            raise InvalidInput(f"{self.path}: version {version} is missing")
        with _naming_failures(folder / INDEX, "read"), about(folder / INDEX):
            if (index := decode((folder / INDEX).read_bytes())).version != version:
                raise InvalidInput(f"is that of version {index.version}")
        return index

    def newest_run(self) -> str | None:
        """That of the newest version whose index can be read."""
        return next((index.run for index in map(self._sound_index, reversed(self.versions())) if index), None)

    def ends_with(self, index: Index) -> bool:
        """Whether this is the newest version, and all that it rests on are there."""
        needed = list(range(index.base, index.version + 1))
        found = self._sound_index(index.version) if self.versions()[-len(needed) :] == needed else None
        return found is not None and found.id == index.id

    def read(self, index: Index, file: File) -> bytes:
        path = self._folder_of(index.version) / file.name
        with _naming_failures(path, "read"):
            if (size := path.stat().st_size) != file.bytes:
                raise InvalidInput(f"{path}: is damaged: it has {size:,} bytes, and should have {file.bytes:,}")
            data = path.read_bytes()
        if hashlib.sha256(data).hexdigest() != file.sha256:
            raise InvalidInput(f"{path}: is damaged: it does not match its checksum")
        return data

    def way_to(self, version: int, held: Index | None = None) -> Iterator[Index]:
        """The versions that take a reader from the one that it holds to this one, by way of the last full one.

        It yields those that come before a missing or damaged one, and then raises.
        """
        if held and version <= held.version and self.index(held.version).id == held.id:
            return
        first = held.version + 1 if held and version > held.version else 1
        way: list[Index | InvalidInput] = []
        for number in reversed([number for number in self.versions() if first <= number <= version]):
            try:
                way.append(index := self.index(number))
            except InvalidInput as error:
                way.append(error)
            else:
                if index.is_full and (not held or index.run == held.run):
                    break
        for step in reversed(way):
            if isinstance(step, InvalidInput):
                raise step
            self._require_successor(step, held)
            yield (held := step)
        if not held or held.version != version:
            raise InvalidInput(f"{self.path}: version {version} is missing")

    def new_draft(self) -> "Draft":
        """Also clears away what killed writers have left. A writer that still lives will fail, and leave nothing."""
        with _naming_failures(self.path, "write"):
            self.path.mkdir(parents=True, exist_ok=True)
            for left in [*self.path.glob(f"{_TRASH}*"), *self.path.glob(f"{_DRAFT}*")]:
                self._remove(left)
            (path := self.path / f"{_DRAFT}{secrets.token_hex(8)}").mkdir()
        return Draft(path)

    def commit(self, draft: "Draft", index: Index) -> None:
        """The rename fails if another writer has taken the number."""
        _write(draft.path / INDEX, encode(index))
        with _naming_failures(self._folder_of(index.version), "write"):
            sync_folder(draft.path)
            draft.path.rename(self._folder_of(index.version))
            sync_folder(self.path)

    def prune(self, keep: int, base: int) -> None:
        """Removes the oldest full versions with their deltas, until at most `keep` are left or `base` is the oldest."""
        versions = self.versions()
        older = map(self._sound_index, (version for version in versions[-keep:] if version < base))
        first = next((index.version for index in older if index and index.is_full), base)
        with _naming_failures(self.path, "remove old versions from"):
            for version in reversed(versions) if len(versions) > keep else ():  # so that no delta outlives its parent
                if version < first:
                    self._remove(self._folder_of(version))

    def _require_successor(self, index: Index, held: Index | None) -> None:
        if held and index.run != held.run:
            raise InvalidInput(
                f"{self.path}: version {index.version} is from another run than version {held.version}; "
                "to serve that run, open the folder anew"
            )
        if not index.is_full and (held is None or held.version != index.version - 1):
            raise InvalidInput(f"{self.path}: version {index.version - 1} is missing, and the next one is its delta")
        if not index.is_full and held and index.parent != held.id:
            raise InvalidInput(f"{self.path}: version {index.version} is the delta of another version {held.version}")

    def _sound_index(self, version: int) -> Index | None:
        try:
            return self.index(version)
        except InvalidInput:
            return None

    def _remove(self, path: Path) -> None:
        """It vanishes at once, so that nobody finds a part of it."""
        shutil.rmtree(path.rename(self.path / f"{_TRASH}{secrets.token_hex(8)}"), ignore_errors=True)

    def _folder_of(self, version: int) -> Path:
        return self.path / f"version-{version:08}"


class Draft:
    """A version that is being written, by any number of processes."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def write(self, name: str, data: bytes, parts: tuple[Part, ...] = ()) -> File:
        _write(self.path / name, data)
        return File(name, len(data), hashlib.sha256(data).hexdigest(), parts)

    def discard(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def _write(path: Path, data: bytes) -> None:
    with _naming_failures(path, "write"), path.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def _naming_failures(path: Path, verb: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInput(f"{path}: cannot {verb} it: {error.strerror or error}") from None
