"""The engine: jobs wait for a cache slot, fill it chunk by chunk, and then decode together."""

from collections import deque
from collections.abc import Generator, Sequence

import numpy as np

from optimum_neuron_nxd.backends.protocol import Runner
from optimum_neuron_nxd.engine import host_sampler
from optimum_neuron_nxd.engine.request import FinishReason, Job, Output, Request
from optimum_neuron_nxd.engine.stepper import Stepper
from optimum_neuron_nxd.errors import InputError
from optimum_neuron_nxd.layers.rotary import switch_length
from optimum_neuron_nxd.plan.buckets import Graph
from optimum_neuron_nxd.plan.program import Program


class Engine:
    """Not thread-safe."""

    def __init__(self, program: Program, runner: Runner, graphs: Sequence[Graph] | None = None) -> None:
        """`graphs` limits it to some of the program's."""
        self.vocab, self.length = program.config.vocab_size, program.neuron_config.sequence_length
        self._stepper = Stepper(program, runner, graphs or program.graphs)
        self._switch = switch_length(program.config.rope, self.length)
        self._free = list(reversed(range(program.neuron_config.batch_size)))
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def check(self, request: Request) -> None:
        """Raise `InputError` if `request` cannot run."""
        if not request.prompt:
            raise InputError("The prompt is empty. Give at least one token.")
        if len(request.prompt) + bool(request.max_new_tokens) > self.length:
            raise InputError(
                f"The prompt has {len(request.prompt)} tokens, but the model was exported for {self.length}, output "
                "included. Shorten it, or export with a larger sequence_length."
            )
        for ids in (request.prompt, request.stop_ids, request.sampling.logit_bias):
            if ids and not 0 <= min(ids) <= max(ids) < self.vocab:
                wrong = min(ids) if min(ids) < 0 else max(ids)
                raise InputError(
                    f"The token id {wrong} is outside the vocabulary, 0 to {self.vocab - 1}. "
                    "Is this the model's own tokenizer?"
                )

    def submit(self, request: Request) -> Job:
        self.check(request)
        job = Job(request, limit=min(len(request.prompt) + request.max_new_tokens, self.length))
        self._waiting.append(job)
        return job

    def finish(self, job: Job, reason: FinishReason = "cancelled") -> None:
        if job.finish_reason is not None:
            return
        job.finish_reason = reason
        if job.slot < 0:
            self._waiting.remove(job)
        else:
            self._running.remove(job)
            self._free.append(job.slot)

    def step(self) -> list[Output]:
        """Run one prefill chunk, and one token of every job that is decoding, so that no prompt stalls the rest."""
        while self._waiting and self._free:
            job = self._waiting.popleft()
            job.slot = self._free.pop()
            self._running.append(job)

        outputs = []
        if filling := next((job for job in self._running if job.pending > 1), None):
            outputs += self._advance(self._stepper.prefill_graph(filling), [filling])
        ready = [job for job in self._running if job.pending == 1]
        while ready:
            graph = self._stepper.decode_graph(ready)
            outputs += self._advance(graph, ready[: graph.batch])
            ready = ready[graph.batch :]
        return outputs

    def run(self, requests: Sequence[Request]) -> Generator[tuple[int, Output], None, None]:
        """Run `requests` to their ends, giving each output with its request's index. Closing early cancels them."""
        jobs: dict[Job, int] = {}
        try:
            for index, request in enumerate(requests):
                jobs[self.submit(request)] = index
            while self.busy:
                yield from ((jobs[output.job], output) for output in self.step())
        finally:
            for job in jobs:
                self.finish(job)

    def _advance(self, graph: Graph, jobs: Sequence[Job]) -> list[Output]:
        # One draw for each new token, however the prompt was cut up: a seed's text does not depend on the batch.
        draws = [float(job.random.random(dtype=np.float32)) if job.pending <= graph.tokens else 0.0 for job in jobs]
        results = self._stepper.step(graph, jobs, draws)
        logits = self._logits(graph, jobs, results)
        outputs = []
        for row, job in enumerate(jobs):
            job.cached += min(job.pending, graph.tokens)
            token = logprob = None
            if not job.pending and len(job.tokens) < job.limit:
                if self._stepper.samples_on_device(job):
                    token, logprob = int(results[0][row, 0]), float(results[1][row, 0])
                else:
                    token, logprob = _sample_on_host(logits[row][-1], job, draws[row])
                self._append(job, token)
            elif not job.pending:
                self.finish(job, "length")
            outputs.append(Output(job, token, logprob, logits.get(row) if job.request.logits != "none" else None))
        return outputs

    def _logits(self, graph: Graph, jobs: Sequence[Job], results: Sequence[np.ndarray]) -> dict[int, np.ndarray]:
        """The logits that the host needs of each row, before the jobs are moved on."""
        logits, picks = {}, {}
        for row, job in enumerate(jobs):
            start, end = row * graph.tokens, row * graph.tokens + min(job.pending, graph.tokens)
            if job.request.logits == "all" and not job.generated:
                picks[row] = range(start, end)
            elif job.pending > graph.tokens:
                continue
            elif not self._stepper.program.neuron_config.on_device_sampling:
                logits[row] = results[0][row : row + 1]
            elif job.request.logits != "none" or not self._stepper.samples_on_device(job):
                picks[row] = range(end - 1, end)
        if picks:
            joined = self._stepper.logits([pick for span in picks.values() for pick in span])
            logits |= zip(picks, np.split(joined, np.cumsum([len(span) for span in picks.values()])[:-1]), strict=True)
        return logits

    def _append(self, job: Job, token: int) -> None:
        job.tokens.append(token)
        if token in job.request.stop_ids:
            self.finish(job, "stop")
        elif len(job.tokens) == job.limit:
            self.finish(job, "length")
        elif len(job.tokens) - 1 == self._switch:
            job.cached = 0  # LongRoPE now rotates every position differently, so the cached keys are void


def _sample_on_host(logits: np.ndarray, job: Job, draw: float) -> tuple[int, float]:
    sampling = job.request.sampling
    token = host_sampler.choose(host_sampler.filtered(host_sampler.penalised(logits, job), sampling), sampling, draw)
    return token, float(host_sampler.log_softmax(logits)[token])
