"""Matrices that are split between ranks: the two kinds of linear layer, and the embedding."""

from collections.abc import Mapping

import torch
from torch import Tensor

from optimum_neuron_nxd.layers import ops
from optimum_neuron_nxd.layers.sharding import Piece, Sharded, Split, weight


class Matrix(Sharded):
    """A module whose `weight` is read only by `ops.linear` or `ops.embedding`, so a back end may pack it."""

    weight: Tensor


class ColumnParallelLinear(Matrix):
    """Each rank computes its share of the outputs.

    `outputs` names the checkpoint's projections, which are siblings of this module. Several are fused on each rank
    into one product, and come back as one tensor each.
    """

    def __init__(self, inputs: int, outputs: Mapping[str, Split], bias: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.outputs = dict(outputs)
        rows = sum(split.local for split in outputs.values())
        self.weight = weight(rows, inputs, dtype=dtype)
        self.bias = weight(rows, dtype=dtype) if bias else None

    def pieces(self, path: str) -> dict[str, list[Piece]]:
        parent = path[: path.rfind(".") + 1]
        return {
            kind: [
                Piece(f"{parent}{name}.{kind}", (split.size, *parameter.shape[1:]), split)
                for name, split in self.outputs.items()
            ]
            for kind, parameter in self.named_parameters()
        }

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        y = ops.linear(x, self.weight)
        if self.bias is not None:
            y = y + self.bias
        return y.split([split.local for split in self.outputs.values()], dim=-1)


class RowParallelLinear(Matrix):
    """Each rank holds its share of the inputs, and the ranks' products are summed."""

    def __init__(self, inputs: Split, outputs: int, bias: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.inputs = inputs
        self.weight = weight(outputs, inputs.local, dtype=dtype)
        self.bias = weight(outputs, dtype=dtype) if bias else None

    def pieces(self, path: str) -> dict[str, list[Piece]]:
        return {"weight": [Piece(f"{path}.weight", (self.weight.shape[0], self.inputs.size), self.inputs, dim=1)]}

    def forward(self, x: Tensor) -> Tensor:
        y = ops.linear(x, self.weight)
        if len(self.inputs.blocks) > 1:
            y = ops.all_reduce(y)
        return y if self.bias is None else y + self.bias


class ParallelEmbedding(Matrix):
    """A table split by vocabulary, as the output head is, or else by width."""

    computed_names = ("rank",)

    def __init__(self, vocab: int, width: int, ranks: int, vocab_parallel: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape, self.ranks = (vocab, width), ranks
        self.dim = 0 if vocab_parallel or ranks == 1 else 1
        self.split = Split.even(self.shape[self.dim], ranks)
        local = (self.split.local, width) if self.dim == 0 else (vocab, self.split.local)
        self.weight = weight(*local, dtype=dtype)
        # Only rank 0 is traced, so a rank learns its number from a weight.
        self.rank = weight(1, dtype=torch.int32) if self.dim == 0 and ranks > 1 else None

    def pieces(self, path: str) -> dict[str, list[Piece]]:
        return {"weight": [Piece(f"{path}.weight", self.shape, self.split, self.dim)]}

    def computed(self, ranks: int) -> dict[str, Tensor]:
        return {} if self.rank is None else {"rank": torch.arange(ranks, dtype=torch.int32)[:, None]}

    def forward(self, ids: Tensor) -> Tensor:
        """ids: [batch, tokens]. Returns [batch, tokens, width]."""
        if self.rank is None:
            rows = ops.embedding(ids, self.weight)
            return rows if self.ranks == 1 else ops.all_gather(rows)[..., : self.shape[1]]
        zero, held = ops.constant(0, ids), ops.constant(self.split.local, ids)
        ids = ids - self.rank * held
        mine = (ids >= zero) & (ids < held)
        rows = ops.embedding(torch.where(mine, ids, zero), self.weight)
        return ops.all_reduce(torch.where(mine[..., None], rows, ops.constant(0, rows)))
