"""Normalisation."""

import torch
from torch import Tensor, nn

from optimum_neuron_nxd.layers import ops
from optimum_neuron_nxd.layers.sharding import weight


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = weight(width, dtype=dtype)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.eps)
