"""The folder that holds indexes, converted data files and downloaded media."""

import contextlib
import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from qvltrain.config.data import DataConfig
from qvltrain.errors import UserError


def cache_folder(config: DataConfig) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qvltrain"
    return Path(config.cache_dir or os.environ.get("QVLTRAIN_CACHE") or default).expanduser().absolute()


def cache_name(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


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
