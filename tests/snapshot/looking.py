"""Looks at what lies in a snapshot's path."""

from dataclasses import replace

from pipeline.snapshot.format.manifest import Manifest


def shards(path):
    return sorted(path.rglob("*.shard"))


def manifests(path):
    return sorted(path.rglob("manifest"))


def leftovers(path):
    """Files other than finished snapshots and the pointer to one."""
    files = [file for file in path.rglob("*") if file.is_file()]
    listed = b"".join(manifest.read_bytes() for manifest in manifests(path))
    return [
        file.name
        for file in files
        if file.name not in ("manifest", "latest") and file.name.encode() not in listed
    ]


def as_written_by_0_3_0(path):
    """Takes out of the manifests what later releases record."""
    for file in manifests(path):
        manifest = Manifest.from_bytes(file.read_bytes(), str(file))
        about = {key: manifest.about[key] for key in ("run", "created", "name", "stages", "inputs")}
        file.write_bytes(replace(manifest, about=about).to_bytes())
