import inspect
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import neuronxcc.driver
import torch

from neuronx_distributed.trace import context
from neuronx_distributed.trace.model import NxDModel
from optimum_neuron_nxd.backends.rehearsal import torch_xla_trace

calls = []  # what was traced and compiled, for tests to count


@dataclass
class TraceArtifacts:
    trace: torch_xla_trace.Trace
    route: tuple
    weight_name_to_idx: dict
    types: dict  # the shape and dtype of every input, weight and buffer


class ModelBuilder:
    def __init__(self, model, weights_to_skip_layout_optimization=None):
        self.model = model
        self.trace_artifacts_collection = {}
        self.world_size = context.current.world_size if context.current else 1

    def trace(self, args=None, kwargs=None, tag=None, spmd=True):
        assert spmd
        assert args is None, "the stand-in takes keywords only"
        signature = inspect.signature(self.model.forward)
        for parameter in signature.parameters.values():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise NotImplementedError("forward may not take *args or **kwargs")
            if parameter.default not in (parameter.empty, None):
                raise ValueError(f"{parameter.name} has a default that is not None")
        inputs = signature.bind(**kwargs).arguments
        if not inputs or not all(isinstance(value, torch.Tensor) for value in inputs.values()):
            raise ValueError("every input must be a tensor")

        weights = dict(self.model.named_parameters())
        tensors = {**weights, **dict(self.model.named_buffers()), **inputs}
        try:
            assert len(weights) == len(list(self.model.named_parameters(remove_duplicate=False))), (
                "moving unties weights"
            )
            assert all(tensor.device.type == "cpu" for tensor in tensors.values()), "only CPU tensors move to XLA"
            trace = torch_xla_trace.trace(self.model, inputs)  # which enforces the rules of aliasing
        except Exception as error:
            raise RuntimeError(f"HLO generation failed: {error}") from error
        read = [name for name in trace.parameters if isinstance(name, str) and name in weights]
        self.trace_artifacts_collection[tag] = TraceArtifacts(
            trace,
            route=tuple((name, tuple(tensor.shape)) for name, tensor in inputs.items()),
            weight_name_to_idx={name.replace(".", "->"): at for at, name in enumerate(read)},
            types={name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()},
        )
        calls.append(("trace", tag))
        return self

    def compile(self, priority_model_key=None, compiler_workdir=None, compiler_args=None, max_workers=None):
        graphs, kept = self.trace_artifacts_collection, None
        assert max_workers is None or max_workers >= 1
        if priority_model_key:
            assert context.platform_target() != "trn2", "the layout converter is always built with --lnc=1"
            kept = {name.replace("->", ".") for name in graphs[priority_model_key].weight_name_to_idx}
        try:
            for tag, artifacts in graphs.items():
                assert artifacts.weight_name_to_idx, "a graph needs a weight"
                _compile(tag, artifacts.trace.hlo, Path(compiler_workdir) / tag / "now", compiler_args)
        except Exception as error:
            raise RuntimeError("Compilation process failed") from error
        calls.append(("compile", priority_model_key, compiler_args))
        return NxDModel(self.world_size, graphs, context.platform_target(), kept)


def _compile(tag, hlo, folder, flags):
    words = flags.split()
    assert words[words.index("--target") + 1] == context.platform_target()
    assert re.search(r"-O\d", flags), "the SDK would add -O1"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "graph.hlo").write_bytes(hlo)
    arguments = shlex.split(
        f"compile graph.hlo --framework XLA --output graph.neff {flags} --logfile={folder}/log-neuron-cc.txt"
    )
    try:
        subprocess.run([sys.executable, "-S", neuronxcc.driver.__path__[0], *arguments], cwd=folder, check=True)
    except subprocess.CalledProcessError as error:
        raise RuntimeError(f"Compilation failed for {tag}") from error
