"""The gated feed-forward block."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from optimum_neuron_nxd.checkpoint.model_config import ModelConfig
from optimum_neuron_nxd.config import NxDNeuronConfig
from optimum_neuron_nxd.errors import CheckpointError
from optimum_neuron_nxd.layers.linear import ColumnParallelLinear, RowParallelLinear
from optimum_neuron_nxd.layers.sharding import Split

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "swish": F.silu,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
}


class GatedMLP(nn.Module):
    def __init__(self, config: ModelConfig, neuron_config: NxDNeuronConfig) -> None:
        super().__init__()
        if config.hidden_act not in ACTIVATIONS:
            raise CheckpointError(
                f"config.json: hidden_act {config.hidden_act!r} is not supported. These are: {', '.join(ACTIVATIONS)}."
            )
        self.activation = ACTIVATIONS[config.hidden_act]
        width, bias = config.hidden_size, config.mlp_bias
        inner = Split.even(config.intermediate_size, neuron_config.tp_degree)
        self.gate_up_proj = ColumnParallelLinear(width, {"gate_proj": inner, "up_proj": inner}, bias, neuron_config)
        self.down_proj = RowParallelLinear(inner, width, bias, neuron_config)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x)
        return self.down_proj(self.activation(gate) * up)
