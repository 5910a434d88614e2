"""The programs of an encoder alone, and of an encoder with a decoder.

An encoder reads a whole input in one step, so here `prefill_buckets` are the lengths that inputs are padded to.
"""

import dataclasses
import functools
from typing import cast

import numpy as np
import torch

from optimum_neuron_nxd.checkpoint.model_config import ModelConfig
from optimum_neuron_nxd.config import NxDNeuronConfig
from optimum_neuron_nxd.errors import InputError
from optimum_neuron_nxd.layers import ops
from optimum_neuron_nxd.layers.biased import CausalAttention, CrossAttention
from optimum_neuron_nxd.layers.cache import ROW_WIDTH
from optimum_neuron_nxd.layers.cost import Cost, cost_of
from optimum_neuron_nxd.layers.decoder import Decoder
from optimum_neuron_nxd.layers.encoder_decoder import EncoderDecoder, EncoderOnly
from optimum_neuron_nxd.models.registry import Family
from optimum_neuron_nxd.plan.buckets import Graph, with_buckets
from optimum_neuron_nxd.plan.program import Program

_INPUT_LENGTHS = (32, 128, 256, 512, 1024, 2048)
_ATTENDED_LENGTHS = (128, 512)
_BATCHES = (1, 4, 16)
_FORCED_CHUNK = 32  # tokens in a step of a decoder that is given them


def program_of(family: Family, config: ModelConfig, settings: NxDNeuronConfig) -> Program:
    longest = settings.sequence_length
    if settings.speculation_length:
        raise InputError(f"speculation_length is not supported for {config.model_type} models. Leave it out.")
    if settings.prefill_chunk_size not in (None, longest):
        raise InputError("prefill_chunk_size does not apply to an encoder, which reads its input whole. Leave it out.")
    if not settings.generates and settings.length_buckets not in (None, (longest,)):
        raise InputError("length_buckets does not apply to an encoder alone. prefill_buckets are its input lengths.")
    lengths = [length for length in _ATTENDED_LENGTHS if 2 * length <= longest and settings.generates]
    batches = [size for size in _BATCHES[: None if settings.generates else 1] if size <= settings.batch_size]
    settings = dataclasses.replace(
        settings,
        prefill_chunk_size=longest,
        prefill_buckets=settings.prefill_buckets or [min(length, longest) for length in _INPUT_LENGTHS],
        length_buckets=settings.length_buckets or [*lengths, longest],
        batch_buckets=settings.batch_buckets or batches,
    )
    return (Seq2SeqProgram if settings.generates else EncoderProgram)(family, config, with_buckets(settings))


class EncoderProgram(Program):
    """An encode graph reads `batch` inputs that are padded to `tokens`."""

    @functools.cached_property
    def graphs(self) -> list[Graph]:
        return [graph for batch in self.neuron_config.batch_buckets or () for graph in self._encodes(batch)]

    def _encodes(self, batch: int) -> list[Graph]:
        return [Graph("encode", batch, length, length) for length in self.neuron_config.prefill_buckets or ()]

    def build(self) -> Decoder:
        model_cls = EncoderDecoder if self.neuron_config.generates else EncoderOnly
        with torch.device("meta"):  # an encoder alone has all that back ends ask of a decoder
            return cast(Decoder, model_cls(self.config, self.neuron_config).eval().requires_grad_(False))

    def cost(self, model: Decoder, graph: Graph) -> Cost:
        return cost_of(model.get_submodule("encoder"), graph.batch, graph.tokens, graph.attended)

    def inputs(self, graph: Graph) -> dict[str, np.ndarray]:
        shape = graph.batch, graph.tokens
        # Lower than a masked token's, so that a bucket's padding is not seen even where every token is masked.
        return {"source_ids": np.zeros(shape, np.int32), "source_mask": np.full(shape, 2 * ops.MASKED, np.float32)}


class Seq2SeqProgram(EncoderProgram):
    """A step reads `attended` positions of its own sequence and as many of its input. A copy graph serves beams."""

    @functools.cached_property
    def graphs(self) -> list[Graph]:
        config = self.neuron_config
        beams, lengths = config.num_beams, config.length_buckets or ()
        batches = sorted({*(config.batch_buckets or ()), beams, config.slots})
        chunk = min(_FORCED_CHUNK, config.sequence_length)
        return [
            *(Graph("step", batch, 1, length) for batch in batches for length in lengths),
            Graph("step", 1, chunk, config.sequence_length),
            *(Graph("head", rows) for rows in sorted({beams, config.slots, chunk})),
            *self._encodes(1),
            *(Graph("copy", beams // 2, 1, length) for length in lengths if beams > 1),
        ]

    def cost(self, model: Decoder, graph: Graph) -> Cost:
        modules = list(model.layers.modules())
        if graph.kind == "encode":
            kept = (m.cost_to_remember(graph.batch, graph.tokens) for m in modules if isinstance(m, CrossAttention))
            return sum(kept, super().cost(model, graph))
        if graph.kind == "copy":
            moved = (m.memory.cost(graph.batch, 1, graph.attended) for m in modules if isinstance(m, CausalAttention))
            return sum(moved, Cost())
        return Program.cost(self, model, graph)

    def inputs(self, graph: Graph) -> dict[str, np.ndarray]:
        if graph.kind == "encode":
            return super().inputs(graph) | {"source_slots": np.zeros(graph.batch, np.int32)}
        if graph.kind == "copy":
            return {"attended": np.zeros(graph.attended, np.int32), "copies": np.zeros((graph.batch, 2), np.int32)}
        inputs = Program.inputs(self, graph)
        if graph.kind == "step":
            inputs["rows"] = np.zeros((graph.batch, ROW_WIDTH + 2), np.int32)  # and the source's slot and length
            inputs.pop("begins", None)  # a decoder's sequences are never packed
        return inputs
