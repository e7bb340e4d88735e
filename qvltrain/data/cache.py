"""The folder that holds indexes, tokenizers, converted data files and downloaded media."""

import contextlib
import functools
import hashlib
import json
import os
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from qvltrain.config.data import DataConfig
from qvltrain.config.paths import user_path
from qvltrain.errors import UserError

# What reading an .npz file raises where it is missing, cut short or overwritten.
DAMAGED_ARCHIVE = (OSError, ValueError, KeyError, EOFError, NotImplementedError, zipfile.BadZipFile)


def cache_folder(config: DataConfig) -> Path:
    for key, name in (("data.cache_dir", config.cache_dir), ("QVLTRAIN_CACHE", os.environ.get("QVLTRAIN_CACHE"))):
        if name:
            return user_path(name, key).absolute()
    return user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "XDG_CACHE_HOME").absolute() / "qvltrain"


def cache_name(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


@functools.cache
def code_digest(*patterns: str) -> str:
    """Of the package's files that match, so that nothing is reused which other code has made."""
    files = [file for pattern in patterns for file in sorted(Path(__file__).parents[1].glob(pattern))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def file_stamp(path: str | Path) -> str:
    """Changes when the file does; empty where there is none."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """A file in the cache that appears whole or not at all."""
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "wb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        raise unusable(path.parent, error) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def unusable(folder: Path, error: OSError) -> UserError:
    return UserError(f"data.cache_dir: cannot use {folder}: {error.strerror or error}")
