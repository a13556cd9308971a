"""Times `pipeline` beside its peers, then writes the results, a table and a chart."""

import argparse
import sys
from fnmatch import fnmatch
from pathlib import Path

from benchmarks import peers
from benchmarks.harness import chart, report
from benchmarks.harness.job import Job, all_jobs
from benchmarks.harness.run import Input
from benchmarks.harness.runner import Runner, SideFailedError


def main() -> int:
    jobs = all_jobs()
    inputs = {file.name: file for job in jobs.values() for file in job.inputs}
    parser = _parser(jobs, inputs)
    options = parser.parse_args()
    given = vars(options)
    files = {name: given[name] for name in inputs if given[name]}
    pythons = {name: given[f"{name}-python"] or peers.python(name) for name in peers.NAMES}
    for path in [*files.values(), *filter(None, (given[f"{name}-python"] for name in peers.NAMES))]:
        if not path.is_file():
            parser.error(f"{path} is not a file")
    for pattern in options.jobs:
        if not any(fnmatch(name, pattern) for name in jobs):
            parser.error(f"no job matches {pattern}; --help lists them")

    runner = Runner(
        files,
        {name: path for name, path in pythons.items() if path.exists() and not options.alone},
        {name: given[name] for name in ("length", "batch_size", "time_limit")},
        options.repeats,
        options.lines,
    )
    results = options.output / "results.json"
    options.output.mkdir(parents=True, exist_ok=True)
    failed = False
    for job in [] if options.redraw else jobs.values():
        if any(fnmatch(job.name, pattern) for pattern in options.jobs or ["*"]):
            failed |= not _run(job, runner, None if options.alone else results)
    if not options.alone and (entries := report.load(results)):
        (options.output / "table.md").write_text(report.table(entries), encoding="utf-8")
        chart.draw([*report.comparisons(entries)], options.output / "chart.png")
        print(f"The results, the table and the chart are in {options.output}.", file=sys.stderr)
    return int(failed)


def _run(job: Job, runner: Runner, results: Path | None) -> bool:
    """Measures, prints and stores one job. Returns False if a side failed."""
    if missing := [f"--{file.name}" for file in job.inputs if file.name not in runner.files]:
        print(f"{job.name}: skipped, as it needs {' and '.join(missing)}", file=sys.stderr)
        return True
    for side in job.sides.values():
        if results and side.environment and side.environment not in runner.pythons:
            how = f"run `python -m benchmarks.peers {side.environment}`"
            print(f"{job.name}: {side.name} is left out; {how}", file=sys.stderr)
    print(f"{job.name}: running", file=sys.stderr)
    try:
        entry = runner.measure(job)
    except SideFailedError as error:
        print(error, file=sys.stderr)
        return False
    print(report.table([entry]), flush=True)
    if results:
        report.store(results, entry)
    return True


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def _parser(jobs: dict[str, Job], inputs: dict[str, Input]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="jobs:\n" + "\n".join(f"  {job.name:24}{job.title}" for job in jobs.values()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("jobs", nargs="*", help="names, or patterns such as 'pack-*' (default: all)")
    add("--repeats", type=_positive, default=3, help="processes for each side (default: 3)")
    add("--lines", type=_positive, help="use only this many lines of each corpus")
    add("--length", type=_positive, default=256, help="tokens in a row of pairs (default: 256)")
    add("--batch-size", type=_positive, default=64, help="rows in a batch (default: 64)")
    add("--time-limit", type=float, default=20, help="seconds for a slow peer (default: 20)")
    add("--alone", action="store_true", help="run no peer environment, and store nothing")
    add("--redraw", action="store_true", help="only rewrite the table and the chart")
    add("--output", type=Path, default=Path(__file__).parent / "results", metavar="FOLDER")
    add = parser.add_argument_group("inputs").add_argument
    for file in inputs.values():
        add(f"--{file.name}", dest=file.name, type=Path, metavar="FILE", help=file.help)
    add = parser.add_argument_group(
        "peers (default: those that benchmarks.peers made)"
    ).add_argument
    for name in peers.NAMES:
        add(f"--{name}-python", dest=f"{name}-python", type=Path, metavar="PYTHON")
    return parser


if __name__ == "__main__":
    sys.exit(main())
