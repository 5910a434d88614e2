"""What the user sees while we work: notices, progress lines and progress bars, all on standard error."""

import logging
from collections.abc import Collection, Iterable
from typing import TypeVar

logger = logging.getLogger("optimum_neuron_nxd")

Item = TypeVar("Item")


def progress(items: Collection[Item], doing: str) -> Iterable[Item]:
    """Iterate over `items` behind a progress bar, which `TQDM_DISABLE=1` turns off."""
    from tqdm import tqdm

    return tqdm(items, desc=doing, bar_format="{desc}: {n_fmt}/{total_fmt} |{bar:20}| {elapsed}")


def gigabytes(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"
