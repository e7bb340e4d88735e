"""The files that a command writes."""

import os
from collections.abc import Iterable
from pathlib import Path

from qvltrain.config.paths import user_path
from qvltrain.data.files.formats import SUFFIXES
from qvltrain.errors import UserError

CONFIG_FORMATS = (".yaml", ".yml")
OTHER_FORMATS = (*(suffix for suffix in SUFFIXES if suffix not in (".jsonl", ".ndjson", ".json")), *CONFIG_FORMATS)


def jsonl_target(output: str | os.PathLike[str]) -> Path:
    """Refuse a name that promises something else."""
    path = user_path(output, "--output")
    if str(path) == "-" or path.name.lower().endswith(OTHER_FORMATS):
        raise UserError(f"--output: the rows are written to a file of plain JSON lines; name a .jsonl file, not {path}")
    return path.absolute()


def page_target(html: str | os.PathLike[str]) -> Path:
    """A page replaces its file, so refuse the name of data or of a config."""
    path = user_path(html, "--html")
    if path.name.lower().endswith((*SUFFIXES, *CONFIG_FORMATS)):
        raise UserError(f"--html: the page is written as HTML; name a .html file, not {path}")
    return path


def prepare_target(path: Path, flag: str, in_use: Iterable[Path]) -> None:
    """Make its folder. Refuse a path that the command cannot write, or whose file it needs otherwise."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise UserError(f"{flag}: {path} is {'a folder' if os.path.isdir(path) else 'not a plain file'}")
    if os.path.realpath(path) in map(os.path.realpath, in_use):
        raise UserError(f"{flag}: {path} is read or written by this command already; name another file")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"{flag}: cannot write {path}: {error.strerror}") from None
