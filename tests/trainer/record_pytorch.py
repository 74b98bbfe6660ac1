"""Saves PyTorch's gradients of recurrent modules, and the results of a few steps of its optimisers.

It needs torch and safetensors. PyTorch computes in f64, from numbers that f32 holds exactly.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch.nn.utils import clip_grad_norm_
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

HERE = Path(__file__).parent
LENGTH, BATCH, HIDDEN, STEPS = 5, 3, 4, 6
LENGTHS = [2, 5, 1]

Tensors = dict[str, Any]


def draw(*shape: int) -> Any:
    return torch.randn(*shape).double()


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}/{name}": it.detach().float().contiguous() for name, it in tensors.items()}


def gradients(kind: str, width: int, bidirectional: bool, packed: bool) -> Tensors:
    module = getattr(torch.nn, kind)(width, HIDDEN, 2, bidirectional=bidirectional).double()
    states = ["h", "c"] if kind == "LSTM" else ["h"]
    inputs = {"input": draw(LENGTH, BATCH, width)}
    inputs |= {f"{state}_0": draw(4 if bidirectional else 2, BATCH, HIDDEN) for state in states}
    sequence, *starts = (it.requires_grad_() for it in inputs.values())
    if packed:
        sequence = pack_padded_sequence(sequence, LENGTHS, enforce_sorted=False)
    output, ends = module(sequence, tuple(starts) if kind == "LSTM" else starts[0])
    outputs = {"output": pad_packed_sequence(output)[0] if packed else output}
    outputs |= zip([f"{state}_n" for state in states], ends if kind == "LSTM" else [ends], strict=True)
    seeds = {f"{name}.grad": draw(*it.shape) for name, it in outputs.items()}
    torch.autograd.backward(list(outputs.values()), list(seeds.values()))
    outputs |= {f"{name}.grad": it.grad for name, it in [*inputs.items(), *module.named_parameters()]}
    if packed:
        inputs["lengths"] = torch.tensor(LENGTHS)
    return under("weights", module.state_dict()) | under("in", inputs | seeds) | under("out", outputs)


def training(make: Callable[[Any], Any], clip: float = float("inf"), frozen: str = "none") -> Tensors:
    """An LSTM with a head, on new data at each step. Its learning rate is halved half way."""
    torch.manual_seed(0)
    rnn, head = torch.nn.LSTM(3, HIDDEN, 2).double(), draw(HIDDEN, 1).requires_grad_()
    weights = {f"rnn.{name}": it for name, it in rnn.named_parameters()} | {"head": head}
    saved = under("before", weights)
    trained = [it for name, it in weights.items() if frozen not in name]
    optimizer = make(trained)
    for step in range(STEPS):
        if step == STEPS // 2:
            optimizer.param_groups[0]["lr"] /= 2
        batch = {"input": draw(LENGTH, BATCH, 3), "target": draw(BATCH, 1)}
        optimizer.zero_grad()
        loss = ((rnn(batch["input"])[0][-1] @ head - batch["target"]) ** 2).mean()
        loss.backward()
        norm = clip_grad_norm_(trained, clip)
        optimizer.step()
        saved |= under(f"{step}/in", batch) | under(f"{step}/out", {"loss": loss, "norm": norm})
    return saved | under("after", weights)


def main() -> None:
    torch.manual_seed(0)
    saved: Tensors = {}
    for kind in ["LSTM", "GRU"]:
        saved |= under(f"{kind}", gradients(kind, HIDDEN, False, False))
        saved |= under(f"{kind} bidirectional", gradients(kind, 3, True, False))
        saved |= under(f"{kind} packed", gradients(kind, HIDDEN, False, True))
        saved |= under(f"{kind} bidirectional packed", gradients(kind, 3, True, True))
    save_file(saved, HERE / "gradients.safetensors")

    optim = torch.optim
    runs = {
        "sgd": training(lambda it: optim.SGD(it, 0.2)),
        "momentum": training(lambda it: optim.SGD(it, 0.2, momentum=0.9, weight_decay=0.1), clip=1.0),
        "adam": training(lambda it: optim.Adam(it, 0.05)),
        "adamw": training(lambda it: optim.AdamW(it, 0.05, (0.8, 0.9), 1e-3, weight_decay=0.5), clip=1.0),
        "frozen": training(lambda it: optim.AdamW(it, 0.05, weight_decay=0.5), frozen="_l0"),
    }
    saved = {key: it for name, run in runs.items() for key, it in under(name, run).items()}
    save_file(saved, HERE / "optimizers.safetensors")


if __name__ == "__main__":
    main()
