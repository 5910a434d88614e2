"""Training checkpoints: torch's distributed checkpoint of the parameters and the optimizer, which any layout reads."""

import re
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from optimum_neuron_nxd.errors import CheckpointError, TrainingError
from optimum_neuron_nxd.files import read_json, write_json
from optimum_neuron_nxd.store.atomic import remove
from optimum_neuron_nxd.training.model import ParallelModel
from optimum_neuron_nxd.training.ranks import is_first, writing

FORMAT_VERSION = 1
RECORD = "training.json"
_PARTIAL = ".partial"


def saved_steps(home: Path) -> list[Path]:
    """The whole checkpoints, oldest first. One gets its name only when all of it is there."""
    found = [path for path in home.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.partition("-")[2]))


def read_record(folder: Path) -> dict[str, Any]:
    record = read_json(folder / RECORD)
    if record.get("format_version") != FORMAT_VERSION:
        raise CheckpointError(
            f"{folder / RECORD} has format_version {record.get('format_version')!r}, and this release reads "
            f"{FORMAT_VERSION}. Upgrade optimum-neuron-nxd."
        )
    if type(record.get("step")) is not int or not isinstance(record.get("settings"), dict):
        raise CheckpointError(f"{folder / RECORD} is damaged. Remove that folder to resume from the one before it.")
    return record


def save(home: Path, step: int, settings: dict[str, Any], model: ParallelModel, optimizer: Any, keep: int) -> None:
    partial, folder = home / _PARTIAL, home / f"step-{step:06}"
    with writing(folder):
        if is_first():
            remove(partial)
            partial.mkdir(parents=True)
    try:
        with warnings.catch_warnings(action="ignore"):
            dcp.save(_state(model, optimizer), storage_writer=_Writer(partial))
    except dcp.CheckpointException as error:  # on every rank
        if is_first():
            shutil.rmtree(partial, ignore_errors=True)  # it may be what fills the disk
        raise TrainingError(
            f"Step {step} could not be saved in {home} ({_cause(error)}). Is the disk full? Earlier ones are whole."
        ) from error
    with writing(folder):
        if is_first():
            write_json(partial / RECORD, {"format_version": FORMAT_VERSION, "step": step, "settings": settings})
            partial.rename(folder)
            for old in saved_steps(home)[:-keep]:
                remove(old.rename(partial))  # renamed first, so that half of one is never taken for a checkpoint


def load(folder: Path, model: ParallelModel, optimizer: Any) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):
            dcp.load(_state(model, optimizer), checkpoint_id=folder)
    except dcp.CheckpointException as error:
        raise CheckpointError(
            f"{folder} cannot be read ({_cause(error)}). Remove it to resume from the checkpoint before it."
        ) from error


def _state(model: ParallelModel, optimizer: Any) -> dict[str, torch.Tensor]:
    """Keyed by the parameters' own names, which no layout changes. Two stages' copies of the table share a key."""
    state = {}
    for name, parameter in model.named_parameters():
        if not optimizer.state[parameter]:
            moments = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
            optimizer.state[parameter] = moments | {"step": torch.zeros((), device=parameter.device)}
        state[name] = parameter.detach()
        state |= {f"optimizer.{name}.{key}": value for key, value in optimizer.state[parameter].items()}
    return state


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """It would record this host's path."""


def _cause(error: dcp.CheckpointException) -> str:
    first, _ = next(iter(error.failures.values()))
    return f"{type(first).__name__}: {str(first).strip().partition(chr(10))[0]}"
