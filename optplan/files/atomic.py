"""Writes a file whole or not at all."""

import errno
import os
import re
import shutil
import socket
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from optplan.models.common.errors import InvalidInput
from optplan.models.common.text_files import FilePath, require_path

_HOST = f"{zlib.crc32(socket.gethostname().encode()):08x}"
_A_DAY = 24 * 3600


@contextmanager
def atomic_writer(path: FilePath) -> Iterator[TextIO]:
    """Opens a UTF-8 file that replaces `path` once the block ends without an error, and not before."""
    with _naming_failures(path):
        if _is_stream(path):
            with open(path, "w", encoding="utf-8") as stream:
                yield stream
            return
        with _draft(path) as (draft, target):
            with draft.open("w", encoding="utf-8", newline="\n") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)


def check_writable(path: FilePath) -> None:
    """Raises `InvalidInput` now if `atomic_writer` would later, so that no work is lost."""
    with _naming_failures(path):
        if not _is_stream(path):
            with _draft(path):
                pass


def sync_folder(path: Path) -> None:
    """Makes the names in a folder outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _is_stream(path: FilePath) -> bool:
    """Pipes and devices, such as /dev/stdout, must be written to and never replaced."""
    return Path(path).is_fifo() or Path(path).is_char_device()


@contextmanager
def _draft(path: FilePath) -> Iterator[tuple[Path, Path]]:
    target = Path(os.path.realpath(path))
    if target.is_dir() or os.fspath(path).endswith(os.sep):
        raise IsADirectoryError(errno.EISDIR, "it is a folder")
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, f"there is no folder {target.parent}")
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "it is read-only")
    _remove_abandoned_drafts(target.parent)
    draft = target.with_name(f".optplan-{_HOST}-{os.getpid()}-{os.urandom(8).hex()}.tmp")
    draft.touch(exist_ok=False)
    try:
        yield draft, target
    finally:
        draft.unlink(missing_ok=True)


def _remove_abandoned_drafts(folder: Path) -> None:
    """Removes what killed writers left. Whether another host's writer lives is unknown, so its draft gets a day."""
    for draft in folder.glob(".optplan-*.tmp"):
        with suppress(OSError):  # it is another user's, or another writer has just removed it
            local = re.match(rf"\.optplan-{_HOST}-(\d{{1,9}})-", draft.name)
            if time.time() - draft.stat().st_mtime > _A_DAY or (local and _has_ended(int(local[1]))):
                draft.unlink()


def _has_ended(process: int) -> bool:
    try:
        if os.name == "posix":  # elsewhere, signal 0 is not a mere question
            os.kill(process, 0)
    except ProcessLookupError:
        return True
    return False


@contextmanager
def _naming_failures(path: FilePath) -> Iterator[None]:
    require_path(path)
    try:
        yield
    except OSError as error:
        raise InvalidInput(f"{path}: cannot write it: {error.strerror or error}") from None
