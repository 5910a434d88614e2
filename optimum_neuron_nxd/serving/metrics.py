"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from optimum_neuron_nxd.engine.engine import Engine

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 480)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"nxd_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"nxd_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"nxd_{name}", meaning, registry=registry)

        self.requests = counter("requests", "Generation requests; 499 means that the client left", "route", "status")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens")
        self.cached_tokens = counter("cached_prompt_tokens", "Prompt tokens that a slot held already")
        self.generated_tokens = counter("generated_tokens", "New tokens")
        self.first_token = seconds("time_to_first_token", "From joining the queue to a sequence's first token")
        self.duration = seconds("request_duration", "From a request's arrival to the end of its successful reply")
        gauge("slots", "Sequences that can run at once").set(engine.batch_size)
        gauge("sequences_running", "Slots in use").set_function(lambda: len(engine.running))
        gauge("sequences_waiting", "Sequences that wait for a slot").set_function(lambda: len(engine.waiting))
        if speculator := engine.speculator:
            gauge("draft_tokens", "Draft tokens verified so far").set_function(lambda: speculator.drafted)
            gauge("draft_tokens_accepted", "Those that were right").set_function(lambda: speculator.accepted)
