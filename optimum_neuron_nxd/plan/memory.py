"""The memory that a program needs on each core and on the host."""

from dataclasses import dataclass

from optimum_neuron_nxd.hardware import GIB
from optimum_neuron_nxd.layers.attention import Attention
from optimum_neuron_nxd.layers.decoder import Decoder
from optimum_neuron_nxd.layers.linear import Matrix
from optimum_neuron_nxd.plan.program import Program
from optimum_neuron_nxd.plan.work import state_bytes, weight_bytes

# Allowances, none of them measured on a device.
RUNTIME = GIB // 2  # on a core: the graphs' code, the runtime's microcode, and buffers for transfers and collectives
PROCESS = 2 * GIB  # on the host: the operating system, Python and torch
COMPILER = 8 * GIB  # on the host: one run of neuronx-cc
_TRACED_COPIES = 3  # of a rank's tensors while it is traced
_SAMPLER_COPIES = 4  # of the logits, alive at once


@dataclass(frozen=True)
class Memory:
    """Bytes. Weights and state are counted from the modules; scratch and the host's needs are estimates."""

    weights: int  # of one rank, padding included
    state: int
    scratch: int
    ranks: int

    @classmethod
    def of(cls, program: Program, model: Decoder) -> "Memory":
        return cls(weight_bytes(model), state_bytes(model), RUNTIME + _activations(program, model), model.ranks)

    @property
    def core(self) -> int:
        return self.weights + self.state + self.scratch

    @property
    def host_to_compile(self) -> int:
        """Only one rank is traced."""
        return _TRACED_COPIES * (self.weights + self.state) + COMPILER + PROCESS

    @property
    def host_to_load(self) -> int:
        """The SDK takes the weights of all ranks in one call."""
        return self.ranks * self.weights + PROCESS


def _activations(program: Program, model: Decoder) -> int:
    """The temporaries of the largest graph. Layers run in turn and graphs do too, so only one of each counts."""
    modules = list(model.layers.modules())
    attentions = [module for module in modules if isinstance(module, Attention)]
    heads = max((attention.o_proj.inputs.local // attention.head_dim for attention in attentions), default=0)
    position = max((2 * attention.cache.keys[0, :, 0].nbytes for attention in attentions), default=0)
    widest = max((max(module.weight.shape) for module in modules if isinstance(module, Matrix)), default=0)
    sizes = []
    for graph in program.graphs:
        tokens = graph.batch * graph.tokens
        scores = 2 * 4 * tokens * heads * graph.attended  # in float32, before and after the softmax
        gathered = graph.batch * graph.attended * position
        products = 2 * 4 * tokens * widest
        logits = _SAMPLER_COPIES * 4 * graph.batch * model.vocab
        sizes.append(scores + gathered + products + logits)
    return max(sizes)
