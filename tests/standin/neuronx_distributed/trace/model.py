import os
import pickle
from pathlib import Path

import torch

from optimum_neuron_nxd.backends.rehearsal import replicas


class NxDModel:
    def __init__(self, world_size, graphs, target, kept_weights):
        self._ranks, self._graphs, self._target, self._kept = world_size, graphs, target, kept_weights
        self._held, self._executables, self.loaded_on_neuron = {}, {}, False

    def save(self, path_to_save, save_weights=False):
        assert isinstance(path_to_save, str)
        assert not save_weights
        Path(path_to_save).write_bytes(pickle.dumps((self._ranks, self._graphs, self._target, self._kept)))

    @classmethod
    def load(cls, path_to_model, start_rank=None, local_ranks_size=None):
        model = cls(*pickle.loads(Path(path_to_model).read_bytes()))
        if os.environ.get("STANDIN_DEVICE") != model._target:
            raise RuntimeError(f"no device runs a NEFF for {model._target}")
        assert os.environ.get("NEURON_LOGICAL_NC_CONFIG") in (None, "2" if model._target == "trn2" else "1")
        return model

    def set_weights(self, sharded_checkpoint):
        assert not self.loaded_on_neuron
        assert len(sharded_checkpoint) == self._ranks
        self._types = {name: (x.shape, x.dtype) for name, x in sharded_checkpoint[0].items()}
        for name in self._kept or sharded_checkpoint[0]:  # the layout converter drops all others
            self._held[name] = replicas.spread([weights[name] for weights in sharded_checkpoint])

    def replace_weights(self, sharded_checkpoint):
        self.loaded_on_neuron = False
        self.set_weights(sharded_checkpoint)
        self.to_neuron()

    def to_neuron(self):
        first = next((graph for graph in self._graphs.values() if graph.trace.state), None)
        for name in first.trace.state if first else ():
            shape, dtype = self._types[name] = first.types[name]
            self._held[name] = replicas.spread([torch.zeros(shape, dtype=dtype)] * self._ranks)
        for graph in self._graphs.values():
            for name in {name for name in graph.trace.parameters if isinstance(name, str)} - dict(graph.route).keys():
                if name not in self._held or self._types[name] != graph.types[name]:
                    raise RuntimeError(f"{name} is missing, or not as it was traced")
        self.loaded_on_neuron = True

    def __call__(self, *args, model_name=None, forward_mode="default", **kwargs):
        assert self.loaded_on_neuron
        assert (args, forward_mode) == ((), "default")
        given = {name: tuple(tensor.shape) for name, tensor in kwargs.items()}
        routes = [tag for tag, graph in self._graphs.items() if dict(graph.route) == given]
        if not routes:
            raise KeyError(given)
        assert model_name in routes or (model_name is None and len(routes) == 1)
        tag = model_name or routes[0]
        assert all(tensor.dtype == self._graphs[tag].types[name][1] for name, tensor in kwargs.items())
        if tag not in self._executables:
            self._executables[tag] = replicas.Replicas(self._graphs[tag].trace, self._ranks)
        return tuple(map(torch.from_numpy, self._executables[tag](self._held, kwargs)))
