"""A back end that compiles nothing, and counts how often it is asked to."""

import dataclasses

from optimum_neuron_nxd import NxDNeuronConfig
from optimum_neuron_nxd.plan.program import Program
from tests import tiny


@dataclasses.dataclass
class Counting:
    name: str = "neuron"
    target: str | None = None
    facts: dict = dataclasses.field(default_factory=dict)
    files: tuple = ("model.pt",)
    compiled: int = 0

    def fingerprint(self, program):
        return {"compiler": "counting 1", "target": "trn1", "flags": "-O2"} | self.facts

    def compile(self, program, folder):
        self.compiled += 1
        for name in self.files:
            (folder / name).write_text(f"{name} for {program.neuron_config.batch_size} {self.facts}")


def program(config=None, **settings):
    return Program.of({"model_type": "llama"} | tiny.SIZES | (config or {}), NxDNeuronConfig(**settings))
