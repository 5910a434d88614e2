"""Training on stock torch.distributed: `parallelize` for a trainer of your own, and the recipes."""

import importlib.metadata

from optimum_neuron_nxd.errors import BackendError

if importlib.metadata.version("transformers").startswith("4."):
    raise BackendError(
        "Training needs transformers 5. Install '.[training]' in an environment without the Neuron SDK, which needs 4."
    )

from optimum_neuron_nxd.training.model import parallelize
from optimum_neuron_nxd.training.recipes import Qwen3NextLora, Qwen3NextPretrain, Qwen3NextSft, Sft
from optimum_neuron_nxd.training.trainer import train

__all__ = ["Qwen3NextLora", "Qwen3NextPretrain", "Qwen3NextSft", "Sft", "parallelize", "train"]
