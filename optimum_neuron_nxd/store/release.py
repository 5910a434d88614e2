"""The version of the code that makes graphs. Imports neither torch nor a compiler."""

import functools
import importlib.metadata
from pathlib import Path

from optimum_neuron_nxd.files import checksum, digest

PACKAGE = Path(__file__).parent.parent


@functools.cache
def graph_code(backend: str) -> str:
    parts = ("layers", "models", "plan/buckets.py", "plan/program.py", "plan/encoders.py", f"backends/{backend}")
    paths = [path for part in parts for path in (PACKAGE / part, *sorted((PACKAGE / part).rglob("*")))]
    return digest([checksum(path) for path in paths if path.suffix in (".py", ".h", ".cc")])


def is_outdated(identity: dict[str, str]) -> bool:
    """Whether this installation would never ask for such graphs."""
    backend = identity.get("backend")
    if backend not in ("cpu", "neuron") or identity.get("graph code") != graph_code(backend):
        return True
    # The Neuron compiler is not judged: a host without it may keep graphs for the hosts that have it.
    return backend == "cpu" and identity.get("compiler") != f"jax {importlib.metadata.version('jax')}"
