"""What earlier releases wrote. The folders in `stored` are never made again: each later release must open them."""

from pathlib import Path

import pytest

from optimum_neuron_nxd import NeuronModelForCausalLM, pipeline

STORED = Path(__file__).with_name("stored")
# What that release generated, and transformers 5 too. transformers 4 misreads the config, so it is no oracle here.
TEXT = [5, 6, 7, 8, 9, 21, 95, 38, 1, 21, 185, 95, 97]


@pytest.mark.parametrize(("name", "settings"), [("bf16", (2, None, 0)), ("int8", (1, "int8", 3))])
def test_an_export_of_format_1(name, settings):
    model = NeuronModelForCausalLM.from_pretrained(STORED / f"export-1-{name}", backend="cpu")
    config = model.neuron_config
    assert (config.tp_degree, config.quantization, config.speculation_length) == settings
    assert model.generate([TEXT[:5]], max_new_tokens=8).tolist() == [TEXT]
    assert model.score([[5, 6, 7]]).logprobs.max() < 0
    assert pipeline(model=model)("Hi", max_new_tokens=2)[0]["generated_text"].startswith("Hi")
