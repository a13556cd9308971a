"""The command `pipeline pack` beside the same recipe in Python, each as a whole process."""

import subprocess
import sys

from benchmarks.harness import FIRST, Job, Result, Run
from benchmarks.inputs import DOCUMENTS
from benchmarks.jobs.pretraining import BPE_JSON

_RECIPE = """
import sys, pipeline, tokenizers
examples = pipeline.read_jsonl(sys.argv[1], ["text"])
examples = examples.tokenize(tokenizers.Tokenizer.from_file(sys.argv[2])).shuffle(seed=0)
for batch in examples.pack({"text": 2048}, overlong="split").batch(64):
    pass
"""

job = Job(
    "bpe-command", "JSON lines to packed rows with `pipeline pack`", "MB/s", [DOCUMENTS, BPE_JSON]
)


def _python(run: Run, *arguments: str) -> Result:
    run.start()
    return run.passes(
        lambda: [subprocess.check_output([sys.executable, *arguments])],
        run.megabytes(DOCUMENTS),
        later=False,
    )


@job.ours
def _command(run: Run) -> Result:
    options = ["--columns", "text", "--tokenizer", run.path(BPE_JSON), "--shuffle"]
    options += ["--length", "2048", "--overlong", "split"]
    result = _python(run, "-m", "pipeline", "pack", run.path(DOCUMENTS), *options)
    result.note = "both sides include starting Python and importing"
    return result


@job.peer("the same recipe in Python", targets={FIRST: 0.9})
def _recipe(run: Run) -> Result:
    return _python(run, "-c", _RECIPE, run.path(DOCUMENTS), run.path(BPE_JSON))
