"""The KV cache: one contiguous slot per sequence, and attention over it."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from optimum_neuron_nxd.layers import ops

# The columns of a step's `rows` input.
SLOT, START, LENGTH, TOTAL = range(4)
ROW_WIDTH = 4


@dataclass(frozen=True)
class Step:
    """Where the tokens of one step belong. Row `b` feeds `lengths[b]` tokens from `starts[b]` on; the rest is padding.

    `totals` is how long each sequence is known to be, which is more than `starts + lengths` in mid-prompt.
    Several sequences may follow each other in a row, and none sees the ones before it.
    """

    rows: Tensor  # [batch, ROW_WIDTH]
    slots: Tensor  # [batch]
    lengths: Tensor  # [batch]
    totals: Tensor  # [batch]
    live: Tensor  # [batch, tokens], False for padding
    positions: Tensor  # [batch, tokens], each in its own sequence, and 0 for padding
    places: Tensor  # [batch, tokens], where to write in the slot: for padding, the spare place
    attended: int  # how many places of a slot this step may read

    @classmethod
    def of(cls, rows: Tensor, tokens: int, attended: int, spare: int, begins: Tensor | None = None) -> "Step":
        """begins: [batch, tokens], the place of the first token of each one's sequence. By default that is 0."""
        offsets = ops.counting(tokens, rows)
        live = offsets < rows[:, LENGTH, None]
        places = rows[:, START, None] + offsets
        return cls(
            rows=rows,
            slots=rows[:, SLOT],
            lengths=rows[:, LENGTH],
            totals=rows[:, TOTAL],
            live=live,
            positions=torch.where(live, places if begins is None else places - begins, ops.constant(0, rows)),
            places=torch.where(live, places, ops.constant(spare, rows)),
            attended=attended,
        )


class KVCache(nn.Module):
    keys: Tensor
    values: Tensor

    def __init__(self, slots: int, heads: int, length: int, head_dim: int, dtype: torch.dtype) -> None:
        super().__init__()
        # One place more than `length`: an index out of range is a fault on a Neuron core, so padding writes there.
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(slots, heads, length + 1, head_dim, dtype=dtype))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, step: Step, scale: float, window: int | None) -> Tensor:
        # Rebinding a buffer to a new tensor is what makes the tracer alias a graph's input to its output.
        out, self.keys, self.values = attend(q, k, v, self.keys, self.values, step, scale, window)
        return out


@ops.replaceable
def attend(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, step: Step, scale: float, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Add `k` and `v` to the cache, and attend over it. Returns the result, shaped as `q`, and the new cache.

    q: [batch, tokens, heads, dim]; k, v: [batch, tokens, kv_heads, dim]; keys, values: [slots, kv_heads, places, dim].
    """
    batch, tokens, heads, dim = q.shape
    kv_heads = k.shape[2]
    index = (step.slots[:, None, None], ops.counting(kv_heads, k)[None, None, :], step.places[:, :, None])
    keys = keys.index_put(index, k.to(keys.dtype))
    values = values.index_put(index, v.to(values.dtype))

    def read(cache: Tensor) -> Tensor:
        return cache[:, :, : step.attended].index_select(0, step.slots).to(q.dtype)

    distance = step.places[:, :, None] - ops.counting(step.attended, q)
    visible = (distance >= ops.constant(0, distance)) & (distance <= step.positions[:, :, None])
    if window is not None and window < step.attended:
        visible = visible & (distance < ops.constant(window, distance))

    # The query heads of a group become more rows of one product, so KV heads are never repeated.
    grouped = (q * ops.constant(scale, q)).transpose(1, 2).reshape(batch, kv_heads, -1, dim)
    scores = (grouped @ read(keys).transpose(2, 3)).float().view(batch, heads, tokens, -1)
    weights = torch.softmax(torch.where(visible[:, None], scores, ops.constant(ops.MASKED, scores)), dim=-1)
    out = weights.to(q.dtype).view(batch, kv_heads, -1, step.attended) @ read(values)
    return out.view(batch, heads, tokens, dim).transpose(1, 2), keys, values
