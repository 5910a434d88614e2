"""A model together with its export settings: all that a back end needs to know."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from optimum_neuron_nxd.checkpoint.model_config import ModelConfig
from optimum_neuron_nxd.checkpoint.tensors import Stored
from optimum_neuron_nxd.config import NxDNeuronConfig
from optimum_neuron_nxd.layers.cache import ROW_WIDTH
from optimum_neuron_nxd.layers.decoder import Decoder
from optimum_neuron_nxd.layers.sampler import REPETITION, SETTINGS_WIDTH
from optimum_neuron_nxd.models import weights
from optimum_neuron_nxd.models.llama import StateDict
from optimum_neuron_nxd.models.registry import Family, identify
from optimum_neuron_nxd.plan.buckets import Graph, graphs, with_buckets


@dataclasses.dataclass(frozen=True)
class Program:
    family: Family
    config: ModelConfig
    neuron_config: NxDNeuronConfig

    @classmethod
    def of(cls, raw_config: dict[str, Any], neuron_config: NxDNeuronConfig) -> "Program":
        return cls(*identify(raw_config), with_buckets(neuron_config))

    @functools.cached_property
    def graphs(self) -> list[Graph]:
        return graphs(self.neuron_config)

    def build(self) -> Decoder:
        """One rank's modules, on the meta device."""
        with torch.device("meta"):
            return self.family._model_cls(self.config, self.neuron_config).eval().requires_grad_(False)

    def convert(self, model: Decoder, stored: Mapping[str, Stored]) -> StateDict:
        """The checkpoint under the names of `model`, checked against it."""
        convert = self.family.convert_hf_to_neuron_state_dict
        return weights.converted(model, stored, lambda state: convert(state, self.config, self.neuron_config))

    def example(self, graph: Graph) -> dict[str, torch.Tensor]:
        """`inputs`, as tensors to trace with."""
        return {name: torch.from_numpy(array) for name, array in self.inputs(graph).items()}

    def inputs(self, graph: Graph) -> dict[str, np.ndarray]:
        """The inputs of a graph, in order. As they are, they are valid and mean "only padding"."""
        if graph.kind == "head":
            return {"picks": np.zeros(graph.batch, np.int32)}
        inputs: dict[str, np.ndarray] = {
            "input_ids": np.zeros((graph.batch, graph.tokens), np.int32),
            "rows": np.zeros((graph.batch, ROW_WIDTH), np.int32),
            "attended": np.zeros(graph.attended, np.int32),
        }
        if self.neuron_config.on_device_sampling:
            inputs["settings"] = np.zeros((graph.batch, SETTINGS_WIDTH), np.float32)
            inputs["settings"][:, REPETITION] = 1  # a divisor, and even padding should make no NaN
        return inputs
