"""Readies a GPU on threads while the process imports Lightning: CUDA's context, cuBLAS and the Triton kernels.

A first step would compile its kernels one after another. Here each kind of sublayer runs once, on zeros and on a thread
of its own, as do the loss, the update and each of our attention kernels. Nothing remains but the compiled code.
"""

import contextlib
import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from qvltrain.config import Config
from qvltrain.models.blueprint import Blueprint
from qvltrain.models.layers.backends import attention_by_shape, choose_attention
from qvltrain.models.layers.block import blocks_of
from qvltrain.models.layers.sublayer import Context, Sublayer
from qvltrain.parallel.engines.engine import materialise
from qvltrain.parallel.engines.replicated import ALIGNMENT
from qvltrain.runtime.devices import local_devices
from qvltrain.runtime.memory import prefer_expandable_segments
from qvltrain.runtime.precision import resolve_precision, working_dtype
from qvltrain_kernels import pointwise
from qvltrain_kernels.accumulate import accumulate_
from qvltrain_kernels.adamw import AdamWStep, adamw_
from qvltrain_kernels.attention import Segments
from qvltrain_kernels.cross_entropy import weighted_loss
from qvltrain_kernels.dispatch import triton_runs_on

Trial = Callable[[], None]

LENGTHS = (200, 312)
TOKENS = sum(LENGTHS)


@contextlib.contextmanager
def warming_up(config: Config) -> Iterator[None]:
    """Nothing in here may fork."""
    prefer_expandable_segments()
    devices = local_devices(config.trainer)
    device = devices[int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0"))) % len(devices)]
    if device.type != "cuda" or not triton_runs_on(device) or config.model.compile != "auto":
        yield
        return
    config.write_demo()
    dtype = working_dtype(resolve_precision(config.trainer.precision, on_gpu=True))
    trials = trials_for(config, device, dtype)
    with ThreadPoolExecutor(len(trials)) as threads:
        started = threads.submit(_start, device)

        def run(trial: Trial) -> None:
            started.result()
            torch.cuda.set_device(device)
            # Of a model that is too large, the run itself has more to say.
            with contextlib.suppress(torch.OutOfMemoryError):
                trial()

        outcomes = threads.map(run, trials)
        yield
        list(outcomes)
    torch.cuda.set_device(device)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)


def trials_for(config: Config, device: torch.device, dtype: torch.dtype) -> list[Trial]:
    # New tokens change no kernel, and would load the tokenizer.
    blueprint = Blueprint(dataclasses.replace(config.model, new_tokens=[]), config.seed, config.needs.head != "none")
    model, text, vision = blueprint.skeleton, blueprint.architecture.text, blueprint.architecture.vision
    trained, ops = set(blueprint.trained), pointwise.fused()
    for name, value in model.named_parameters():
        value.requires_grad_(name in trained)
    towers = [_Tower(model.language, text.hidden, text.heads, text.kv_heads, text.head_dim, len(text.rope_axes), True)]
    if vision is not None:
        assert model.visual is not None
        head_dim = vision.hidden // vision.heads
        towers.append(_Tower(model.visual, vision.hidden, vision.heads, vision.heads, head_dim, head_dim // 2, False))
    trials: list[Trial] = [functools.partial(trial, device, dtype) for trial in (_sum_gradients, _update)]
    if config.needs.head == "logits":
        trials.append(functools.partial(_take_loss, text.vocabulary, device, dtype))
    for tower in towers:
        parts = {type(part): part for block in blocks_of(tower.module) for part in block.parts()}
        trials += [functools.partial(tower.run, part, ops, device, dtype) for part in parts.values()]
        # Under sequence parallelism a rank has other numbers of heads.
        if choose_attention(config.model.attention, device, dtype)[1] is attention_by_shape:
            trials += tower.attention_trials(device, dtype) * (config.parallel.sequence == 1)
    return trials


def _start(device: torch.device) -> None:
    """What all trials need, and each would otherwise do for itself."""
    from triton.runtime import cache, driver

    torch.zeros(1, device=device)
    driver.active.get_current_device()
    cache.triton_key()


def _take_loss(vocabulary: int, device: torch.device, dtype: torch.dtype) -> None:
    hidden, head = (torch.zeros(rows, 16, device=device, dtype=dtype) for rows in (16, vocabulary))
    labels, weights = (torch.zeros(16, device=device, dtype=kind) for kind in (torch.int64, torch.float32))
    weighted_loss(hidden.requires_grad_(), head, labels, weights)


def _sum_gradients(device: torch.device, dtype: torch.dtype) -> None:
    total = torch.zeros(ALIGNMENT, device=device)
    accumulate_(total, total.to(dtype))
    accumulate_(total, total.clone(), scale=total.sum())


def _update(device: torch.device, dtype: torch.dtype) -> None:
    master, grad, *moments = torch.zeros(4, ALIGNMENT, device=device)
    step = AdamWStep(1, 0.0, 0.9, 0.9, 1.0, 0.0, 1.0, clear=False)
    adamw_(master, master.to(dtype), grad, moments[0], moments[1], step)


@dataclasses.dataclass(frozen=True)
class _Tower:
    module: nn.Module
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    frequencies: int
    causal: bool

    @property
    def has_backward(self) -> bool:
        return self.causal or any(
            value.requires_grad for block in blocks_of(self.module) for value in block.parameters()
        )

    def attention_trials(self, device: torch.device, dtype: torch.dtype) -> list[Trial]:
        from qvltrain_kernels.attention_triton import HEAD_SIZES, KERNELS, run_on_zeros

        numbers = range(len(KERNELS) if self.has_backward else 1) if self.head_dim in HEAD_SIZES else ()
        shape = self.heads, self.kv_heads, self.head_dim, self.causal
        return [functools.partial(run_on_zeros, number, *shape, device, dtype) for number in numbers]

    def run(self, part: nn.Module, ops: pointwise.Pointwise, device: torch.device, dtype: torch.dtype) -> None:
        """A norm or a sublayer, on the meta device."""
        part = _with_zeros(part, device, dtype)
        x = torch.zeros(TOKENS, self.hidden, device=device, dtype=dtype, requires_grad=self.has_backward)
        angles = torch.zeros(TOKENS, self.frequencies, device=device)
        context = Context(angles, angles, Segments(list(LENGTHS)), _no_attention, ops)
        total = part(x, context, None).sum() if isinstance(part, Sublayer) else torch.stack(part(x, x, ops)).sum()
        if total.requires_grad:
            # Autograd has one thread for a GPU, where all trials would queue.
            with torch.autograd.set_multithreading_enabled(False):
                total.backward()


def _with_zeros(part: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """A copy whose matrices adjoin as under `ddp`, since kernels are compiled for their inputs' strides."""
    part = copy.deepcopy(part)
    values = sorted(part.parameters(), key=lambda value: (-value.ndim, value.requires_grad))
    sizes = [-(-value.numel() // ALIGNMENT) * ALIGNMENT for value in values]
    for value, room in zip(values, torch.zeros(sum(sizes), device=device, dtype=dtype).split(sizes)):
        materialise(value, room[: value.numel()])
    return part


def _no_attention(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query + (key + value)[:, :1]
