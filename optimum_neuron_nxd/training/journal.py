"""A run's progress: a line on standard error, and the same figures in log.jsonl."""

import datetime
import json
import time
from pathlib import Path

from optimum_neuron_nxd.files import write_atomically
from optimum_neuron_nxd.report import logger
from optimum_neuron_nxd.training.ranks import is_first, writing
from optimum_neuron_nxd.training.recipes import Recipe

_FORMATS = {"learning_rate": ".2e", "tokens_per_second": ".0f"}


class Journal:
    def __init__(self, home: Path, recipe: Recipe, done: int) -> None:
        """What was logged after step `done` is about to happen again, and so is dropped."""
        self._file, self._recipe, self._done, self._started = home / "log.jsonl", recipe, done, time.monotonic()
        with writing(self._file):
            if is_first():
                home.mkdir(parents=True, exist_ok=True)
                lines = self._file.read_bytes().splitlines(keepends=True) if self._file.exists() else []
                write_atomically(self._file, b"".join(line for line in lines if 0 < _step_of(line) <= done))

    def note(self, step: int, results: dict[str, float]) -> None:
        steps = self._recipe.steps
        if step % self._recipe.log_every and step < steps and "validation_loss" not in results:
            return
        with writing(self._file):
            if is_first():
                with self._file.open("a") as file:
                    print(json.dumps({"step": step, **results}), file=file)
        left = round((time.monotonic() - self._started) / (step - self._done) * (steps - step))
        figures = (f"{name.replace('_', ' ')} {value:{_FORMATS.get(name, '.4f')}}" for name, value in results.items())
        logger.info(f"Step {step}/{steps}: {', '.join(figures)}; about {datetime.timedelta(seconds=left)} left")


def _step_of(line: bytes) -> int:
    try:
        return int(json.loads(line)["step"])
    except (ValueError, LookupError, TypeError):  # cut off when the run was killed
        return 0
