"""What the user sees while we work: notices, progress and errors, all on standard error."""

import argparse
import logging
import os
import sys
from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

from optimum_neuron_nxd.errors import NeuronError

logger = logging.getLogger("optimum_neuron_nxd")

Item = TypeVar("Item")


def progress(items: Collection[Item], doing: str) -> Iterable[Item]:
    """Iterate over `items` behind a progress bar, which `TQDM_DISABLE=1` turns off."""
    from tqdm import tqdm

    return tqdm(items, desc=doing, bar_format="{desc}: {n_fmt}/{total_fmt} |{bar:20}| {elapsed}")


def gigabytes(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"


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
