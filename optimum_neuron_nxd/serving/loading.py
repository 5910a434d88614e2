"""Opening the model to serve: an export as it is, or a checkpoint at shapes that fit."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import psutil

from optimum_neuron_nxd import hardware
from optimum_neuron_nxd.api.causal_lm import NeuronModelForCausalLM
from optimum_neuron_nxd.api.drafting import speculator_for
from optimum_neuron_nxd.backends.neuron import host
from optimum_neuron_nxd.checkpoint.source import Source
from optimum_neuron_nxd.checkpoint.tokenizer import load_tokenizer
from optimum_neuron_nxd.config import DTYPE_NAMES, NxDNeuronConfig
from optimum_neuron_nxd.errors import InputError
from optimum_neuron_nxd.export import migration
from optimum_neuron_nxd.export.exported import read_program
from optimum_neuron_nxd.plan.buckets import with_buckets
from optimum_neuron_nxd.plan.fit import obstacles_on
from optimum_neuron_nxd.plan.memory import Memory
from optimum_neuron_nxd.plan.program import Program
from optimum_neuron_nxd.serving.served import Served
from optimum_neuron_nxd.serving.settings import Settings
from optimum_neuron_nxd.store.folder import NEURON_CONFIG

_BATCH = 8
_SPECULATION_LENGTH = 5
_SHORTEST_LENGTH = 128
_SHAPES = ("batch_size", "sequence_length", "tensor_parallel_size", "auto_cast_type", "quantization", "instance_type")


def load(settings: Settings) -> Served:
    drafts = bool(settings.assistant_model or settings.prompt_lookup_num_tokens)
    model = _open(settings, {"speculation_length": settings.speculation_length or _SPECULATION_LENGTH * drafts})
    assistant = None
    if settings.assistant_model:
        config = model.neuron_config
        # It is reached as the model is. An export keeps its own shapes, and a checkpoint takes the model's.
        shared = {name: getattr(settings, name) for name in ("host", "backend", "token", "cache_dir")}
        shapes = {"batch_size": config.batch_size, "sequence_length": config.sequence_length}
        assistant = _open(Settings(settings.assistant_model, **shared), shapes | {"tp_degree": config.tp_degree})
    exported = model._exported
    exported.engine.speculator = speculator_for(
        exported, assistant, settings.num_assistant_tokens, settings.prompt_lookup_num_tokens
    )
    return Served.of(model, load_tokenizer(exported.checkpoint.source), settings)


def _open(settings: Settings, if_exporting: dict[str, Any]) -> NeuronModelForCausalLM:
    reach: dict[str, Any] = {name: getattr(settings, name) for name in ("revision", "token", "cache_dir", "subfolder")}
    source = Source(settings.model, **reach)
    home = source.fetch([NEURON_CONFIG, "config.json"])
    reach["revision"] = source.commit
    if (home / NEURON_CONFIG).exists() and migration.read_record(source) is None:
        check_agreement(settings, read_program(source).neuron_config)
        return NeuronModelForCausalLM.from_pretrained(settings.model, backend=settings.backend, **reach)
    config = fitting_config(settings, source)
    buckets: dict[str, Any] = {}
    if "batch_size" in if_exporting:  # the default buckets were for other shapes
        buckets = dict.fromkeys(["prefill_chunk_size", "prefill_buckets", "batch_buckets", "length_buckets"])
    config = dataclasses.replace(config, **buckets, **if_exporting)
    check_agreement(settings, with_buckets(config))
    return NeuronModelForCausalLM.export(settings.model, config, backend=settings.backend, **reach)


def check_agreement(settings: Settings, config: NxDNeuronConfig) -> None:
    """Settings cannot change an export, so those that describe one must describe this one."""
    has = {
        "batch_size": config.batch_size,
        "sequence_length": config.sequence_length,
        "tensor_parallel_size": config.tp_degree,
        "quantization": config.quantization,
        "speculation_length": config.speculation_length,
        "auto_cast_type": DTYPE_NAMES[config.torch_dtype],
    }
    conflicts = {name: f"{name} {value}" for name, value in has.items() if getattr(settings, name) not in (None, value)}
    if settings.instance_type is not None:
        chip = hardware.chip_of(hardware.instance_name(settings.instance_type))
        if config.target is None or hardware.chip_of(config.target) != chip:
            conflicts["instance_type"] = f"instance_type {config.target or 'unset'}"
    if settings.max_input_tokens and settings.max_input_tokens > config.sequence_length:
        conflicts["max_input_tokens"] = f"sequence_length {config.sequence_length}"
    if settings.max_num_batched_tokens and settings.max_num_batched_tokens < (config.prefill_chunk_size or 0):
        conflicts["max_num_batched_tokens"] = f"prefill_chunk_size {config.prefill_chunk_size}"
    if conflicts:
        sentences = (
            f"{settings.origins[name]} is {getattr(settings, name)}, but the export has {value}."
            for name, value in conflicts.items()
        )
        raise InputError(f"{' '.join(sentences)} Leave the setting out, or export again.")


def fitting_config(settings: Settings, source: Source) -> NxDNeuronConfig:
    """The given shapes, and for the others the largest that fit. If none do, exporting says what would."""
    options = {name: getattr(settings, name) for name in _SHAPES}
    recorded = migration.read_record(source) is not None  # optimum-neuron's export has shapes of its own
    if settings.backend != "cpu" and settings.instance_type is None and (here := host.detect()):
        options["instance_type"] = here.instance_type
        if settings.tensor_parallel_size is None and not recorded:
            degrees = hardware.instances_of(here.instance_type)[-1].tp_degrees
            options["tensor_parallel_size"] = max((degree for degree in degrees if degree <= here.cores), default=1)
    config = migration.settings_for(source, None, options)
    raw = migration.config_of(source, None)
    for batch, length in [(config.batch_size, config.sequence_length)] if recorded else _shapes(settings, config):
        program = Program.of(raw, dataclasses.replace(config, batch_size=batch, sequence_length=length))
        if (most := settings.max_num_batched_tokens) and most < (program.neuron_config.prefill_chunk_size or 0):
            smaller = dataclasses.replace(config, batch_size=batch, sequence_length=length, prefill_chunk_size=most)
            program = Program.of(raw, smaller)
        if _fits(program):
            break
    return program.neuron_config


def _shapes(settings: Settings, config: NxDNeuronConfig) -> Iterator[tuple[int, int]]:
    """Ever smaller. The batch gives way first, since a short length refuses requests and a small batch queues them."""
    batch, length = settings.batch_size or _BATCH, config.sequence_length
    yield batch, length
    while settings.batch_size is None and batch > 1:
        batch //= 2
        yield batch, length
    while settings.sequence_length is None and length // 2 >= _SHORTEST_LENGTH:
        length //= 2
        yield batch, length


def _fits(program: Program) -> bool:
    memory = Memory.of(program, program.build())
    if target := program.neuron_config.target:
        return not obstacles_on(target, memory)
    return memory.ranks * (memory.weights + memory.state) <= psutil.virtual_memory().available
