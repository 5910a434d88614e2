"""Refusing sizes that no machine holds, and those that this host does not, before anything is allocated."""

import contextlib
import resource
import sys
from pathlib import Path

import psutil

from optimum_neuron_nxd.checkpoint.model_config import ModelConfig
from optimum_neuron_nxd.config import NxDNeuronConfig
from optimum_neuron_nxd.errors import BackendError, CheckpointError, InputError
from optimum_neuron_nxd.report import gigabytes

_MOST_PARAMETERS = 2**42
_MOST_CACHED = 2**56  # values. A little further on, a tensor's bytes no longer count in 64 bits.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_sizes(config: ModelConfig, settings: NxDNeuronConfig) -> None:
    """By arithmetic alone, since even building such a model on the meta device can fail."""
    layers, sparse = config.num_hidden_layers, len(config.options.get("sparse_layers", ()))
    rows = {
        "vocab_size": config.vocab_size,
        "the number and size of its heads": 2 * layers * config.num_attention_heads * config.head_dim,
        "intermediate_size": 2 * (layers - sparse) * config.intermediate_size,
        "the number and size of its experts": sparse and 3 * sparse * config.num_experts * config.moe_intermediate_size,
    }
    if (least := config.hidden_size * sum(rows.values())) > _MOST_PARAMETERS:
        raise CheckpointError(
            f"config.json describes a model of over {least:.0e} parameters, which no instance holds. "
            f"Check its width, its number of layers, and {max(rows, key=rows.__getitem__)}."
        )
    if settings.slots * settings.sequence_length * config.num_key_value_heads * config.head_dim > _MOST_CACHED:
        raise InputError("No instance holds a cache of this size. Lower --batch_size or --sequence_length.")


def available_memory() -> int:
    """What this process can still take without swapping, within a container's limit and its own."""
    return _within_limits(psutil.virtual_memory().available)


def require_memory(needed: int, what: str, fix: str) -> None:
    """Linux grants more than it has, and kills the process with no message when the memory is first written."""
    memory = psutil.virtual_memory()
    # Swap counts, since slow is better than refused. macOS compresses, and adds swap as it needs it.
    room = _within_limits(memory.total if sys.platform == "darwin" else memory.available + psutil.swap_memory().free)
    if needed > room:
        raise BackendError(f"{what} needs {gigabytes(needed)} of host memory, and {gigabytes(room)} is free. {fix}")


def _within_limits(room: int) -> int:
    used = psutil.Process().memory_info()
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            room = min(room, int(Path(path).read_text()) - used.rss)
    for kind, taken in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, getattr(used, "data", 0))):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            room = min(room, limit - taken)
    return max(0, room)
