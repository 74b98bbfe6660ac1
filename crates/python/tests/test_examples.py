import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import assert_close, error

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("page", ["python.md", "cells.md", "operators.md"])
def test_the_manuals_code_runs(page, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert blocks
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks), {})


def test_distributed_training_reaches_the_weights_of_one_process_on_the_joined_batch(device, tmp_path):
    # NCCL gives each process a GPU of its own.
    count = 2 if device == "cpu" else 1
    script, saved = ROOT / "examples/torch/distributed.py", tmp_path / "weights.pt"
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": str(count),
    }
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {"LOCAL_RANK": "0"}
    command = [
        sys.executable,
        script,
        "--steps",
        "5",
        "--save",
        saved,
        "--rendezvous",
        (tmp_path / "store").as_uri(),
    ]
    processes = [subprocess.Popen(command, env={**environment, "RANK": str(rank)}) for rank in range(count)]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0] * count
    finally:
        for process in processes:
            process.kill()

    example = runpy.run_path(str(script))
    torch.manual_seed(0)
    model = example["Adder"]()
    untrained = model.rnn.weight_hh_l0.detach().clone()
    example["train"](model, steps=5, rank=0, processes=1, device=torch.device("cpu"))
    assert error(model.rnn.weight_hh_l0, untrained) > 1e-3
    # The example leaves tf32 on.
    assert_close(torch.load(saved), model.state_dict(), 1e-5 if device == "cpu" else 1e-2)


def test_the_language_model_learns_and_generates_as_it_reads(device):
    example = runpy.run_path(str(ROOT / "examples/torch/language_model.py"))
    model = example["LanguageModel"]().to(device)
    text = torch.tensor(list(b"abcdefg" * 10), device=device)
    losses = example["train"](model, text, steps=12, batch=2, length=24)
    assert losses[-1] < losses[0] / 10
    assert example["generate"](model, text[:21], 9, temperature=0.05) == b"abcdefgab"
