"""Makes a large corpus of source code: JSON lines, each with one file's text under "text".

No text is written twice, since repeats would flatter a word cache.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path

_SUFFIXES = {".c", ".cc", ".cpp", ".go", ".h", ".java", ".js", ".md", ".py", ".rs", ".s", ".sh"}


def source_files(folder: Path) -> Iterator[bytes]:
    """The content of each source file under the folder, those in zip archives included."""
    for path in sorted(folder.rglob("*")):
        if path.is_symlink() or not path.is_file():
            continue
        if path.suffix in _SUFFIXES:
            yield path.read_bytes()
        elif path.suffix == ".zip" and "testdata" not in path.parts:  # Those may be broken.
            with zipfile.ZipFile(path) as archive:
                for name in sorted(archive.namelist()):
                    if Path(name).suffix in _SUFFIXES:
                        yield archive.read(name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folders", nargs="+", type=Path, help="unpacked source packages")
    parser.add_argument("--output", required=True, type=Path, help="the JSON lines file to write")
    arguments = parser.parse_args()
    seen, not_utf8 = set(), 0
    with arguments.output.open("w", encoding="utf-8", newline="\n") as output:
        for folder in arguments.folders:
            for content in source_files(folder):
                key = hashlib.sha256(content).digest()
                if key in seen or not content:
                    continue
                try:
                    text = content.decode()
                except UnicodeDecodeError:
                    not_utf8 += 1
                    continue
                seen.add(key)
                output.write(json.dumps({"text": text}, ensure_ascii=False) + "\n")
    megabytes = arguments.output.stat().st_size / 1e6
    print(f"Wrote {len(seen):,} files, {megabytes:,.0f} MB. Left out {not_utf8:,} not in UTF-8.")


if __name__ == "__main__":
    main()
