"""File operations that leave the old state or the new one, wherever the process is killed."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from qvltrain.errors import RunFault


def partial_name(path: Path) -> Path:
    """Where something is written before it takes its real name."""
    return path.with_name(f".{path.name}.partial")


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        # Some network file systems cannot do this for a folder.
        if not path.is_dir():
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def writing(path: Path, comfort: str = "") -> Iterator[None]:
    """Turn a full disk, or the like, into one message."""
    try:
        yield
    except OSError as error:
        raise RunFault(f"cannot write {path}: {error.strerror or error}" + (comfort and f". {comfort}")) from None


def write_atomically(path: Path, text: str) -> None:
    partial = partial_name(path)
    with writing(path):
        partial.write_text(text, encoding="utf-8")
        sync(partial)
        partial.replace(path)


def replace_folder(new: Path, target: Path) -> None:
    """What stood at `target` is deleted only once `new` has taken its place."""
    sync(new)
    old = _hide(target)
    new.rename(target)
    sync(target.parent)
    shutil.rmtree(old, ignore_errors=True)


def discard(folder: Path) -> None:
    """Rename first, so that an interruption leaves no half-deleted folder under a real name."""
    shutil.rmtree(_hide(folder), ignore_errors=True)


def _hide(folder: Path) -> Path:
    hidden = folder.with_name(f".{folder.name}.discarded")
    shutil.rmtree(hidden, ignore_errors=True)
    if folder.exists():
        folder.rename(hidden)
    return hidden


def sweep(folder: Path, name: str) -> None:
    """Remove what killed runs left of folders whose names match the pattern `name`."""
    for ending in ("partial", "discarded"):
        for leftover in folder.glob(f".{name}.{ending}"):
            shutil.rmtree(leftover, ignore_errors=True)
