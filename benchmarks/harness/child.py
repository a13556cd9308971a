"""The fresh process in which one side is measured, or a job's files are prepared."""

import json
import sys
from dataclasses import asdict
from pathlib import Path

from benchmarks.harness.job import all_jobs
from benchmarks.harness.run import Run


def main(request: dict) -> None:
    job = all_jobs()[request["job"]]
    run = Run(
        files={name: Path(path) for name, path in request["files"].items()},
        scratch=Path(request["scratch"]),
        check_file=request["check_file"] and Path(request["check_file"]),
        **request["settings"],
    )
    if request["side"]:
        result = job.sides[request["side"]].measure(run)
        Path(request["result_file"]).write_text(json.dumps(asdict(result), default=float))
    elif job.preparation:
        job.preparation(run)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
