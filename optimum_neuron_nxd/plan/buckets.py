"""The graphs of an export: one for each bucket of shapes."""

import dataclasses
import math
from collections.abc import Sequence

from optimum_neuron_nxd.config import NxDNeuronConfig

MAX_DEFAULT_STEPS = 12
_DEFAULT_CHUNK = 512
_SHORTEST_LENGTH = 256
_HEAD_ROWS = 64


@dataclasses.dataclass(frozen=True)
class Graph:
    """A step feeds `batch` rows of `tokens` each and reads `attended` positions.

    The kinds head and score take `batch` of the last step's tokens.
    """

    kind: str
    batch: int
    tokens: int = 1
    attended: int = 0

    @property
    def tag(self) -> str:
        if not self.attended:
            return f"{self.kind}_b{self.batch}"
        return f"{self.kind}_b{self.batch}_t{self.tokens}_a{self.attended}"


def with_buckets(config: NxDNeuronConfig) -> NxDNeuronConfig:
    """A checked copy of `config` with every bucket spelled out.

    The largest bucket of each kind is always there. Defaults are added in order of usefulness while they fit in
    `MAX_DEFAULT_STEPS` graphs, because each one costs minutes in the Neuron compiler.
    """
    config = dataclasses.replace(config)
    longest = config.sequence_length
    chunk = config.prefill_chunk_size or max(config.prefill_buckets or [min(longest, _DEFAULT_CHUNK)])
    lengths = {*(config.length_buckets or _default_lengths(longest)), longest}
    chunks = {*(config.prefill_buckets or ()), chunk}
    batches = {*(config.batch_buckets or ()), config.batch_size}

    wishes = [(batches, 1), (chunks, 32), (chunks, 128), *((batches, size) for size in (4, 16, 2, 8, 32))]
    for sizes, size in wishes:
        chosen = config.batch_buckets if sizes is batches else config.prefill_buckets
        if chosen is None and size < max(sizes):
            sizes.add(size)
            if len(_steps(sorted(batches), sorted(chunks), sorted(lengths))) > MAX_DEFAULT_STEPS:
                sizes.remove(size)
    return dataclasses.replace(
        config,
        prefill_chunk_size=chunk,
        prefill_buckets=list(chunks),
        batch_buckets=list(batches),
        length_buckets=list(lengths),
    )


def graphs(config: NxDNeuronConfig) -> list[Graph]:
    """Every graph, for a config that has its buckets. Steps come first, since the first graph must touch all state."""
    assert config.batch_buckets and config.prefill_buckets and config.length_buckets
    tall = min(_HEAD_ROWS, config.prefill_buckets[-1])
    heads = {config.slots, tall}
    steps = _steps(config.batch_buckets if config.generates else (), config.prefill_buckets, config.length_buckets)
    if config.speculation_length:
        tokens = 1 + config.speculation_length
        heads.add(tokens)
        lengths = [length for length in config.length_buckets if length >= tokens]
        steps += [Graph("step", batch, tokens, length) for batch in {1, config.batch_size} for length in lengths]
    order = sorted(set(steps), key=lambda graph: (graph.tokens, graph.batch, graph.attended))
    return [*order, *(Graph("head", rows) for rows in sorted(heads)), *[Graph("score", tall)] * config.generates]


def _steps(batches: Sequence[int], chunks: Sequence[int], lengths: Sequence[int]) -> list[Graph]:
    shapes = [*((batch, 1) for batch in batches), *((1, chunk) for chunk in chunks)]
    return [Graph("step", batch, tokens, length) for batch, tokens in shapes for length in lengths if tokens <= length]


def _default_lengths(longest: int) -> list[int]:
    """A short length, and a power of two about midway between it and the longest, by ratio."""
    if longest < 2 * _SHORTEST_LENGTH:
        return []
    middle = 2 ** round(math.log2(_SHORTEST_LENGTH * longest) / 2)
    return [_SHORTEST_LENGTH, middle] if longest > 4 * _SHORTEST_LENGTH else [_SHORTEST_LENGTH]
