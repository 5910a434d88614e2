"""The comparison with transformers that ends an export."""

from optimum_neuron_nxd.errors import MismatchError
from optimum_neuron_nxd.export.comparison import TOLERANCES, tolerance_on_neuron
from optimum_neuron_nxd.export.exported import Exported
from optimum_neuron_nxd.export.reference import NoReferenceError, load_reference, require_reference
from optimum_neuron_nxd.export.trials import short_trial
from optimum_neuron_nxd.report import logger


def validate(exported: Exported, atol: float | None = None) -> None:
    program, checkpoint = exported.program, exported.checkpoint
    try:
        require_reference(program, checkpoint)
        logger.info("Comparing with transformers")
        reference = load_reference(program, checkpoint)
    except NoReferenceError as reason:
        logger.warning(f"Not compared with transformers: {reason}.")
        return
    config = program.neuron_config
    share = tolerance_on_neuron(config) if exported.runtime.target else TOLERANCES[config.torch_dtype]
    comparison = short_trial(program, checkpoint).compare(exported.runner, reference, share, atol)
    if not comparison.passed:
        raise MismatchError(
            f"The export does not match transformers: {comparison}. "
            "If that is close enough, raise atol or disable validation."
        )
    logger.info(f"Matches transformers on the {exported.runtime.name} back end: {comparison}")
