"""Keeps the cache within its size, without taking a file from a job that runs.

Each job holds a lock on a lease, a file that lists what it uses. The lock ends with the job, however that ends.
"""

import contextlib
import fcntl
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from filelock import FileLock

from qvltrain.data.cache import unusable

# The folder may be one that the user keeps other files in.
OURS = re.compile(r"((index|rows|run|job|tokenizer)-|media/[0-9a-f]{2}/)[0-9a-f]{32}(\.[\w.]+)?")
LISTED = "."  # A lease's last line, once the job knows all that it uses.


class Lease:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._alone():
                (folder / "leases").mkdir(exist_ok=True)
                self._file = open(folder / "leases" / f"{uuid.uuid4().hex}.lease", "w")  # noqa: SIM115
                # Where the file system has no locks, every lease counts as held.
                with contextlib.suppress(OSError):
                    fcntl.flock(self._file, fcntl.LOCK_EX)
        except OSError as error:
            raise unusable(folder, error) from None

    def release(self) -> None:
        """Forked workers share the lock, which lasts until the last of them is gone too."""
        with contextlib.suppress(OSError):
            self._file.close()

    def keep_only(self, used: Iterable[Path], limit: float, is_needed: Callable[[Path], bool]) -> None:
        """List what this job uses, and delete the files that were used longest ago until `limit` bytes are left.

        Whatever `is_needed` stays too. Nothing is deleted while another job indexes; that job prunes when it is done.
        """
        try:
            with self._alone():
                for path in used:
                    print(path.relative_to(self.folder), file=self._file)
                    # Indexes know a download by its times, so those stay.
                    if path.parent == self.folder:
                        with contextlib.suppress(OSError):
                            os.utime(path)
                print(LISTED, file=self._file, flush=True)
                leases = list(self._held_leases())
                if all(names[-1:] == [LISTED] for _, names in leases):
                    self._prune(leases, limit, is_needed)
        except OSError as error:
            raise unusable(self.folder, error) from None

    def _alone(self) -> FileLock:
        return FileLock(self.folder / "prune.lock")

    def _held_leases(self) -> Iterator[tuple[float, list[str]]]:
        """The time and the list of each. The others are deleted."""
        for path in (self.folder / "leases").glob("*.lease"):
            with open(path) as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except OSError:
                    yield path.stat().st_mtime, file.read().splitlines()
                else:
                    with contextlib.suppress(OSError):
                        path.unlink()

    def _prune(self, leases: list[tuple[float, list[str]]], limit: float, is_needed: Callable[[Path], bool]) -> None:
        in_use = {name for _, names in leases for name in names}
        oldest_lease = min((time for time, _ in leases), default=0.0)
        files = sorted(self._files())
        excess = sum(size for *_, size, _ in files) - limit
        for _, written, size, name in files:
            if excess <= 0:
                return
            # A job may download more as it runs, such as a picture that a tool returns.
            if name in in_use or (name.startswith("media/") and written >= oldest_lease):
                continue
            if not is_needed(self.folder / name):
                with contextlib.suppress(OSError):
                    (self.folder / name).unlink()
                    excess -= size

    def _files(self) -> Iterator[tuple[float, float, int, str]]:
        """When each was last used and written, its size and its name."""
        for path in (*self.folder.iterdir(), *self.folder.glob("media/*/*")):
            if OURS.fullmatch(name := path.relative_to(self.folder).as_posix()):
                with contextlib.suppress(FileNotFoundError):
                    status = path.stat()
                    yield max(status.st_atime, status.st_mtime), status.st_mtime, status.st_size, name
