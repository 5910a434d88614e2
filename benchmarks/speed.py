"""Decode and prefill speed through `generate`, against transformers, taking turns within one run."""

import argparse
import itertools
import time

import torch
import transformers

from optimum_neuron_nxd import NeuronModelForCausalLM

PREFILL_TOKENS, DECODE_TOKENS = 128, 64


class Clock:
    """A streamer that notes when the prompt goes in and when each token comes out."""

    def __init__(self):
        self.times = []

    def put(self, _):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def timed(model, prompt_tokens, new_tokens, seed):
    ids = torch.randint(100, 10000, (1, prompt_tokens), generator=torch.Generator().manual_seed(seed))
    clock = Clock()
    settings = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens, "do_sample": False, "streamer": clock}
    model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
    assert len(clock.times) == 1 + new_tokens
    return clock.times


def speeds(model, seeds):
    """Tokens per second of decode and of prefill. Every prompt is new, so that no cache can answer for it."""
    decode = timed(model, 1, 1 + DECODE_TOKENS, next(seeds))
    prefill = timed(model, PREFILL_TOKENS, 1, next(seeds))
    return DECODE_TOKENS / (decode[-1] - decode[1]), PREFILL_TOKENS / (prefill[1] - prefill[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    ours = "optimum-neuron-nxd, bf16"
    models = {
        ours: NeuronModelForCausalLM.from_pretrained(args.model, export=True, auto_cast_type="bf16", backend="cpu")
    }
    for name, dtype in (("bf16", torch.bfloat16), ("fp32", torch.float32)):
        models[f"transformers, {name}"] = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)

    seeds, runs = itertools.count(), {name: [] for name in models}
    for _ in range(args.rounds):
        for name, model in models.items():
            runs[name].append(speeds(model, seeds))
    best = {name: [max(column) for column in zip(*rows, strict=True)] for name, rows in runs.items()}

    print(f"\n{args.model}, batch 1, {torch.get_num_threads()} threads, best of {args.rounds}, tokens per second")
    print(f"{'':34}{'decode':>8}{'prefill':>9}")
    for name, (decode, prefill) in best.items():
        print(f"{name:34}{decode:8.1f}{prefill:9.0f}")
    decode, prefill = (best[ours][at] / max(best[name][at] for name in best if name != ours) for at in (0, 1))
    print(f"{'over the better transformers':34}{decode:7.2f}x{prefill:8.2f}x")


if __name__ == "__main__":
    main()
