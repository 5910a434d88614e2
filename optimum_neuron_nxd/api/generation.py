"""`generate`: from transformers' arguments to the engine's requests, and back to a tensor."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from optimum_neuron_nxd.api.inputs import Batch
from optimum_neuron_nxd.api.settings import new_token_limits, sampling_of, token_ids
from optimum_neuron_nxd.engine.engine import Engine
from optimum_neuron_nxd.engine.request import Request
from optimum_neuron_nxd.report import logger


def generate(engine: Engine, input_ids: Any, attention_mask: Any, settings: Mapping[str, Any], streamer: Any) -> Tensor:
    batch = Batch.of(input_ids, attention_mask)
    stop_ids, pad_ids = (token_ids(name, settings[name]) for name in ("eos_token_id", "pad_token_id"))
    pad = (pad_ids or stop_ids or [0])[0]
    if attention_mask is None and pad_ids and pad not in stop_ids:
        batch = Batch(batch.ids, batch.ids != pad)
    least, most = new_token_limits(settings, batch.ids.shape[1])

    requests = []
    for prompt in batch.prompts():
        seed = int(torch.randint(2**62, ())) if settings["do_sample"] else None  # so that torch.manual_seed holds
        reachable = frozenset(token for token in stop_ids if 0 <= token < engine.vocab)
        requests.append(Request(prompt, most or engine.length, sampling_of(settings, seed), reachable, least))
        engine.check(requests[-1])

    rows: list[list[int]] = [[] for _ in requests]
    unfinished, streamed, cut_short = set(range(len(rows))), 0, False
    if streamer is not None:
        streamer.put(batch.ids)
    with contextlib.closing(engine.run(requests)) as outputs:
        for index, output in outputs:
            if output.new is not None:
                rows[index].append(output.new.token)
            if output.job.finish_reason and len(rows[index]) == output.job.generated:
                unfinished.discard(index)
                cut_short |= output.job.finish_reason == "length" and output.job.generated < (most or 0)
            if streamer is not None:
                # Rows move at their own pace, and a streamer takes one token of each at a time.
                complete = min((len(rows[at]) for at in unfinished), default=max(map(len, rows)))
                for column in range(streamed, complete):
                    streamer.put(torch.tensor([row[column] if column < len(row) else pad for row in rows]))
                streamed = complete
    if streamer is not None:
        streamer.end()
    if cut_short:
        logger.warning(
            f"Generation stopped at the exported sequence_length of {engine.length}, short of the {most} new tokens "
            "asked for."
        )
    width = max(map(len, rows))
    return torch.cat([batch.ids, torch.tensor([row + [pad] * (width - len(row)) for row in rows])], dim=1)
