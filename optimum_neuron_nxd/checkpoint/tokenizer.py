"""Loading a checkpoint's tokenizer."""

import tempfile
from pathlib import Path
from typing import Any

from optimum_neuron_nxd.checkpoint.checkpoint import read_companions, write_companions
from optimum_neuron_nxd.checkpoint.source import COMPANION_FILES, TOKENIZER_FILES, Source, matching
from optimum_neuron_nxd.errors import CheckpointError, InputError
from optimum_neuron_nxd.files import read_json


def load_tokenizer(source: Source) -> Any:
    if source.base is None:
        return _load(source, source.fetch(COMPANION_FILES))
    # transformers reads config.json too, so give it the folder that an export will be.
    with tempfile.TemporaryDirectory() as folder:
        write_companions(Path(folder), read_companions(source))
        return _load(source, Path(folder))


def _load(source: Source, folder: Path) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if not matching(folder, TOKENIZER_FILES):
        raise CheckpointError(f"{source.name} has no tokenizer. Add one with tokenizer.save_pretrained().")
    settings = read_json(folder / "tokenizer_config.json") if (folder / "tokenizer_config.json").exists() else {}
    # transformers 5 writes a name for the generic class that 4 does not know.
    loader = PreTrainedTokenizerFast if settings.get("tokenizer_class") == "TokenizersBackend" else AutoTokenizer
    try:
        return loader.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises Exception itself
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"The tokenizer of {source.name} cannot be loaded ({type(error).__name__}: {reason}). "
            "Mend its files or download them again."
        ) from error


def encode_chat(tokenizer: Any, messages: list[dict[str, Any]], **options: Any) -> list[int]:
    """The prompt that asks for the assistant's next message."""
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, **{"add_generation_prompt": True, **options})
    except Exception as error:  # a template is a program, and refuses messages by raising what it likes
        raise InputError(f"The model's chat template rejects these messages: {error}") from error
    return tokenizer.encode(text, add_special_tokens=False)
