"""Mistral: Llama with a sliding window."""

from typing import Any, ClassVar

from optimum_neuron_nxd.models.llama import LlamaNxDModelForCausalLM


class MistralNxDModelForCausalLM(LlamaNxDModelForCausalLM):
    _config_defaults: ClassVar[dict[str, Any]] = {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }
    _config_fixed: ClassVar[dict[str, Any]] = {
        "attention_bias": False,
        "mlp_bias": False,
        "use_sliding_window": True,
        "max_window_layers": 0,
    }
