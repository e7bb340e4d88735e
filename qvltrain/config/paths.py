"""Paths that users write."""

import os
from pathlib import Path

from qvltrain.errors import UserError


def user_path(path: str | os.PathLike[str], key: str) -> Path:
    """With a leading ~ expanded. `key` is the config key, flag or variable that gave the path."""
    try:
        return Path(path).expanduser()
    except (RuntimeError, ValueError):
        user = Path(path).parts[0]
        advice = f"; for a path in your own, write ~/{os.fspath(path)[1:]}" if user != "~" else ""
        raise UserError(f"{key}: {user} names no user's home folder{advice}") from None


def export_hint(folder: Path) -> str:
    """For the end of a message about a folder that holds no model or adapter, as it may be a run's."""
    return f". Did you mean the run's export, {folder / 'final'}?" if (folder / "final").is_dir() else ""
