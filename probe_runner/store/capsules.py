"""Finds and checks the folders in which a guard run stored a step. It does not load torch."""

import json
from pathlib import Path
from typing import Any

import xxhash

from probe_runner.errors import UsageError
from probe_runner.store import files

MANIFEST = "capsule.json"
FORMAT = 1


def folder_for(process_folder: Path, step: int) -> Path:
    return process_folder / f"capsule-step{step}"


def find(folder: str | Path) -> list[Path]:
    """The capsules of the latest step in a run's folder, or the one that `folder` is.

    A rank's own fault comes before what another rank only received.
    """
    path = Path(folder).expanduser().resolve()
    if not path.is_dir():
        raise UsageError(f"replay: {folder} is no folder. Name that of a guard run.")
    is_capsule = (path / MANIFEST).exists() or path.name.startswith("capsule-step")
    found = [path] if is_capsule else sorted(path.glob("rank*/capsule-step*"))
    if not found:
        raise UsageError(
            f"replay: {folder} holds no capsule. task=guard saves one when a step goes bad, "
            "and its report says why if it could not."
        )
    manifests = {each: read_manifest(each) for each in found}
    last = max(each["step"] for each in manifests.values())
    latest = [each for each in found if manifests[each]["step"] == last]
    return sorted(latest, key=lambda each: not manifests[each]["at_fault"])


def read_manifest(capsule: Path) -> dict[str, Any]:
    path = capsule / MANIFEST
    stored = files.read_json(path)
    if isinstance(stored.get("format"), int) and stored["format"] > FORMAT:
        raise UsageError(f"{path} was written by a newer probe_runner. Upgrade to replay it.")
    if stored.get("xxh3") != _digest_of(stored.get("capsule")):
        raise files.damaged(path, "its checksum does not match")
    return stored["capsule"]


def write_manifest(capsule: Path, content: dict[str, Any]) -> None:
    stored = {"format": FORMAT, "xxh3": _digest_of(content), "capsule": content}
    files.write_json(capsule / MANIFEST, stored)


def verify(capsule: Path) -> None:
    for name, digest in read_manifest(capsule)["files"].items():
        path = capsule / Path(name).name
        try:
            matches = file_digest(path) == digest
        except OSError as error:
            raise files.damaged(path, str(error.strerror)) from None
        if not matches:
            raise files.damaged(path, "its checksum does not match")


def file_digest(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _digest_of(content: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content).encode())
