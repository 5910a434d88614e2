"""`torchrun --nproc-per-node N -m optimum_neuron_nxd.training RECIPE [overrides]`."""

from optimum_neuron_nxd.training.command import main

main()
