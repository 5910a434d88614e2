"""A checkpoint, opened: its small files are read and its tensors are listed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optimum_neuron_nxd.checkpoint.source import COMPANION_FILES, TOKENIZER_FILES, Source, matching
from optimum_neuron_nxd.checkpoint.tensors import Stored, open_tensors
from optimum_neuron_nxd.errors import CheckpointError
from optimum_neuron_nxd.files import read_json


def read_config(source: Source) -> dict[str, Any]:
    path = source.fetch(["config.json"]) / "config.json"
    if not path.is_file():
        raise CheckpointError(f"{Path(source.name, source.subfolder)} has no config.json, so it is not a checkpoint.")
    return read_json(path)


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    companions: dict[str, bytes]  # the configuration and tokenizer files, which an export copies unchanged
    generation: dict[str, Any] | None  # the content of generation_config.json
    has_tokenizer: bool
    tensors: dict[str, Stored]

    @classmethod
    def open(cls, source: Source) -> "Checkpoint":
        folder = source.fetch(COMPANION_FILES)
        companions = {
            path.relative_to(folder).as_posix(): path.read_bytes() for path in matching(folder, COMPANION_FILES)
        }
        generation = read_json(folder / "generation_config.json") if "generation_config.json" in companions else None
        return cls(source, companions, generation, bool(matching(folder, TOKENIZER_FILES)), open_tensors(source))
