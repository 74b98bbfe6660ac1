"""Times one ONNX graph on the CPU in wavefold and in ONNX Runtime, with the same number of threads."""

import argparse
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from safetensors.numpy import load_file

# Both sides round in f32.
TOLERANCE = 1e-4
CALLS_PER_ROUND = 41
# ONNX Runtime's idle threads spin for a while, which must not slow wavefold.
PAUSE_SECONDS = 0.25


def wavefold(flags: argparse.Namespace, command: str, *more: str) -> str:
    words = [flags.binary, command, flags.model, "--inputs", flags.inputs, "--device", "cpu"]
    return subprocess.check_output([*words, "--threads", str(flags.threads), *more], text=True)


def wavefold_ms(flags: argparse.Namespace) -> float:
    time.sleep(PAUSE_SECONDS)
    found = re.search(r"([\d.]+) ms per call", wavefold(flags, "profile"))
    if not found:
        raise SystemExit("wavefold printed no time")
    return float(found[1])


def peer_ms(session: Any, inputs: dict[str, Any]) -> float:
    samples = []
    for _ in range(CALLS_PER_ROUND):
        start = time.perf_counter()
        session.run(None, inputs)
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) * 1e3


def check_agreement(flags: argparse.Namespace, session: Any, inputs: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "outputs.safetensors"
        wavefold(flags, "run", "--output", str(path))
        ours = load_file(path)
    for output, theirs in zip(session.get_outputs(), session.run(None, inputs), strict=True):
        own = ours[output.name]
        if own.shape != theirs.shape or not np.linalg.norm(own - theirs) <= TOLERANCE * np.linalg.norm(
            theirs
        ):
            raise SystemExit(f"the two differ in `{output.name}`")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an ONNX file")
    parser.add_argument("inputs", help="a safetensors file")
    parser.add_argument("--binary", default="target/release/wavefold")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    if flags.threads < 1 or flags.rounds < 1:
        parser.error("--threads and --rounds must be at least 1")

    options, inputs = onnxruntime.SessionOptions(), load_file(flags.inputs)
    options.intra_op_num_threads = flags.threads
    session = onnxruntime.InferenceSession(flags.model, options, providers=["CPUExecutionProvider"])
    check_agreement(flags, session, inputs)
    rounds = [(wavefold_ms(flags), peer_ms(session, inputs)) for _ in range(flags.rounds)]
    names = ["wavefold", f"ONNX Runtime {onnxruntime.__version__}"]
    for name, times in zip(names, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.median(times):.4g} ms, rounds from {min(times):.4g} to {max(times):.4g}")


if __name__ == "__main__":
    main()
