"""A model with its compiled graphs: making one from a checkpoint, opening a saved one, and saving."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

from optimum_neuron_nxd.backends.protocol import Backend
from optimum_neuron_nxd.checkpoint.checkpoint import Checkpoint, read_config
from optimum_neuron_nxd.checkpoint.source import Source
from optimum_neuron_nxd.checkpoint.tokenizer import load_tokenizer
from optimum_neuron_nxd.config import DTYPE_NAMES, NxDNeuronConfig
from optimum_neuron_nxd.engine.engine import Engine
from optimum_neuron_nxd.errors import CheckpointError
from optimum_neuron_nxd.files import json_bytes
from optimum_neuron_nxd.plan.program import Program
from optimum_neuron_nxd.report import logger
from optimum_neuron_nxd.store import folder
from optimum_neuron_nxd.store.cache import graphs_for


@dataclasses.dataclass
class Exported:
    program: Program
    checkpoint: Checkpoint
    backend: Backend
    graphs: Path

    @classmethod
    def compile(
        cls,
        source: Source,
        neuron_config: NxDNeuronConfig,
        backend: Backend,
        raw_config: dict[str, Any] | None = None,
        use_cache: bool = True,
    ) -> "Exported":
        """`raw_config` stands in for the checkpoint's config.json. All that can be checked is, before compiling."""
        config = read_config(source) if raw_config is None else raw_config
        program = Program.of(
            config, dataclasses.replace(neuron_config, checkpoint_id=source.name, checkpoint_revision=source.commit)
        )
        model = program.build()
        checkpoint = Checkpoint.open(source)
        if raw_config is not None:
            checkpoint.companions["config.json"] = json_bytes(raw_config)
        program.convert(model, checkpoint.tensors)
        if checkpoint.has_tokenizer:
            load_tokenizer(source)
        settings = program.neuron_config
        logger.info(
            f"Exporting {source.name} ({program.config.model_type}) for the {backend.name} back end: "
            f"{DTYPE_NAMES[settings.torch_dtype]}, batch size {settings.batch_size}, sequence length "
            f"{settings.sequence_length}, tensor parallel size {settings.tp_degree}, {len(program.graphs)} graphs"
        )
        return cls(program, checkpoint, backend, graphs_for(program, backend, use_cache=use_cache))

    @classmethod
    def open(cls, source: Source, backend: Backend) -> "Exported":
        program = read_program(source)
        checkpoint = Checkpoint.open(source)
        shipped = source.fetch([f"{folder.COMPILED}/*"]) / folder.COMPILED
        return cls(program, checkpoint, backend, graphs_for(program, backend, shipped))

    @functools.cached_property
    def engine(self) -> Engine:
        """Loads the weights, on first use."""
        return Engine(self.program, self.backend.load(self.program, self.graphs, self.checkpoint.tensors))

    def save(self, directory: str | os.PathLike[str]) -> None:
        target = folder.check_target(directory)
        in_place = target == self.checkpoint.source.local
        folder.write(target, self.checkpoint, self.program.neuron_config, self.graphs)
        if in_place:  # the files that we knew are gone
            self.checkpoint = Checkpoint.open(Source(target))


def read_program(source: Source) -> Program:
    """What an export holds, from its two configuration files."""
    home = source.fetch([folder.NEURON_CONFIG, "config.json"])
    raw_config = read_config(source)
    if not (home / folder.NEURON_CONFIG).exists():
        raise CheckpointError(
            f"{source.name} is not an export: it has no {folder.NEURON_CONFIG}. "
            "Run `optimum-cli export neuron` on it first, or pass export=True to from_pretrained."
        )
    return Program.of(raw_config, folder.read_neuron_config(home))
