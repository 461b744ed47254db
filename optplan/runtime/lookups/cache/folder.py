"""A rank's part of `storage_dir`, which one run at a time may use."""

import fcntl
import gc
import mmap
import os
import secrets
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from optplan.models.common.errors import StorageError
from optplan.runtime.lookups.cache.kernels import Bytes

PAGE_BYTES = 4096

_SIGNATURE = b"optplan rows, format "
_HEADER = _SIGNATURE + b"1\n"
_SUFFIX = ".rows"
_SMALL_FILE_SHARE_OF_MEMORY = 1 / 16
_HELD: "weakref.WeakValueDictionary[tuple[int, int], Folder]" = weakref.WeakValueDictionary()


class Folder:
    """Holds the lock for as long as it lives. The system drops the lock of a run that is killed."""

    @classmethod
    def of(cls, storage_dir: Path, rank: int) -> "Folder":
        """A run's lookups share one `storage_dir` object, and get one folder. An equal path is another run's."""
        folder = _HELD.get((id(storage_dir), rank))
        if folder is None:
            folder = _HELD[id(storage_dir), rank] = cls(storage_dir, rank)
        return folder

    def __init__(self, storage_dir: Path, rank: int) -> None:
        self.path = storage_dir / f"rank-{rank}"
        self._storage_dir = storage_dir  # while it lives, no other object has its id
        with _naming_failures(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o666)
            release = weakref.finalize(self, _unlock, lock, os.getpid())
            try:
                _lock(lock, storage_dir)
                self._remove_leftovers()
            except BaseException:
                release()
                raise

    def new_path(self) -> Path:
        return self.path / f"{secrets.token_hex(8)}{_SUFFIX}"

    def _remove_leftovers(self) -> None:
        leftovers = sorted(self.path.glob(f"*{_SUFFIX}"))
        for path in leftovers:
            with path.open("rb") as file:
                start = file.read(len(_HEADER))
            if not _HEADER.startswith(start):  # a kill may have left less than a header
                origin = "a newer optplan" if start.startswith(_SIGNATURE) else "something other than optplan"
                raise StorageError(f"{path} was written by {origin}; move it away, or choose another storage_dir")
        for path in leftovers:
            path.unlink()
        if leftovers:
            warnings.warn(
                f"{self.path}: removed the working files of an earlier run; only a checkpoint carries rows over",
                stacklevel=2,
            )


class MappedFile:
    """A sparse file of a fixed size, mapped into memory as `content`.

    Touching a part of a mapping that has no disk behind it kills the process. So every part is first written through
    `write`, where a full disk is an ordinary error, and `check` comes before each use.
    """

    def __init__(self, folder: Folder, size: int) -> None:
        self.path = folder.new_path()
        self._folder = folder
        self._size = PAGE_BYTES + size
        # Linux caches a large write as one unit, and writes all of it back once a row in it changes. That saves page
        # faults in a file that can stay dirty in memory, but would rewrite the whole of a larger one in every step.
        is_small = size < _SMALL_FILE_SHARE_OF_MEMORY * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._write_unit = self._size if is_small else PAGE_BYTES
        self._header = _HEADER + secrets.token_bytes(16)
        with _naming_failures(self.path):
            self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
            self._close = weakref.finalize(self, os.close, self._descriptor)
            try:
                self.write(-PAGE_BYTES, np.frombuffer(self._header, np.uint8))
                os.ftruncate(self._descriptor, self._size)
                mapping = mmap.mmap(self._descriptor, self._size)
            except BaseException:
                self.remove()
                raise
        mapping.madvise(mmap.MADV_RANDOM)
        self.content: Bytes = np.frombuffer(mapping, np.uint8, offset=PAGE_BYTES)

    def check(self) -> None:
        if not self._close.alive:
            raise StorageError(f"{self.path} is closed")
        if os.fstat(self._descriptor).st_size != self._size:
            raise self.damaged("truncated or replaced")
        if os.pread(self._descriptor, len(self._header), 0) != self._header:
            raise self.damaged("overwritten")

    def damaged(self, how: str) -> StorageError:
        return StorageError(f"{self.path} was {how} during the run, so its rows are lost; restart from a checkpoint")

    def write(self, offset: int, data: Bytes) -> None:
        rest, offset = data.reshape(-1).data, PAGE_BYTES + offset
        with _naming_failures(self.path):
            while rest:
                written = os.pwrite(self._descriptor, rest[: self._write_unit - offset % PAGE_BYTES], offset)
                rest, offset = rest[written:], offset + written

    def read_ahead(self, offset: int, size: int) -> None:
        os.posix_fadvise(self._descriptor, PAGE_BYTES + offset, size, os.POSIX_FADV_WILLNEED)

    def sync(self) -> None:
        with _naming_failures(self.path):
            os.fdatasync(self._descriptor)

    def remove(self) -> None:
        """Deletes the file, and lets go of its folder."""
        if self._close.alive:
            self.path.unlink(missing_ok=True)
            self._close()
            del self._folder


def _lock(descriptor: int, storage_dir: Path) -> None:
    for _ in range(2):
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        gc.collect()  # the holder may be a run that this process has dropped
    raise StorageError(f"storage_dir {storage_dir} is in use by another run; close that one, or choose another folder")


def _unlock(descriptor: int, owner: int) -> None:
    if os.getpid() == owner:  # closing is not enough: forked workers, such as a DataLoader's, share the lock
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


@contextmanager
def _naming_failures(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot keep rows in {error.filename or path}: {error.strerror or error}") from None
