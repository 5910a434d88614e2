"""Putting an export behind a SageMaker endpoint, and taking it down again."""

from optimum_neuron_nxd.sagemaker.lifecycle import delete, deploy

__all__ = ["delete", "deploy"]
