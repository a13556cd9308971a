"""Creates a peer's environment, where `python -m benchmarks` finds it."""

import argparse
import subprocess
import sys

from benchmarks import peers


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("name", choices=peers.NAMES)
    parser.add_argument("--python", default=sys.executable, help="Lingvo needs a Python 3.10")
    options = parser.parse_args()
    subprocess.run([options.python, "-m", "venv", peers.environment(options.name)], check=True)
    install = [str(peers.python(options.name)), "-m", "pip", "install", "--requirement"]
    subprocess.run([*install, str(peers.FOLDER / f"{options.name}.txt")], check=True)
    if (bare := peers.FOLDER / f"{options.name}.no-deps").exists():
        subprocess.run([*install, str(bare), "--no-deps"], check=True)


if __name__ == "__main__":
    main()
