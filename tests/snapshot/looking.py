"""Looks at what lies in a snapshot's path."""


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
