"""From StableHLO to machine code, which stays in the user's cache and never enters an export."""

import contextlib
import hashlib
import os
from pathlib import Path

import jax
from jax.experimental import serialize_executable
from jax.stages import Compiled

from optimum_neuron_nxd.backends.cpu.layout import Layout
from optimum_neuron_nxd.backends.cpu.library import processor
from optimum_neuron_nxd.backends.cpu.lowering import signature
from optimum_neuron_nxd.files import checksum, digest, user_cache, write_atomically
from optimum_neuron_nxd.plan.buckets import Graph

_OPTIONS: dict[str, str | bool] = {}
_SEAL = hashlib.sha256().digest_size


def executable(layout: Layout, graph: Graph, file: Path) -> Compiled:
    """The executable for the lowered graph in `file`."""
    key = digest([checksum(file), processor(), jax.__version__, _OPTIONS, os.environ.get("XLA_FLAGS")])
    cached = user_cache("executables") / key
    exported = jax.export.deserialize(bytearray(file.read_bytes()))
    if code := _read(cached):
        devices = list(layout.mesh.devices)
        return serialize_executable.deserialize_and_load(code, exported.in_tree, exported.out_tree, "cpu", devices)

    function = jax.jit(exported.call, donate_argnums=1, out_shardings=(layout.whole, layout.split))
    compiled = function.lower(*signature(layout, graph)).compile(_OPTIONS)
    code, _, _ = serialize_executable.serialize(compiled)
    with contextlib.suppress(OSError):  # a full cache only costs the next start some time
        write_atomically(cached, hashlib.sha256(code).digest() + code)
    return compiled


def _read(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    seal, code = content[:_SEAL], content[_SEAL:]
    return code if hashlib.sha256(code).digest() == seal else None
