"""The trials of an encoder and of an encoder-decoder."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from optimum_neuron_nxd.backends.protocol import Runner
from optimum_neuron_nxd.engine.encoding import Encoder
from optimum_neuron_nxd.engine.request import Job, Output, Request
from optimum_neuron_nxd.engine.seq2seq import Seq2SeqEngine
from optimum_neuron_nxd.export.comparison import Comparison
from optimum_neuron_nxd.plan.buckets import Graph
from optimum_neuron_nxd.plan.program import Program

_ROWS = 3  # live rows in a batch
_NEW_TOKENS = 4
_FORCED = 4  # tokens that the decoder is given


def short_trial(program: Program, prompt: Sequence[int]) -> "Encoding | Answering":
    if program.neuron_config.generates:
        return Answering(program, program.graphs, [prompt], forced=1)
    return Encoding(program, program.graphs, [prompt])


def all_trials(program: Program, prompt: Sequence[int]) -> Iterator["Encoding | Answering"]:
    """Enough to run every graph. Each has its own prompts, so that nothing left in a slot can hide a lost write."""

    def prompts(turn: int, rows: int, room: int) -> list[list[int]]:
        rotated = [np.roll(prompt, turn + row).tolist()[:room] for row in range(min(rows, _ROWS))]
        return [tokens[: max(1, len(tokens) - row)] for row, tokens in enumerate(rotated)]

    if not program.neuron_config.generates:
        for turn, graph in enumerate(program.graphs):
            yield Encoding(program, [graph], prompts(turn, graph.batch, graph.tokens))
        return

    kinds: dict[tuple[str, bool], list[Graph]] = {}
    for graph in program.graphs:
        kinds.setdefault((graph.kind, graph.kind == "step" and graph.tokens > 1), []).append(graph)
    order = [("encode", False), ("step", False), ("step", True), ("head", False), ("copy", False)]
    for turn in range(max(map(len, kinds.values()))):
        graphs = [kinds[kind][turn % len(kinds[kind])] for kind in order if kind in kinds]
        room = min(graph.attended for graph in graphs if graph.attended)
        yield Answering(program, graphs, prompts(turn, graphs[1].batch, room), forced=min(_FORCED, room - 1))


@dataclasses.dataclass(frozen=True)
class Encoding:
    program: Program
    graphs: Sequence[Graph]
    prompts: Sequence[Sequence[int]]

    def compare(self, runner: Runner, reference: Any, share: float, atol: float | None) -> Comparison:
        ours = Encoder(self.program, runner, self.graphs).project(self.prompts)
        with torch.no_grad():
            theirs = [reference(torch.tensor([list(prompt)]))[0][0].numpy() for prompt in self.prompts]
        return Comparison.of(np.concatenate(ours), np.concatenate(theirs), share, atol)


@dataclasses.dataclass(frozen=True)
class Answering:
    """Decode greedily after `forced` given tokens, and with a copy graph, go on in a beam that was copied."""

    program: Program
    graphs: Sequence[Graph]
    prompts: Sequence[Sequence[int]]
    forced: int

    def compare(self, runner: Runner, reference: Any, share: float, atol: float | None) -> Comparison:
        engine = Seq2SeqEngine(self.program, runner, self.graphs)
        room = min(graph.attended for graph in self.graphs if graph.kind in ("step", "copy"))
        requests = [
            Request(
                prompt,
                min(_NEW_TOKENS, room - self.forced),
                logits="all",
                decoder_prompt=[engine.start_token, *prompt][: self.forced],
            )
            for prompt in self.prompts
        ]
        outputs: list[list[Output]] = [[] for _ in requests]
        for index, output in engine.run(requests):
            outputs[index].append(output)
        results = []
        for mine in outputs:
            ours, job = np.concatenate([out.logits for out in mine if out.logits is not None]), mine[-1].job
            theirs = _logits(reference, job)[:-1]
            rows = theirs[job.given - 1 :]
            shortfall = rows.max(axis=1) - rows[np.arange(len(rows)), job.tokens[job.given :]]
            counts = {"tokens": len(rows), "same_tokens": int((shortfall == 0).sum())}
            close = Comparison.of(ours, theirs, share, atol)
            results.append(dataclasses.replace(close, worst_choice=float(shortfall.max()), **counts))
        if any(graph.kind == "copy" for graph in self.graphs) and self.forced + 2 <= engine.length:
            results.append(Comparison.of(*_in_a_copy(engine, reference, requests[0]), share, atol))
        return Comparison.of_all(results)


def _in_a_copy(engine: Seq2SeqEngine, reference: Any, request: Request) -> tuple[np.ndarray, np.ndarray]:
    """The next logits of two beams with one parent, from us and from transformers."""
    other = list(reversed(request.prompt))
    job = engine.submit(dataclasses.replace(request, prompt=other, max_new_tokens=2, logits="new", manual=True))
    while job.pending:
        engine.step()
    beams = engine.branch([job], [(0, other[0]), (0, other[-1])])
    ours = {output.job: output.logits for output in engine.step()}
    engine.branch(beams, [])
    return np.vstack([np.asarray(ours[beam]) for beam in beams]), np.stack([_logits(reference, b)[-1] for b in beams])


def _logits(reference: Any, job: Job) -> np.ndarray:
    with torch.no_grad():
        outputs = reference(torch.tensor([list(job.request.prompt)]), decoder_input_ids=torch.tensor([job.tokens]))
    return outputs.logits[0].numpy()


def reference_of(program: Program, config: Any, weights: dict[str, torch.Tensor]) -> Any:
    """transformers 4 and 5 misread how the other ties and scales the head, so here it is untied and unscaled."""
    import transformers

    names = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
    table = next(weights[name] for name in names if name in weights)
    weights = weights | dict.fromkeys(names, table)
    config.tie_word_embeddings = config.scale_decoder_outputs = False
    classes = transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    if program.neuron_config.generates:
        classes, config.is_encoder_decoder = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, True
        scale = program.config.hidden_size**-0.5 if program.config.scale_decoder_outputs else 1
        weights["lm_head.weight"] = weights.get("lm_head.weight", table) * scale
    return classes[type(config)].from_pretrained(None, config=config, state_dict=weights, dtype=torch.float32).eval()
