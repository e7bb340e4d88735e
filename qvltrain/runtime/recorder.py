"""Records work as a CUDA graph, again and again in one run, without disturbing training's cached memory."""

import functools
from collections.abc import Callable

import torch

# The allocator cannot release its cache during a capture, so this much must be free before one.
HEADROOM_BYTES = 2 * 2**30


class Recorder:
    """All captures share a stream, and so a cuBLAS workspace, and a memory pool, where each overwrites the others."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)
        self.newest: torch.cuda.CUDAGraph | None = None  # It keeps the pool alive.

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        # `torch.cuda.graph` always empties the cache, which slows the next training pass.
        limit = torch.cuda.get_per_process_memory_fraction(self.device) * torch.cuda.mem_get_info(self.device)[1]
        free = min(torch.cuda.mem_get_info(self.device)[0], limit - torch.cuda.memory_reserved(self.device))
        if free < HEADROOM_BYTES:
            torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            # Thread-local, because the loader's thread pins memory meanwhile.
            graph.capture_begin(None if self.newest is None else self.newest.pool(), capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self.stream)
        self.newest = graph
        return graph.replay


recorder = functools.cache(Recorder)
