"""Writing a folder so that, whenever the writer dies, the old folder or the new one is there whole, or neither."""

import contextlib
import errno
import fcntl
import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def locked(target: Path, wait: bool = True) -> Iterator[None]:
    """Keep other writers of `target` out, on this host or another. The lock dies with its holder.

    Without `wait`, raises BlockingIOError if someone has it.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    path = target.with_name(f".{target.name}.lock")
    while True:
        with path.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):  # some mounts have no locks
                    raise
            # The holder before us has removed the file that we locked, unless it is still the one at `path`.
            if os.fstat(file.fileno()).st_nlink:
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """An empty folder beside `target`, which takes its place at the end. The caller holds `locked(target)`."""
    prefix = f".{target.name}.partial-"
    for abandoned in target.parent.glob(f"{glob.escape(prefix)}*"):
        with contextlib.suppress(OSError):
            remove(abandoned)
    new, old = (target.with_name(prefix + uuid.uuid4().hex[:8]) for _ in range(2))
    new.mkdir()
    try:
        yield new
        if os.path.lexists(target):
            target.rename(old)
        new.rename(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        for leftover in (new, old):
            with contextlib.suppress(OSError):
                remove(leftover)


def remove(path: Path) -> None:
    """Remove a file, a folder or a link, but never what a link points to."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
