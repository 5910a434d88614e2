"""The user's compile cache."""

from pathlib import Path

from optimum_neuron_nxd.backends.protocol import Backend
from optimum_neuron_nxd.files import digest, scratch_folder, user_cache
from optimum_neuron_nxd.plan.program import Program
from optimum_neuron_nxd.report import logger
from optimum_neuron_nxd.store import compiled
from optimum_neuron_nxd.store.atomic import locked, replacing
from optimum_neuron_nxd.store.identity import identity


def graphs_for(program: Program, backend: Backend, shipped: Path | None = None, use_cache: bool = True) -> Path:
    """A folder with the compiled graphs of `program`: from an export's `shipped` ones, from the cache, or new."""
    wanted = identity(program, backend)
    key = digest(wanted)
    if shipped is not None:
        reasons = []
        for folder in shipped.glob("*/"):
            reasons.append(compiled.objections(folder, wanted))
            if not reasons[-1]:
                return folder
        nearest = min(reasons or [["there are none"]], key=len)
        reason = "; ".join(nearest)
        logger.warning(f"The export's compiled graphs do not serve here ({reason}), so they are made again.")

    entry = (user_cache("graphs") if use_cache else scratch_folder()) / key
    with locked(entry):  # a second export of the same model waits, and then finds it
        if not compiled.objections(entry, wanted):
            logger.info("Found the compiled graphs in the cache")
            return entry
        with replacing(entry) as folder:
            backend.compile(program, folder)
            compiled.seal(folder, wanted)
    return entry
