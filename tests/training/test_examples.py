import re

import pytest

LANGUAGE_MODEL = "examples/language_model_torch.py"


def output_of(processes):
    outputs = [process.communicate(timeout=300)[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes)
    return outputs[0]


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+) loss (\S+)", output)}


def test_the_translation_model_learns(launch):
    pytest.importorskip("jax")
    trained = losses(output_of(launch("examples/translation_jax.py", "--steps", 100)))
    assert trained[100] < 0.5 * trained[1]


def test_a_killed_run_resumes_with_the_same_losses_and_then_changes_its_recipe(launch, tmp_path):
    pytest.importorskip("torch")
    output = output_of(launch(LANGUAGE_MODEL, "--steps", 60, ranks=2))
    unbroken = losses(output)
    assert unbroken[60] < 0.75 * unbroken[1]
    assert "waiting for data" in output

    saving = ("--checkpoint", tmp_path / "model.pt")
    processes = launch(LANGUAGE_MODEL, *saving, "--steps", 10_000, ranks=2)
    next(line for line in processes[0].stdout if line.startswith("step 13 "))
    for process in processes:
        process.kill()
        process.wait()
    resumed = losses(output_of(launch(LANGUAGE_MODEL, *saving, "--steps", 60, ranks=2)))
    assert 10 < min(resumed) < 60
    assert resumed == {step: unbroken[step] for step in range(min(resumed), 61)}

    changed = [*saving, "--steps", 70, "--length", 256, "--batch-size", 3]
    changed += ["--source", "pairs", "testdata/sample.tsv", 1]
    changed += ["--source", "notes", "testdata/sample.md", 3]
    output = output_of(launch(LANGUAGE_MODEL, *changed))
    assert list(losses(output)) == list(range(61, 71))
    assert "'notes': " in output and "'pairs': " in output


def test_the_speech_model_learns_to_transcribe(launch):
    pytest.importorskip("torch")
    output = output_of(launch("examples/speech_ctc_torch.py"))
    assert int(re.search(r"exactly: (\d+)%", output)[1]) >= 80
