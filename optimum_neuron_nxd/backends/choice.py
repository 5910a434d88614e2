"""Choosing a back end."""

from optimum_neuron_nxd.backends.protocol import Backend
from optimum_neuron_nxd.errors import BackendError, InputError
from optimum_neuron_nxd.report import logger

NAMES = ("auto", "cpu", "neuron")


def choose(name: str, target: str | None = None) -> Backend:
    """`target` is an instance type that the user has just asked to compile for."""
    if name not in NAMES:
        raise InputError(f"Unknown back end {name!r}. Choose from {', '.join(NAMES)}.")
    if name == "neuron" or (name == "auto" and target):
        raise BackendError("Compiling for Neuron is not available. Add --backend cpu to rehearse this plan.")
    if name == "auto":
        logger.warning("No Neuron SDK here: using the cpu back end.")
    from optimum_neuron_nxd.backends.cpu.backend import CpuBackend

    return CpuBackend()
