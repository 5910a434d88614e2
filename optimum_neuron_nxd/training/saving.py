"""Writing a trained model as transformers and peft read it."""

import collections
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from optimum_neuron_nxd.checkpoint.checkpoint import is_tokenizer_file, write_companions
from optimum_neuron_nxd.checkpoint.tensors import index_name
from optimum_neuron_nxd.errors import InputError
from optimum_neuron_nxd.files import json_bytes, user_path, write_json
from optimum_neuron_nxd.store.atomic import locked, replacing
from optimum_neuron_nxd.training.blueprint import Blueprint
from optimum_neuron_nxd.training.ranks import is_first, writing

_SHARD_BYTES = 2**31


def companions_of(blueprint: Blueprint, dtype: torch.dtype) -> dict[str, bytes]:
    """The tokenizer as it came, and config.json in the spelling that it came in."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    text, raw = blueprint.text_config, blueprint.raw
    config: dict[str, Any] = dict(raw) if raw.get("text_config") is None else json.loads(text.to_json_string())
    family = MODEL_FOR_CAUSAL_LM_MAPPING[type(text)].__name__.removesuffix("ForCausalLM")
    config["architectures"] = [family + ("ForTokenClassification" if blueprint.critic else "ForCausalLM")]
    config |= dict.fromkeys({"dtype", "torch_dtype"} & config.keys() or ["dtype"], str(dtype).removeprefix("torch."))
    if blueprint.critic:
        config.pop("num_labels", None)
        config |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}, "classifier_dropout": 0.0}
        config.pop("token_classification_bias", None)
    kept = {
        name: content
        for name, content in blueprint.companions.items()
        if is_tokenizer_file(name) or (name == "generation_config.json" and not blueprint.critic)
    }
    return kept | {"config.json": json_bytes(config)}


def write_checkpoint(
    directory: str | os.PathLike[str],
    companions: Mapping[str, bytes],
    weights: Iterable[tuple[str, Tensor]],
    file: str = "model.safetensors",
) -> None:
    """Every rank calls it, since reading `weights` may take them all. The folder appears whole or not at all."""
    target, weights = user_path(directory).resolve(), iter(weights)
    with writing(directory):
        if is_first() and (obstacle := _obstacle(target, companions)):
            raise InputError(f"{directory} {obstacle}, so it is left alone. Give a new folder.")
    with writing(directory):
        try:
            if is_first():
                with locked(target), replacing(target) as folder:
                    write_companions(folder, companions)
                    _write_weights(folder, weights, file)
        except OSError:
            collections.deque(weights, 0)  # the other ranks are still sending them
            raise
        collections.deque(weights, 0)


def _obstacle(target: Path, companions: Mapping[str, bytes]) -> str | None:
    if not target.is_dir():
        return "is a file" if target.exists() else None
    if target.is_mount() or target == Path.cwd():
        return "cannot be replaced"
    ours = {name.partition("/")[0] for name in companions}
    others = (path.name for path in target.iterdir() if path.name not in ours and ".safetensors" not in path.name)
    return next((f"holds {name}, which is no part of this checkpoint" for name in others), None)


def _write_weights(folder: Path, weights: Iterable[tuple[str, Tensor]], file: str) -> None:
    """An adapter's file is never cut into shards, since peft reads none."""
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    filled = total = 0

    def flush() -> None:
        try:
            save_file(held, folder / str(len(shards)), {"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        shards.append(list(held))
        held.clear()

    for name, tensor in weights:
        if held and filled + tensor.nbytes > _SHARD_BYTES and file.startswith("model"):
            flush()
            filled = 0
        held[name], filled, total = tensor.contiguous(), filled + tensor.nbytes, total + tensor.nbytes
    flush()

    homes: dict[str, str] = {}
    for at, names in enumerate(shards):
        home = file if len(shards) == 1 else f"model-{at + 1:05}-of-{len(shards):05}.safetensors"
        (folder / str(at)).rename(folder / home).chmod(folder.stat().st_mode & 0o666)  # safetensors' are private
        homes |= dict.fromkeys(names, home)
    if len(shards) > 1:
        write_json(folder / index_name(file), {"metadata": {"total_size": total}, "weight_map": homes})
