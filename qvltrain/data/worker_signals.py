"""Keeps loader workers alive through a signal to the whole job, so that their rank can finish its step and save."""

import multiprocessing
import os
import signal
import threading

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
SECONDS_BETWEEN_LOOKS = 0.2


def leave_signals_to_the_rank(worker: int) -> None:
    """A `worker_init_fn`. The worker ends when its rank tells it to, or is gone."""
    rank = multiprocessing.parent_process()
    if rank is not None and hasattr(signal, "sigtimedwait"):
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        threading.Thread(target=_follow, args=(rank.pid, os.getppid()), daemon=True).start()


def _follow(rank: int, parent: int) -> None:
    # An orphan would hold the rank's sockets open, and so hide its death from the other ranks.
    while os.getppid() == parent:
        received = signal.sigtimedwait(STOP_SIGNALS, SECONDS_BETWEEN_LOOKS)
        if received is not None and (received.si_signo, received.si_pid) == (signal.SIGTERM, rank):
            break
    os._exit(0)
