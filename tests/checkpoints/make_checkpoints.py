"""Writes the checkpoints beside it, and in `expected.npz` what they hold. It needs torch and numpy."""

import argparse
from pathlib import Path

import numpy as np
import torch

HERE = Path(__file__).parent


def main() -> None:
    torch.manual_seed(0)
    lstm, x = torch.nn.LSTM(2, 3), torch.randn(4, 1, 2)
    optimizer = torch.optim.Adam(lstm.parameters())
    loss = lstm(x)[0].sum()
    loss.backward()
    optimizer.step()
    state = lstm.state_dict()
    training = {"epoch": 3, "model_state_dict": state, "optimizer": optimizer.state_dict(), "loss": loss}
    lightning = {
        "pytorch-lightning_version": "2.5.0",
        "state_dict": torch.nn.ModuleDict({"rnn": lstm, "head": torch.nn.Linear(3, 1)}).state_dict(),
        "callbacks": {"ModelCheckpoint": {"best_model_score": loss}},
        "optimizer_states": [optimizer.state_dict()],
        "hyper_parameters": argparse.Namespace(rate=np.float64(0.1), seed=2**70, tags={"a"}),
    }
    block = torch.arange(24).reshape(2, 3, 4)
    views = {
        "turned": block.double().permute(2, 0, 1),
        "part": block[1, 1:, ::2],
        "rows": block.half()[:, 1:],
        "repeated": block.to(torch.uint8)[0, :, :1].expand(3, 5),
        "mask": block > 5,
        "scalar": block[1, 2, 3].int(),
        "empty": torch.zeros(0, 3),
    }
    oddities = {"table": torch.eye(2).to_sparse(), "phases": torch.ones(2, dtype=torch.complex64)}
    mixed = {f"rnn.{name}": tensor for name, tensor in state.items()} | oddities
    circle: list[object] = []
    circle.append(circle)
    for name, content in {
        "training": training,
        "lightning": lightning,
        "two-models": {"model": state, "average": state},
        "views": views,
        "module": lstm,
        "sparse": state | {"weight_hh_l0": state["weight_hh_l0"].to_sparse()},
        "mixed": mixed,
        "circle": circle,
        "vast": {"ones": torch.ones(1).expand(1 << 40)},
    }.items():
        torch.save(content, HERE / f"{name}.pt")
    torch.save(dict(lstm.named_parameters()), HERE / "parameters.pt", pickle_protocol=5)
    torch.save(training, HERE / "legacy.pt", _use_new_zipfile_serialization=False)
    old = {"model": state, **oddities}
    torch.save(old, HERE / "legacy-mixed.pt", _use_new_zipfile_serialization=False)
    expected = {**views, "input": x, "output": lstm(x)[0].detach()}
    np.savez(HERE / "expected.npz", **{name: tensor.numpy() for name, tensor in expected.items()})


if __name__ == "__main__":
    main()
