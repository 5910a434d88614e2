"""`NeuronModelForFeatureExtraction`."""

from typing import Any

from optimum_neuron_nxd.api.base import NeuronModel, refuse_other_inputs
from optimum_neuron_nxd.api.inputs import Batch


class NeuronModelForFeatureExtraction(NeuronModel):
    """A compiled model with no head."""

    _task = "feature-extraction"

    def forward(self, input_ids: Any, *, attention_mask: Any = None, return_dict: bool = True, **kwargs: Any) -> Any:
        """The `last_hidden_state` of every position, [batch, length, width], with zeros at padding."""
        from transformers.modeling_outputs import BaseModelOutput

        refuse_other_inputs(kwargs)
        batch = Batch.of(input_ids, attention_mask)
        with self._lock:
            hidden = batch.spread(self._exported.reader.project(batch.prompts())).to(self.dtype)
        return (hidden,) if return_dict is False else BaseModelOutput(last_hidden_state=hidden)
