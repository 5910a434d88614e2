"""What compiled graphs depend on. Weights and paths are not part of it, so a fine-tune shares its base's graphs."""

import dataclasses
import functools
import inspect
import marshal
from pathlib import Path
from typing import Any

from optimum_neuron_nxd.backends.protocol import Backend
from optimum_neuron_nxd.files import checksum, digest
from optimum_neuron_nxd.plan.program import Program

_PACKAGE = Path(__file__).parent.parent
_NOT_ARCHITECTURE = ("raw", "stored_dtype", "max_position_embeddings")
_NOT_SETTINGS = ("checkpoint_id", "checkpoint_revision", "target", "optlevel")  # a back end's fingerprint has these two


def identity(program: Program, backend: Backend) -> dict[str, str]:
    """Flat and readable, so that two of them can be compared for the user."""
    config = program.config
    facts: dict[str, Any] = {"backend": backend.name, **backend.fingerprint(program)}
    facts |= {item.name: getattr(config, item.name) for item in dataclasses.fields(config)}
    facts |= {name: value for name, value in program.neuron_config.to_dict().items() if name not in _NOT_SETTINGS}
    facts |= {"rope": digest(dataclasses.asdict(config.rope)), "windows": digest(config.windows)}
    facts["graph code"] = _own_code(backend.name)
    if foreign := _foreign_code(program):
        # Someone else's modules may read any key of config.json.
        facts["model code"] = digest([foreign, {key: value for key, value in config.raw.items() if _may_matter(key)}])
    return {name: str(value) for name, value in facts.items() if name not in _NOT_ARCHITECTURE}


def differences(wanted: dict[str, str], found: dict[str, str]) -> list[str]:
    names = [name for name in {**wanted, **found} if wanted.get(name) != found.get(name)]
    if "backend" in names:
        names = ["backend"]
    opaque = ("graph code", "model code", "rope", "windows")
    return [
        f"the {name} changed" if name in opaque else f"{name} was {found.get(name)} and is now {wanted.get(name)}"
        for name in names
    ]


@functools.cache
def _own_code(backend: str) -> str:
    parts = ("layers", "models", "plan/buckets.py", "plan/program.py", f"backends/{backend}")
    paths = [path for part in parts for path in (_PACKAGE / part, *sorted((_PACKAGE / part).rglob("*")))]
    return digest([checksum(path) for path in paths if path.suffix in (".py", ".h", ".cc")])


def _foreign_code(program: Program) -> list[str]:
    classes = {base for module in program.build().modules() for base in type(module).__mro__}
    ours = ("builtins", "torch", _PACKAGE.name)
    return sorted(_code_of(cls) for cls in classes if cls.__module__.partition(".")[0] not in ours)


def _code_of(cls: type) -> str:
    try:
        source = checksum(Path(inspect.getfile(cls)))
    except (OSError, TypeError):  # typed into a notebook
        source = digest([marshal.dumps(item.__code__) for item in vars(cls).values() if inspect.isfunction(item)])
    return f"{cls.__qualname__} {source}"


def _may_matter(key: str) -> bool:
    return not key.startswith("_") and not key.endswith(("_token_id", "dtype", "transformers_version", "use_cache"))
