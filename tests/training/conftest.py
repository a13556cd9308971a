import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import pipeline

# Without it, TensorFlow spends seconds looking for a cloud's metadata server.
os.environ.setdefault("NO_GCE_CHECK", "true")
REPOSITORY = Path(__file__).parents[2]


@pytest.fixture
def pairs(testdata):
    tokenizer = pipeline.SentencePieceTokenizer(testdata / "sample.spm.model")
    return pipeline.read_tsv(testdata / "sample.tsv", ["src", "tgt"]).tokenize(tokenizer)


@pytest.fixture
def text_packed_input(testdata):
    return pipeline.TextPackedInput(
        file_pattern=f"text:{testdata / 'sample.tsv'}",
        tokenizer=pipeline.WpmTokenizer(testdata / "sample.wpm.voc"),
        source_max_length=48,
        target_max_length=64,
        bucket_upper_bound=[64],
        bucket_batch_limit=[4],
        packing_factor=2,
        strs=False,
    )


@pytest.fixture
def launch():
    """Starts a script of the repository on some ranks, which meet on loopback."""
    started = []

    def start(script, *arguments, ranks=1):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        shared = {**os.environ, "PYTHONPATH": str(REPOSITORY), "OMP_NUM_THREADS": "1"}
        if ranks > 1:
            shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
            shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
            shared["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        for rank in range(ranks):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {}
            command = [sys.executable, REPOSITORY / script, *map(str, arguments)]
            started.append(
                subprocess.Popen(command, env=shared | own, stdout=subprocess.PIPE, text=True)
            )
        return started[-ranks:]

    yield start
    for process in started:
        process.kill()
        process.wait()
        process.stdout.close()
