"""A launcher's environment variables, set for one library and put back before they mislead another."""

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def temporary_variables(*restored: str, **values: int) -> Iterator[None]:
    """Sets `values` for the block. They and the `restored` names, which the block may set, end as they began."""
    before = {name: os.environ.get(name) for name in (*restored, *values)}
    os.environ.update({name: str(value) for name, value in values.items()})
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
