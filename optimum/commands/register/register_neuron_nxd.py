"""Found and imported by `optimum-cli` at every start."""

from optimum_neuron_nxd.cli.plugin import commands

REGISTER_COMMANDS = commands()
