"""Which class serves which task."""

import importlib
from typing import Any

CLASS_NAMES = {
    "text-generation": "NeuronModelForCausalLM",
    "text2text-generation": "NeuronModelForSeq2SeqLM",
    "feature-extraction": "NeuronModelForFeatureExtraction",
    "text-classification": "NeuronModelForSequenceClassification",
    "token-classification": "NeuronModelForTokenClassification",
}


def class_for(task: str) -> Any:
    return getattr(importlib.import_module(__name__.partition(".")[0]), CLASS_NAMES[task])
