"""Picks the kernels that a run's device, precision and settings allow."""

import importlib.util

import torch

from qvltrain.config.schema import ModelConfig
from qvltrain.errors import UserError
from qvltrain.models.layers.backends import choose_attention
from qvltrain.models.layers.linear import most_bf16_tokens
from qvltrain.parallel.engines.engine import Engine
from qvltrain.parallel.ulysses import Ulysses
from qvltrain_kernels import pointwise
from qvltrain_kernels.dispatch import triton_runs_on


def choose_kernels(engine: Engine, config: ModelConfig) -> str:
    """Give the engine's model its kernels and its sequence-parallel group, and say which."""
    model, mesh = engine.model, engine.mesh
    fused = engine.device.type == "cuda" and triton_runs_on(engine.device)
    if config.compile is True:
        model.ops = pointwise.compiled()
    elif fused and config.compile == "auto":
        model.ops = pointwise.fused()
    elif fused:
        if importlib.util.find_spec("liger_kernel") is None:
            raise UserError("model.compile: false needs the liger-kernel package on a GPU; auto does not")
        model.ops = pointwise.liger()
    attention, model.attention = choose_attention(config.attention, engine.device, engine.dtype)
    if mesh.sequence_size > 1:
        model.sequence_group = Ulysses(mesh.sequence_group)
    description = f"{model.ops.name} norms and activations, {attention} attention"
    if config.fp8:
        _check_float8(engine)
        description += f", FP8 in passes of over {most_bf16_tokens(model.architecture.text.hidden):,} tokens"
    return description


def _check_float8(engine: Engine) -> None:
    if engine.device.type != "cuda" or torch.cuda.get_device_capability(engine.device) < (8, 9):
        raise UserError("model.fp8: needs a GPU from Ada or Hopper on")
    if engine.dtype != torch.bfloat16:
        raise UserError("model.fp8: needs trainer.precision=bf16-mixed")
    if not triton_runs_on(engine.device):
        raise UserError("model.fp8: needs the triton package")
