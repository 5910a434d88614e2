"""What a loss function is given."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, distributed
from torch.distributed.tensor import DTensor, Partial

from optimum_neuron_nxd.errors import InputError
from optimum_neuron_nxd.training.packing import MicroBatch


class Outputs:
    """For the rows of one micro-batch, padded as they were given. All is float32, and made only if it is read."""

    def __init__(self, stage: Any, hidden: Tensor, micro: MicroBatch, temperature: float) -> None:
        self._stage, self._hidden, self._micro, self._temperature = stage, hidden, micro, temperature

    @functools.cached_property
    def logprobs(self) -> Tensor:
        """[rows, length - 1]: column `i` is about the token in column `i + 1`."""
        return self._micro.spread_onto_targets(self._choices.logprobs(self._micro.later(1)), 1)

    @functools.cached_property
    def entropy(self) -> Tensor:
        """[rows, length - 1], of the distributions that `logprobs` come from."""
        return self._micro.spread_onto_targets(self._choices.entropy(), 1)

    @functools.cached_property
    def logits(self) -> Tensor:
        """[rows, length, vocab], with no temperature, and for a critic [rows, length, 1]. Each rank gets them all."""
        logits = self._projected
        return self._micro.spread((logits.full_tensor() if isinstance(logits, DTensor) else logits)[0])

    @property
    def values(self) -> Tensor:
        """[rows, length]."""
        if not self._stage.critic:
            raise InputError('An actor has no values. Use logprobs, entropy or logits, or pass role="critic".')
        return self.logits[..., 0]

    def _further_logprobs(self) -> list[Tensor]:
        """As `logprobs`, from each layer of multi-token prediction. Layer `n` has none for the first `n + 2` tokens."""
        micro, results = self._micro, []
        for by, hidden in enumerate(self._stage.further(self._hidden, micro), 2):
            choices = _Choices(self._stage.project(hidden), self._temperature)
            results.append(micro.spread_onto_targets(choices.logprobs(micro.later(by)), by))
        return results

    @functools.cached_property
    def _projected(self) -> Tensor:
        return self._stage.project(self._hidden)

    @functools.cached_property
    def _choices(self) -> "_Choices":
        if self._stage.critic:
            raise InputError("A critic has no logprobs or entropy. Use values.")
        return _Choices(self._projected, self._temperature)


class _Choices:
    """A distribution for each token, whose vocabulary may be split between ranks and is never brought together."""

    def __init__(self, logits: Tensor, temperature: float) -> None:
        """logits: [1, tokens, vocab]."""
        self._mesh = logits.device_mesh if isinstance(logits, DTensor) else None
        local = (logits.to_local() if isinstance(logits, DTensor) else logits).squeeze(0)
        local = local if temperature == 1 else local / temperature
        if self._mesh is None:
            self._log = local.log_softmax(1)
            return
        self._first = self._mesh.get_local_rank() * -(-logits.shape[2] // self._mesh.size())
        top = local.detach().amax(1, keepdim=True)
        distributed.all_reduce(top, distributed.ReduceOp.MAX, self._mesh.get_group())
        shifted = local - top
        # Each rank applies the total to its own share, so the total's gradient is a sum over the ranks too.
        self._log = shifted - self._summed(shifted.exp().sum(1, keepdim=True), used_apart=True).log()

    def logprobs(self, targets: Tensor) -> Tensor:
        if self._mesh is None:
            return -F.nll_loss(self._log, targets, reduction="none")
        places = targets - self._first
        held = places.clamp(0, self._log.shape[1] - 1)
        return self._summed(torch.where(places == held, self._log.gather(1, held[:, None])[:, 0], 0))

    def entropy(self) -> Tensor:
        return -self._summed((self._log.exp() * self._log).sum(1))

    def _summed(self, share: Tensor, used_apart: bool = False) -> Tensor:
        if self._mesh is None:
            return share
        total = DTensor.from_local(share, self._mesh, [Partial()])
        return total.full_tensor(grad_placements=[Partial()] if used_apart else None)
