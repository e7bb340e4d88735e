"""Norms and GELU, in interchangeable forms: plain, our Triton kernels, compiled and Liger's.

The compiled functions hold no module and no collective, so they work unchanged under every sharding engine, and one
graph serves every layer and every token count. But the host takes longer over a call than the GPU does.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

GRAPHS_PER_FUNCTION = 64


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    """Multiplies by offset + weight. In 16 bits that sum would round most of a small weight away."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    gain = offset + weight.to(wide.dtype) if offset else weight
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * gain).to(x.dtype)


def add_rms_norm(x: Tensor, update: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> tuple[Tensor, Tensor]:
    x = x + update
    return x, rms_norm(x, weight, eps, offset)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    if x.is_cpu and x.dtype.itemsize < 4:
        # PyTorch's CPU kernel would sum the gradients of weight and bias over the tokens in 16 bits.
        return F.layer_norm(x.float(), weight.shape, weight.float(), bias.float(), eps).to(x.dtype)
    return F.layer_norm(x, weight.shape, weight, bias, eps)


def add_layer_norm(x: Tensor, update: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x = x + update
    return x, layer_norm(x, weight, bias, eps)


def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


@dataclass(frozen=True)
class Pointwise:
    name: str = "plain"
    rms_norm: Callable[..., Tensor] = rms_norm
    add_rms_norm: Callable[..., tuple[Tensor, Tensor]] = add_rms_norm
    layer_norm: Callable[..., Tensor] = layer_norm
    add_layer_norm: Callable[..., tuple[Tensor, Tensor]] = add_layer_norm
    gelu_tanh: Callable[..., Tensor] = gelu_tanh


@functools.cache
def fused() -> Pointwise:
    from qvltrain_kernels import gelu_triton, norm_triton

    norms = (norm_triton.rms_norm, norm_triton.add_rms_norm, norm_triton.layer_norm, norm_triton.add_layer_norm)
    return Pointwise("Triton", *norms, gelu_triton.gelu_tanh)


def compile_for_any_token_count(function: Callable[..., Any]) -> Callable[..., Any]:
    # The option fuses both gradients of a norm into one pass at any token count, instead of guarding on the count.
    graph = torch.compile(
        function, fullgraph=True, dynamic=False, options={"triton.mix_order_reduction_non_strict_mode": True}
    )

    def call(*arguments: Any) -> Any:
        # Each width, precision and pattern of frozen inputs is a graph. Newer versions keep this limit per thread,
        # and backward has a thread of its own.
        if torch._dynamo.config.recompile_limit < GRAPHS_PER_FUNCTION:
            torch._dynamo.config.recompile_limit = GRAPHS_PER_FUNCTION
        if not torch.is_grad_enabled():
            # One inference graph then serves frozen towers, validation and recomputation alike.
            arguments = tuple(a.detach() if isinstance(a, Tensor) else a for a in arguments)
        for argument in arguments:
            if isinstance(argument, Tensor) and argument.ndim > 1:
                torch._dynamo.maybe_mark_dynamic(argument, 0)
        return graph(*arguments)

    return call


@functools.cache
def compiled() -> Pointwise:
    functions = (rms_norm, add_rms_norm, layer_norm, add_layer_norm, gelu_tanh)
    return Pointwise("compiled", *(compile_for_any_token_count(function) for function in functions))


@functools.cache
def liger() -> Pointwise:
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    # "gemma" casting is Liger's name for float32 arithmetic throughout.
    def liger_rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
        return LigerRMSNormFunction.apply(x, weight, eps, offset, "gemma", False, None)

    def liger_add_rms_norm(
        x: Tensor, update: Tensor, weight: Tensor, eps: float, offset: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        normed, total = LigerFusedAddRMSNormFunction.apply(update, x, weight, eps, offset, "gemma", False)
        return total, normed

    def liger_add_layer_norm(x: Tensor, update: Tensor, *norm: Any) -> tuple[Tensor, Tensor]:
        x = x + update
        return x, LigerLayerNormFunction.apply(x, *norm)

    return Pointwise("liger", liger_rms_norm, liger_add_rms_norm, LigerLayerNormFunction.apply, liger_add_layer_norm)
