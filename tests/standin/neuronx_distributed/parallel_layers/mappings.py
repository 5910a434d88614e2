from neuronx_distributed.trace import context
from optimum_neuron_nxd.backends.rehearsal import torch_xla_trace
from optimum_neuron_nxd.layers import ops


def reduce_from_tensor_model_parallel_region(input_, process_group=None):
    return torch_xla_trace.replacements(context.current.world_size)[ops.all_reduce](input_)


def gather_from_tensor_model_parallel_region(input_, process_group=None):
    return torch_xla_trace.replacements(context.current.world_size)[ops.all_gather](input_)
