"""What one rank has to read, multiply and exchange in a step."""

from dataclasses import dataclass

from torch import nn

from optimum_neuron_nxd.layers.attention import Attention
from optimum_neuron_nxd.layers.decoder import Decoder
from optimum_neuron_nxd.layers.linear import RowParallelLinear
from optimum_neuron_nxd.plan.buckets import Graph


@dataclass(frozen=True)
class Work:
    ranks: int
    read: float  # bytes of weights and cache
    flops: float
    fp32: bool
    all_reduces: int
    reduced: float  # bytes, over all of them
    host_logits: int  # logits that go to the host to be sampled


@dataclass(frozen=True)
class RankShape:
    """The sizes of one rank that its speed depends on. Sums are over all layers."""

    ranks: int
    hidden: int
    vocab: int
    itemsize: int  # of activations and the cache
    weight_bytes: float  # read in a step: the layers and the head, and not the embedding
    layer_products: float  # multiply-adds for each token
    head_products: int  # and for each row
    query_width: int
    cache_width: int  # keys and values of one position
    all_reduces: int
    on_device_sampling: bool

    @classmethod
    def of(cls, model: Decoder, on_device_sampling: bool) -> "RankShape":
        modules = list(model.layers.modules())
        attentions = [module for module in modules if isinstance(module, Attention)]
        return cls(
            ranks=model.ranks,
            hidden=model.last_hidden.shape[1],
            vocab=model.vocab,
            itemsize=model.norm.weight.dtype.itemsize,
            weight_bytes=weight_bytes(model.layers) + weight_bytes(model.lm_head),
            layer_products=sum(weight.numel() for weight in model.layers.parameters() if weight.ndim > 1),
            head_products=model.lm_head.weight.numel(),
            query_width=sum(attention.o_proj.inputs.local for attention in attentions),
            cache_width=sum(2 * attention.cache.keys.shape[1] * attention.head_dim for attention in attentions),
            all_reduces=sum(isinstance(module, RowParallelLinear) for module in modules) if model.ranks > 1 else 0,
            on_device_sampling=on_device_sampling,
        )

    def work(self, step: Graph) -> Work:
        tokens = step.batch * step.tokens
        per_token = self.layer_products + 2 * self.query_width * step.attended
        return Work(
            ranks=self.ranks,
            read=self.weight_bytes + step.batch * step.attended * self.cache_width * self.itemsize,
            flops=2 * (tokens * per_token + step.batch * self.head_products),
            fp32=self.itemsize == 4,
            all_reduces=self.all_reduces,
            reduced=self.all_reduces * tokens * self.hidden * self.itemsize,
            host_logits=0 if self.on_device_sampling else step.batch * self.vocab,
        )


def weight_bytes(module: nn.Module) -> int:
    return sum(weight.nbytes for weight in module.parameters())


def state_bytes(module: nn.Module) -> int:
    return sum(buffer.nbytes for buffer in module.buffers())
