"""Norms, each fused with the residual addition before it."""

from torch import Tensor, nn

from qvltrain.models.layers.linear import parameter
from qvltrain_kernels.pointwise import Pointwise


class RMSNorm(nn.Module):
    offset = 0.0  # added to the weight

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = parameter(width)
        self.eps = eps

    def forward(self, x: Tensor, update: Tensor | None, ops: Pointwise) -> tuple[Tensor, Tensor]:
        """x + update, and its norm."""
        if update is None:
            return x, self.of(x, ops)
        return ops.add_rms_norm(x, update, self.weight, self.eps, self.offset)

    def of(self, x: Tensor, ops: Pointwise) -> Tensor:
        return ops.rms_norm(x, self.weight, self.eps, self.offset)

    @staticmethod
    def weight_dividing_output(weight: Tensor, divisor: float) -> Tensor:
        """The weight with which this kind of norm gives its output divided by `divisor`."""
        return weight / divisor


class OffsetRMSNorm(RMSNorm):
    """Multiplies by 1 + weight."""

    offset = 1.0

    @staticmethod
    def weight_dividing_output(weight: Tensor, divisor: float) -> Tensor:
        return (weight.double() / divisor + (1 / divisor - 1)).to(weight.dtype)


class LayerNorm(nn.Module):
    eps = 1e-6

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = parameter(width)
        self.bias = parameter(width)

    def forward(self, x: Tensor, update: Tensor | None, ops: Pointwise) -> tuple[Tensor, Tensor]:
        """x + update, and its norm."""
        if update is None:
            return x, self.of(x, ops)
        return ops.add_layer_norm(x, update, self.weight, self.bias, self.eps)

    def of(self, x: Tensor, ops: Pointwise) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self.eps)
