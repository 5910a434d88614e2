"""What every decoder does around its layers: embed, keep state, project to logits, and sample."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from optimum_neuron_nxd.checkpoint.model_config import ModelConfig
from optimum_neuron_nxd.config import NxDNeuronConfig
from optimum_neuron_nxd.layers import ops
from optimum_neuron_nxd.layers.cache import Step
from optimum_neuron_nxd.layers.linear import ColumnParallelLinear, ParallelEmbedding
from optimum_neuron_nxd.layers.norm import RMSNorm
from optimum_neuron_nxd.layers.rotary import RotaryTable
from optimum_neuron_nxd.layers.sampler import sample
from optimum_neuron_nxd.layers.sharding import Split


class Decoder(nn.Module):
    """One rank of a causal language model. Each of `layers` is called as `layer(hidden, angles, step)`."""

    last_hidden: Tensor
    history: Tensor

    def __init__(self, config: ModelConfig, neuron_config: NxDNeuronConfig, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        vocab, width, dtype = config.vocab_size, config.hidden_size, neuron_config.torch_dtype
        self.vocab, self.ranks, self.length = vocab, neuron_config.tp_degree, neuron_config.sequence_length
        self.tied = config.tie_word_embeddings

        self.embed_tokens = ParallelEmbedding(vocab, width, neuron_config)
        self.rotary = RotaryTable(config.rope, self.length)
        self.layers = nn.ModuleList(layers)
        self.norm = RMSNorm(width, config.rms_norm_eps, dtype)
        head = {"embed_tokens" if self.tied else "lm_head": Split.even(vocab, self.ranks)}
        self.lm_head = ColumnParallelLinear(width, head, bias=False, config=neuron_config)

        decoded = neuron_config.batch_size * (1 + neuron_config.speculation_length)
        step_tokens = max(decoded, neuron_config.prefill_chunk_size or self.length)
        self.register_buffer("last_hidden", torch.zeros(step_tokens, width, dtype=torch.float32))
        if neuron_config.on_device_sampling:
            self.register_buffer("history", torch.zeros(neuron_config.batch_size, self.length + 1, dtype=torch.int32))

    def share_tied_table(self) -> None:
        """Make a tied embedding and head one parameter, where they are split alike."""
        if self.tied and self.embed_tokens.dim == 0:
            self.lm_head.weight, self.lm_head.scale = self.embed_tokens.weight, self.embed_tokens.scale

    def forward(
        self,
        input_ids: Tensor | None = None,
        rows: Tensor | None = None,
        attended: Tensor | None = None,
        settings: Tensor | None = None,
        picks: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """Run a step, or the head. Every graph must share this one signature of tensors.

        A step takes input_ids [batch, tokens], rows [batch, ROW_WIDTH] and attended [positions], of which only the
        size matters. Given settings [batch, SETTINGS_WIDTH], it returns what `sample` does, and otherwise the logits
        of each row's last token.

        The head takes picks [count], which index the last step's flattened tokens, and returns their logits.
        """
        if picks is not None:
            hidden = self.last_hidden.index_select(0, picks)
            # To the tracer, a buffer that is read and not rebound is a weight.
            self.last_hidden = self.last_hidden.index_put((picks,), hidden)
            return (self.logits(hidden),)

        assert input_ids is not None and rows is not None and attended is not None
        batch, tokens = input_ids.shape
        step = Step.of(rows, tokens, len(attended), spare=self.length)
        angles = self.rotary(step.positions, step.totals)
        # The residual stream is float32 in every model: in bf16, its roundings would be two thirds of all the error.
        hidden = self.embed_tokens(input_ids).float()
        for layer in self.layers:
            hidden = layer(hidden, angles, step)

        hidden = hidden.flatten(0, 1)
        self.last_hidden = self.last_hidden.index_put((ops.counting(batch * tokens, rows),), hidden)
        if tokens > 1:
            one = ops.constant(1, rows)
            first = ops.counting(batch, rows) * ops.constant(tokens, rows)
            hidden = hidden.index_select(0, first + torch.maximum(step.lengths, one) - one)
        logits = self.logits(hidden)
        if settings is None:
            return (logits,)
        self.history = self.history.index_put((step.slots[:, None], step.places), input_ids)
        return sample(logits, self.history[:, : step.attended].index_select(0, step.slots), step.totals, settings)

    def logits(self, hidden: Tensor) -> Tensor:
        """hidden: [count, width]. Returns [count, vocab] in float32, on every rank."""
        (logits,) = self.lm_head(self.norm(hidden))
        if self.ranks > 1:
            logits = ops.all_gather(logits)[:, : self.vocab]
        return logits.float()
