"""What the ranks tell each other, and which of them speaks to the user."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any

from torch import distributed

from optimum_neuron_nxd.errors import NeuronError, TrainingError


def is_first() -> bool:
    """Known before the process group starts, too."""
    return not (distributed.get_rank() if distributed.is_initialized() else int(os.environ.get("RANK", 0)))


def from_every_rank(value: Any) -> list[Any]:
    values = [value] * (distributed.get_world_size() if distributed.is_initialized() else 1)
    if len(values) > 1:
        distributed.all_gather_object(values, value)
    return values


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Every rank waits at the end, and if one has failed, all raise its error, so that none goes on alone."""
    failure: NeuronError | OSError | None = None
    try:
        yield
    except (NeuronError, OSError) as error:
        failure = error
    for failed in filter(None, from_every_rank(failure)):
        raise failure or failed


@contextlib.contextmanager
def writing(what: object) -> Iterator[None]:
    with together():
        try:
            yield
        except NeuronError:
            raise
        except OSError as error:
            raise TrainingError(f"Cannot write {what}: {error}") from error


@contextlib.contextmanager
def one_voice() -> Iterator[None]:
    """The other ranks would only repeat the first one's notices, and those of torch and transformers."""
    before = logging.root.manager.disable
    if not is_first():
        logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)
