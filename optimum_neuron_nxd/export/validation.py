"""The comparison with transformers that ends an export."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from optimum_neuron_nxd.checkpoint.checkpoint import Checkpoint
from optimum_neuron_nxd.checkpoint.tokenizer import load_tokenizer
from optimum_neuron_nxd.engine.engine import Engine
from optimum_neuron_nxd.engine.request import Output, Request
from optimum_neuron_nxd.errors import MismatchError
from optimum_neuron_nxd.export.exported import Exported
from optimum_neuron_nxd.export.reference import NoReferenceError, load_reference, require_reference
from optimum_neuron_nxd.plan.program import Program
from optimum_neuron_nxd.report import logger

PROMPT = "The three largest planets of the solar system, in order of size, are"
NEW_TOKENS = 8
# The largest difference allowed in a logit, as a share of the largest logit. A 16-bit cache accounts for most of it.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


@dataclass(frozen=True)
class Comparison:
    positions: int
    difference: float  # the largest, over every logit
    tolerance: float
    tokens: int
    same_tokens: int  # greedy tokens that are transformers' choice too
    worst_choice: float  # how far a greedy token falls short of the best, in transformers' logits

    @classmethod
    def of_all(cls, parts: Sequence["Comparison"]) -> "Comparison":
        """The counts of all, with the figures of the one that came off worst."""
        worst = max(parts, key=lambda part: (not part.passed, part.difference))
        counts = {name: sum(getattr(part, name) for part in parts) for name in ("positions", "tokens", "same_tokens")}
        return replace(worst, **counts)

    @property
    def passed(self) -> bool:
        return self.difference <= self.tolerance and self.worst_choice <= 2 * self.tolerance

    def __str__(self) -> str:
        return (
            f"logits at {self.positions} positions differ by at most {self.difference:.2g} (tolerance "
            f"{self.tolerance:.2g}), and {self.same_tokens} of {self.tokens} greedy tokens are the same"
        )


def short_request(program: Program, checkpoint: Checkpoint) -> Request:
    # One forward pass of the reference must serve every position, so stay short of LongRoPE's switch.
    room = min(program.neuron_config.sequence_length, program.config.rope.original_length)
    new_tokens, vocab = min(NEW_TOKENS, room // 2), program.config.vocab_size
    prompt = load_tokenizer(checkpoint.source).encode(PROMPT) if checkpoint.has_tokenizer else []
    if not prompt or max(prompt) >= vocab:
        prompt = np.random.default_rng(0).integers(vocab, size=16).tolist()
    return Request(prompt[: room - new_tokens], new_tokens, logits="all")


def compare(
    engine: Engine, reference: Any, requests: Sequence[Request], share: float, atol: float | None
) -> Comparison:
    """Prefill and decode greedily, and give transformers each resulting sequence in one pass."""
    outputs: list[list[Output]] = [[] for _ in requests]
    for index, output in engine.run(requests):
        outputs[index].append(output)
    return Comparison.of_all([_compare_one(mine, reference, share, atol) for mine in outputs])


def _compare_one(outputs: list[Output], reference: Any, share: float, atol: float | None) -> Comparison:
    ours = np.concatenate([output.logits for output in outputs if output.logits is not None])
    tokens, start = outputs[-1].job.tokens, len(outputs[-1].job.request.prompt)
    with torch.no_grad():
        theirs = reference(torch.tensor([tokens[:-1]])).logits[0].numpy()
    shortfall = theirs[start - 1 :].max(axis=1) - theirs[np.arange(start - 1, len(theirs)), tokens[start:]]
    return Comparison(
        positions=len(ours),
        difference=float(np.abs(ours - theirs).max()),
        tolerance=share * max(1.0, float(np.abs(theirs).max())) if atol is None else atol,
        tokens=len(shortfall),
        same_tokens=int((shortfall == 0).sum()),
        worst_choice=float(shortfall.max()),
    )


def validate(exported: Exported, atol: float | None = None) -> None:
    program, checkpoint = exported.program, exported.checkpoint
    try:
        require_reference(program, checkpoint)
        logger.info("Comparing with transformers")
        reference = load_reference(program, checkpoint)
    except NoReferenceError as reason:
        logger.warning(f"Not compared with transformers: {reason}.")
        return
    share = TOLERANCES[program.neuron_config.torch_dtype]
    comparison = compare(exported.engine, reference, [short_request(program, checkpoint)], share, atol)
    if not comparison.passed:
        raise MismatchError(
            f"The export does not match transformers: {comparison}. "
            "If that is close enough, raise atol or disable validation."
        )
    logger.info(f"Matches transformers on the {exported.runtime.name} back end: {comparison}")
