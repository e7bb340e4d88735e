"""The errors that are the user's to fix."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A fault in the config or the data. The CLI prints the message alone and exits with status 2."""


class RowError(UserError):
    """A fault in one row. Whoever knows the row's file and line puts them in front."""


class OutOfMemory(UserError):
    """The one such error that strikes a single rank, without the others knowing."""


class RunFault(RuntimeError):
    """A failure of the run whose message says all there is to say. The CLI prints it alone and exits with status 1."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence naming the known word nearest to a mistyped one, or nothing."""
    near = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean {near[0]}?" if near else ""
