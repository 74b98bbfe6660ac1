"""Trains an LSTM to add two marked numbers, with DistributedDataParallel.

torchrun --standalone --nproc-per-node 2 examples/torch/distributed.py
"""

import argparse
import os

import torch
import torch.distributed
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import wavefold

BATCH, LENGTH, HIDDEN = 64, 12, 32


class Adder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rnn = wavefold.nn.LSTM(2, HIDDEN, num_layers=2, batch_first=True)
        self.head = torch.nn.Linear(HIDDEN, 1)

    def forward(self, sequences: Tensor) -> Tensor:
        output, _ = self.rnn(sequences)
        sums: Tensor = self.head(output[:, -1])
        return sums.squeeze(1)


def train(model: torch.nn.Module, steps: int, rank: int, processes: int, device: torch.device) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-5)
    # Every process draws the same batch, and takes its own rows.
    generator = torch.Generator().manual_seed(1)
    for step in range(1, steps + 1):
        numbers, ranks = torch.rand(2, BATCH, LENGTH, generator=generator)[:, rank::processes].to(device)
        marks = (ranks.argsort(1) < 2).float()
        loss = (model(torch.stack([numbers, marks], 2)) - (numbers * marks).sum(1)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and step % 100 == 0:
            print(f"step {step}: loss {loss.item():.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--save", help="where to write the state dict")
    parser.add_argument("--rendezvous", default="env://", help="how the processes meet, if not by torchrun")
    arguments = parser.parse_args()

    rank, processes = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.is_available():
        device, backend = torch.device("cuda", int(os.environ["LOCAL_RANK"])), "nccl"
        torch.cuda.set_device(device)
    torch.distributed.init_process_group(backend, arguments.rendezvous, rank=rank, world_size=processes)
    torch.manual_seed(0)
    model = Adder().to(device)
    train(DistributedDataParallel(model), arguments.steps, rank, processes, device)
    if rank == 0 and arguments.save:
        torch.save(model.state_dict(), arguments.save)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
