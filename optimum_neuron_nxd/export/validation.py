"""The comparison with transformers that ends an export."""

from optimum_neuron_nxd.errors import MismatchError
from optimum_neuron_nxd.export.comparison import TOLERANCES, tolerance_on_neuron
from optimum_neuron_nxd.export.exported import Exported
from optimum_neuron_nxd.export.reference import NoReferenceError, load_reference, require_reference
from optimum_neuron_nxd.export.trials import short_trial
from optimum_neuron_nxd.plan.work import state_bytes
from optimum_neuron_nxd.report import logger


def validate(exported: Exported, atol: float | None = None) -> None:
    program, checkpoint = exported.program, exported.checkpoint
    config, on_device = program.neuron_config, exported.runtime.target is not None
    try:
        require_reference(program, checkpoint, 0 if on_device else config.tp_degree * state_bytes(program.build()))
        logger.info("Comparing with transformers")
        reference = load_reference(program, checkpoint)
    except NoReferenceError as reason:
        logger.warning(f"Not compared with transformers: {reason}.")
        return
    share = tolerance_on_neuron(config) if on_device else TOLERANCES[config.torch_dtype]
    comparison = short_trial(program, checkpoint).compare(exported.runner, reference, share, atol)
    if not comparison.passed:
        raise MismatchError(
            f"The export does not match transformers: {comparison}. "
            "If that is close enough, raise atol or disable validation."
        )
    logger.info(f"Matches transformers on the {exported.runtime.name} back end: {comparison}")
