"""Attention with no rotation and no scale, whose scores get a bias: over a whole input, or over a cache."""

import torch
from torch import Tensor, nn

from optimum_neuron_nxd.checkpoint.model_config import ModelConfig
from optimum_neuron_nxd.config import NxDNeuronConfig
from optimum_neuron_nxd.layers import ops
from optimum_neuron_nxd.layers.cache import Step
from optimum_neuron_nxd.layers.cost import Cost, cost_of
from optimum_neuron_nxd.layers.linear import ColumnParallelLinear, RowParallelLinear
from optimum_neuron_nxd.layers.relative import RelativeBias
from optimum_neuron_nxd.layers.sharding import split_heads

# An encoder-decoder's `rows` end with two more columns: the slot that holds a row's encoded input, and its length.
SOURCE_SLOT, SOURCE_LENGTH = -2, -1


def clamped(y: Tensor) -> Tensor:
    """`y` in float32. T5 was trained in bf16 and its products can overflow fp16, where infinity would become NaN."""
    wide = y.float()
    if y.dtype != torch.float16:
        return wide
    most = torch.finfo(torch.float16).max
    return torch.minimum(torch.maximum(wide, ops.constant(-most, wide)), ops.constant(most, wide))


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """q, k, v: [batch, heads, tokens or keys, dim]. bias: [batch, heads, tokens, keys], or what broadcasts to that."""
    k = k.to(q.dtype)
    # For one query, it is that which is transposed: XLA would copy the keys.
    scores = (k @ q.transpose(2, 3)).transpose(2, 3) if q.shape[2] == 1 else q @ k.transpose(2, 3)
    return torch.softmax(clamped(scores) + bias, dim=-1).to(q.dtype) @ v.to(q.dtype)


@ops.replaceable
def recall(q: Tensor, keys: Tensor, values: Tensor, slots: Tensor, bias: Tensor) -> Tensor:
    """Attention over as many places of a `Memory`'s `slots` [batch] as `bias` is long."""
    k, v = (held[:, :, : bias.shape[3]].index_select(0, slots) for held in (keys, values))
    return _attend(q, k, v, bias)


class _Output(RowParallelLinear):
    def multiply(self, x: Tensor) -> Tensor:
        y = super().multiply(x)
        return clamped(y) if y.dtype == torch.float16 else y  # before the ranks' infinities can meet


class Memory(nn.Module):
    """Keys and values by slot. It is no `KVCache`, whose kernel on the cpu back end knows no bias."""

    keys: Tensor
    values: Tensor

    def __init__(self, slots: int, heads: int, length: int, head_dim: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.spare = length  # the place that padding writes to
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(slots, heads, length + 1, head_dim, dtype=dtype))

    def write(self, slots: Tensor, places: Tensor, k: Tensor, v: Tensor) -> None:
        """slots: [batch], places: [batch, tokens], k and v: [batch, heads, tokens, dim]."""
        index = slots[:, None, None], ops.counting(k.shape[1], k)[None, :, None], places[:, None, :]
        self.keys = self.keys.index_put(index, k.to(self.keys.dtype))
        self.values = self.values.index_put(index, v.to(self.values.dtype))

    def forward(self, q: Tensor, slots: Tensor, bias: Tensor) -> Tensor:
        return recall(q, self.keys, self.values, slots, bias)

    def copy(self, sources: Tensor, targets: Tensor, length: int) -> None:
        k, v = (held[:, :, :length].index_select(0, sources) for held in (self.keys, self.values))
        self.write(targets, ops.counting(length, targets)[None], k, v)

    def cost(self, batch: int, tokens: int, attended: int) -> Cost:
        gathered = 2 * batch * attended * self.keys[0, :, 0].nbytes
        return Cost(read=gathered, scratch=gathered)


class BiasedAttention(nn.Module):
    """The projections that its three uses share. Keys and values come from another sequence if `cross`."""

    def __init__(self, config: ModelConfig, neuron_config: NxDNeuronConfig, cross: bool = False) -> None:
        super().__init__()
        width, heads, self.head_dim = config.hidden_size, config.num_attention_heads, config.head_dim
        split, _ = split_heads(heads, heads, self.head_dim, neuron_config.tp_degree)
        self.heads = split.local // self.head_dim
        self.groups = (("q", "kv") if cross else ("qkv",)) if neuron_config.fused_qkv else ("q", "k", "v")
        for group in self.groups:
            self.add_module(group, ColumnParallelLinear(width, dict.fromkeys(group, split), False, neuron_config))
        self.apart = {"k", "v", "kv"} if cross else set()  # the projections that a step does not run
        self.o = _Output(split, width, False, neuron_config)

    def project(self, x: Tensor, wanted: str) -> list[Tensor]:
        """x: [batch, tokens, width]. Those of q, k and v that are `wanted`, each [batch, heads, tokens, dim]."""
        parts = (y for group in self.groups if group in wanted for y in getattr(self, group)(x))
        return [y.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for y in parts]

    def finish(self, mixed: Tensor) -> Tensor:
        """mixed: [batch, heads, tokens, dim]. Returns [batch, tokens, width]."""
        return self.o(mixed.transpose(1, 2).flatten(2))

    def cost(self, batch: int, tokens: int, attended: int) -> Cost:
        pairs, queries = batch * tokens * attended, self.o.inputs
        # The scores are float32, and are held before and after the softmax.
        products = Cost(4 * pairs * queries.local, 4 * pairs * queries.size, scratch=2 * 4 * pairs * self.heads)
        parts = (
            cost_of(part, batch, tokens, attended) for name, part in self.named_children() if name not in self.apart
        )
        return products.during(sum(parts, Cost()))

    def _memory(self, config: NxDNeuronConfig) -> Memory:
        return Memory(config.slots, self.heads, config.sequence_length, self.head_dim, config.torch_dtype)


class EncoderAttention(BiasedAttention):
    """The encoder looks up the bias, since layers with no table of their own share the first one's."""

    def __init__(self, config: ModelConfig, neuron_config: NxDNeuronConfig, own_bias: bool) -> None:
        super().__init__(config, neuron_config)
        self.relative_attention_bias = RelativeBias(config, neuron_config, causal=False) if own_bias else None

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        q, k, v = self.project(x, "qkv")
        return self.finish(_attend(q, k, v, bias))


class CausalAttention(BiasedAttention):
    def __init__(self, config: ModelConfig, neuron_config: NxDNeuronConfig) -> None:
        super().__init__(config, neuron_config)
        self.relative_attention_bias = RelativeBias(config, neuron_config, causal=True)
        self.memory = self._memory(neuron_config)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        q, k, v = self.project(x, "qkv")
        self.memory.write(step.slots, step.places, k, v)
        bias = self.relative_attention_bias.behind(step.positions, step.attended)
        return self.finish(self.memory(q, step.slots, bias))


class CrossAttention(BiasedAttention):
    """The input's keys and values are made once, by `remember`."""

    def __init__(self, config: ModelConfig, neuron_config: NxDNeuronConfig) -> None:
        super().__init__(config, neuron_config, cross=True)
        self.memory = self._memory(neuron_config)

    def remember(self, encoded: Tensor, slots: Tensor) -> None:
        """encoded: [batch, tokens, width], slots: [batch]."""
        self.memory.write(slots, ops.counting(encoded.shape[1], slots)[None], *self.project(encoded, "kv"))

    def cost_to_remember(self, batch: int, tokens: int) -> Cost:
        return sum((cost_of(part, batch, tokens) for name, part in self.named_children() if name in self.apart), Cost())

    def forward(self, x: Tensor, step: Step) -> Tensor:
        (q,) = self.project(x, "q")
        slots, lengths = step.rows[:, SOURCE_SLOT], step.rows[:, SOURCE_LENGTH]
        # To the tracer, a buffer that is read and not rebound is a weight. Writing a query to the spare place also
        # keeps XLA from gathering every layer's keys and values at once, before the first layer.
        filler = q[:1, :, :1]
        self.memory.write(slots[:1], torch.full_like(step.places[:1, :1], self.memory.spare), filler, filler)
        wide = x.float()
        held = ops.counting(step.attended, slots) < lengths[:, None]
        bias = torch.where(held, ops.constant(0, wide), ops.constant(ops.MASKED, wide))[:, None, None]
        return self.finish(self.memory(q, slots, bias))
