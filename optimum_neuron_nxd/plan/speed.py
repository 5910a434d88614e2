"""Estimated speed on a Neuron device: five costs that add up, with rates fitted to published latencies."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from optimum_neuron_nxd.hardware import CHIPS, LINKS
from optimum_neuron_nxd.plan.buckets import Graph
from optimum_neuron_nxd.plan.program import Program
from optimum_neuron_nxd.plan.published import ROWS, Row
from optimum_neuron_nxd.plan.work import RankShape, Work


@dataclasses.dataclass(frozen=True)
class Rates:
    """What each of `_terms` is multiplied by to give seconds."""

    memory: float  # one over the share of the peak bandwidth that is reached
    compute: float  # one over the share of the peak FLOPS
    hop: float  # seconds in an all-reduce for each doubling of the ranks
    link: float  # one over the share of the peak bandwidth between chips
    host: float  # seconds for each logit that the host samples from

    def seconds(self, work: Work, family: str) -> float:
        return float(np.dot(dataclasses.astuple(self), _terms(work, family)))


def _terms(work: Work, family: str) -> tuple[float, ...]:
    chip = CHIPS[family]
    return (
        work.read / chip.bandwidth,
        work.flops / (chip.flops_fp32 if work.fp32 else chip.flops),
        work.all_reduces * math.log2(work.ranks),
        work.reduced * 2 * (work.ranks - 1) / work.ranks / LINKS[family],  # as in a ring
        work.host_logits,
    )


@functools.cache
def fitted(rows: tuple[Row, ...] = ROWS) -> Rates:
    """Least squares on the relative error of both latencies of each row. A cost that no row has gets the rate 0."""
    shares = np.array(
        [
            np.array(_terms(work, row.family)) / (milliseconds / 1e3)
            for row in rows
            for work, milliseconds in ((row.decode, row.decode_ms), (row.prefill, row.first_token_ms))
        ]
    )
    # The terms have different units, and the solver would take the small ones for rounding noise.
    scales = np.where(shares.any(axis=0), shares.max(axis=0), 1.0)
    solution = np.linalg.lstsq(shares / scales, np.ones(len(shares)))[0] / scales
    return Rates(*map(float, solution))


@dataclasses.dataclass(frozen=True)
class HeldOut:
    """A published row, as estimated from all the others."""

    row: Row
    decode_ms: float
    first_token_ms: float

    @property
    def errors(self) -> tuple[float, float]:
        """Relative and signed: of decode, and of the first token."""
        return self.decode_ms / self.row.decode_ms - 1, self.first_token_ms / self.row.first_token_ms - 1


def leave_one_out(rows: tuple[Row, ...] = ROWS) -> list[HeldOut]:
    results = []
    for index, row in enumerate(rows):
        rates, family = fitted(rows[:index] + rows[index + 1 :]), row.family
        results.append(HeldOut(row, 1e3 * rates.seconds(row.decode, family), 1e3 * rates.seconds(row.prefill, family)))
    return results


def median_errors(results: Sequence[HeldOut]) -> tuple[float, float]:
    """Of decode, and of the first token."""
    decode, first_token = zip(*(result.errors for result in results), strict=True)
    return statistics.median(map(abs, decode)), statistics.median(map(abs, first_token))


@dataclasses.dataclass(frozen=True)
class Speed:
    decode_ms: float  # for one step of the full batch, just after the prompt
    tokens_per_second: float  # over the whole batch
    first_token_ms: float  # for one prompt, with nothing else running


def estimate(program: Program, shape: RankShape, family: str, prompt_length: int) -> Speed:
    rates, batch = fitted(), program.neuron_config.batch_size
    decode = rates.seconds(shape.work(_smallest(program, batch, 1, prompt_length + 1)), family)
    seconds = functools.cache(lambda step: rates.seconds(shape.work(step), family))
    return Speed(1e3 * decode, batch / decode, 1e3 * sum(map(seconds, _prefill_steps(program, prompt_length))))


def _prefill_steps(program: Program, prompt_length: int) -> Iterator[Graph]:
    chunks = program.neuron_config.prefill_buckets
    assert chunks
    for start in range(0, prompt_length, chunks[-1]):
        tokens = min(chunks[-1], prompt_length - start)
        yield _smallest(program, 1, min(chunk for chunk in chunks if chunk >= tokens), start + tokens)


def _smallest(program: Program, batch: int, tokens: int, length: int) -> Graph:
    steps = (graph for graph in program.graphs if (graph.batch, graph.tokens) == (batch, tokens))
    return min((step for step in steps if step.attended >= length), key=lambda step: step.attended)
