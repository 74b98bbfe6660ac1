"""Trains a small language model of bytes, whose layers have a rule of their own, and generates from it.

python examples/torch/language_model.py --text README.md

No library has kernels for this rule. Under autocast on a GPU it trains in chunks on the tensor cores, and the
same cell then generates with one step in each call.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import wavefold

HEADS, SIZE, LAYERS = 4, 32, 2
WIDTH = HEADS * SIZE


def rule(state: Tensor, x: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    """A delta rule that fades each key at its own rate, and erases and writes with separate strengths."""
    query, key, value, fading, gates = (it.float() for it in x)
    key = key * torch.rsqrt(key.square().sum(-1, keepdim=True) + 1e-6)
    erasing, writing = gates.sigmoid().chunk(2, -1)
    state = state * torch.exp(-F.softplus(fading - 3))[..., None]
    known = torch.einsum("bhk,bhkv->bhv", key, state)
    state = state + key[..., None] * (writing * value - erasing * known)[..., None, :]
    return state, torch.einsum("bhk,bhkv->bhv", query, state)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)])
        self.inputs = nn.ModuleList([nn.Linear(WIDTH, HEADS * size) for size in (SIZE, SIZE, SIZE, SIZE, 2)])
        self.output = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        normed = self.norms[0](x)
        xs = tuple(linear(normed).unflatten(-1, (HEADS, -1)) for linear in self.inputs)
        state, read = wavefold.scan(rule, state, xs, dim=1)
        x = x + self.output(read.flatten(2))
        return x + self.mlp(self.norms[1](x)), state


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.layers = nn.ModuleList([Layer() for _ in range(LAYERS)])
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, text: Tensor, states: list[Tensor] | None = None) -> tuple[Tensor, list[Tensor]]:
        """The logits of each next byte, and each layer's last state."""
        states = states or [torch.zeros(len(text), HEADS, SIZE, SIZE, device=text.device)] * LAYERS
        x, lasts = self.embedding(text), []
        with torch.autocast(text.device.type, torch.bfloat16, enabled=text.is_cuda):
            for layer, state in zip(self.layers, states, strict=True):
                x, last = layer(x, state)
                lasts.append(last)
            return self.head(x).float(), lasts


def train(model: LanguageModel, text: Tensor, steps: int, batch: int, length: int) -> list[float]:
    """Returns the loss of each step."""
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    windows = text.unfold(0, length + 1, 1)
    for step in range(1, steps + 1):
        rows = windows[torch.randint(len(windows), (batch,), device=text.device)]
        loss = F.cross_entropy(model(rows[:, :-1])[0].flatten(0, 1), rows[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        losses.append(loss.item())
        if step % 50 == 0:
            print(f"step {step}: loss {losses[-1]:.2f}")
    return losses


@torch.no_grad()
def generate(model: LanguageModel, prompt: Tensor, count: int, temperature: float = 0.5) -> bytes:
    """Reads the prompt in one call, and then takes a call for each new byte."""
    (logits, states), text = model(prompt[None]), []
    for _ in range(count):
        byte = torch.multinomial((logits[:, -1] / temperature).softmax(-1), 1)
        text.append(int(byte))
        logits, states = model(byte, states)
    return bytes(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", type=Path, default=Path(__file__), help="by default, this program")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--length", type=int, default=256)
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = torch.tensor(list(arguments.text.read_bytes()), device=device)
    if len(text) <= arguments.length:
        parser.error(f"the text must have more than {arguments.length} bytes")

    torch.manual_seed(0)
    model = LanguageModel().to(device)
    train(model, text, arguments.steps, arguments.batch, arguments.length)
    prompt = text[:40]
    print((bytes(prompt.tolist()) + generate(model, prompt, 400)).decode(errors="replace"))


if __name__ == "__main__":
    main()
