"""The `optimum-nxd` script, and what it shares with the `optimum-cli` plug-in."""

import argparse
import logging
import os
import sys
from collections.abc import Callable, Sequence

from optimum_neuron_nxd import __version__
from optimum_neuron_nxd.cli import bench, cache, check, deploy, export, generate, plan, serve
from optimum_neuron_nxd.errors import NeuronError
from optimum_neuron_nxd.report import logger

COMMANDS = {
    "export": export,
    "generate": generate,
    "plan": plan,
    "check": check,
    "cache": cache,
    "serve": serve,
    "bench": bench,
    "deploy": deploy,
}


def add_commands(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.HELP, description=module.HELP)
        module.add_arguments(command)
        command.set_defaults(command=module.run)


def execute(command: Callable[[argparse.Namespace], None], args: argparse.Namespace) -> None:
    """Run a command with its progress on standard error. A failure that is not our own bug is one line."""
    handler, level = logging.StreamHandler(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        command(args)
    except BrokenPipeError:  # as in `| head`; Python would complain again when it flushes
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(141) from None
    except (NeuronError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("optimum-nxd", description="Language models for AWS Inferentia2 and Trainium.")
    parser.add_argument("--version", action="version", version=__version__)
    add_commands(parser)
    args = parser.parse_args(arguments)
    execute(args.command, args)
