"""What earlier releases wrote. The folders in `stored` are never made again: each later release must open them."""

from pathlib import Path

import pytest

from optimum_neuron_nxd import NeuronModelForCausalLM, pipeline
from tests import tiny

STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize(("name", "settings"), [("bf16", (2, None, 0)), ("int8", (1, "int8", 3))])
def test_an_export_of_format_1(name, settings):
    model = NeuronModelForCausalLM.from_pretrained(STORED / f"export-1-{name}", backend="cpu")
    config, original = model.neuron_config, tiny.Tiny(STORED / "export-1-bf16")
    assert (config.tp_degree, config.quantization, config.speculation_length) == settings
    assert model.generate([[5, 6, 7, 8, 9]], max_new_tokens=8).tolist() == [original.greedy([5, 6, 7, 8, 9], 8)]
    assert model.score([[5, 6, 7]]).logprobs.max() < 0
    assert pipeline(model=model)("Hi", max_new_tokens=2)[0]["generated_text"].startswith("Hi")
