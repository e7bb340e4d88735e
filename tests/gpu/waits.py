"""Catches code that makes the host wait for the GPU."""

import contextlib
import warnings

import torch


@contextlib.contextmanager
def no_waits_in(files):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        watch_for_waits("warn")
        try:
            yield
        finally:
            watch_for_waits("default")
    waits = [w for w in caught if "synchronizing" in str(w.message) and w.filename.endswith(files)]
    places = [f"{wait.filename}:{wait.lineno}" for wait in waits]
    assert not places, places


def watch_for_waits(mode):
    if torch.cuda.is_available():
        torch.cuda.set_sync_debug_mode(mode)
