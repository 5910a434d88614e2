"""A folder of compiled graphs with its manifest. An export's `compiled/<key>` and a cache entry are both one."""

from pathlib import Path

from optimum_neuron_nxd.errors import CheckpointError
from optimum_neuron_nxd.files import checksum, read_json, write_json
from optimum_neuron_nxd.store.identity import differences

MANIFEST = "manifest.json"


def seal(folder: Path, identity: dict[str, str]) -> None:
    files = {path.name: checksum(path) for path in sorted(folder.iterdir())}
    write_json(folder / MANIFEST, {"identity": identity, "files": files})


def read_manifest(folder: Path) -> tuple[dict[str, str], dict[str, str]] | None:
    """The folder's identity and its files' checksums, or None if the manifest is unreadable."""
    try:
        manifest = read_json(folder / MANIFEST)
    except (CheckpointError, OSError):
        return None
    identity, files = manifest.get("identity"), manifest.get("files")
    if (
        isinstance(identity, dict)
        and isinstance(files, dict)
        and files
        and all(Path(name).name == name for name in files)
    ):
        return identity, files
    return None


def objections(folder: Path, identity: dict[str, str]) -> list[str]:
    """Why `folder` cannot serve `identity`. Empty if it can."""
    manifest = read_manifest(folder)
    if manifest is None:
        return [f"its {MANIFEST} is missing or damaged"]
    found, files = manifest
    return differences(identity, found) or [
        f"{name} is missing or damaged"
        for name, expected in files.items()
        if not (folder / name).is_file() or checksum(folder / name) != expected
    ]
