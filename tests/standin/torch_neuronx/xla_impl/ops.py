import torch

from optimum_neuron_nxd.backends.rehearsal import torch_xla_trace
from optimum_neuron_nxd.layers import ops


class RmsNorm:
    @staticmethod
    def apply(x, weight, eps, dim):
        assert (x.dtype, type(eps), dim) == (torch.float32, float, x.ndim - 1)
        return torch_xla_trace.replacements(1)[ops.rms_norm](x, weight, eps)
