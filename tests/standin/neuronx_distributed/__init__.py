"""A strict stand-in for the parts of the Neuron SDK that the neuron back end calls.

It keeps the signatures and rules of neuronx-distributed 0.18, traces with the real torch-xla, and runs the HLO on the
CPU. STANDIN_DEVICE names the target of the device that it pretends to have, if any.
"""

from neuronx_distributed.trace.builder import ModelBuilder
from neuronx_distributed.trace.context import NxDParallelState
from neuronx_distributed.trace.model import NxDModel

__all__ = ["ModelBuilder", "NxDModel", "NxDParallelState"]
