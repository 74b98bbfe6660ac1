"""Recurrent modules with the constructors, calls and state dicts of `torch.nn`'s.

Users' pickles name these classes, so they stay in this module.
"""

from collections.abc import Sequence
from typing import Any, Literal, Never, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.types import Device

from ._recurrent import Recurrent

__all__ = ["GRU", "LSTM", "RNN", "LayerNormLSTM"]

_Sequences = TypeVar("_Sequences", Tensor, PackedSequence)
_Pair = tuple[Tensor, Tensor]


def _two_states(hx: Any) -> Sequence[Tensor | None]:
    if hx is None:
        return None, None
    if isinstance(hx, tuple | list) and len(hx) != 2:
        raise RuntimeError(f"hx must be (h_0, c_0), but has {len(hx)} parts")
    if not isinstance(hx, tuple | list) or hx[0] is None or hx[1] is None:
        raise TypeError("hx must be None, or a tuple of the two tensors h_0 and c_0")
    return hx


class _Picklable(Recurrent):
    _default_mode: str

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The first release's modules were no subclasses of PyTorch's, and lack what those hold.
        if "_all_weights" in state:
            super().__setstate__(state)
            return
        kept = {name: value for name, value in state.items() if name not in ("_names", "_cell")}
        super().__setstate__({"mode": self._default_mode, "proj_size": 0, **kept})
        self._name_weights(self._stack().names_by_pass())
        self._drop_cached_weights()


class LSTM(_Picklable, torch.nn.LSTM):
    """`torch.nn.LSTM`, with all layers and steps fused."""

    _default_mode = "LSTM"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = (bias, batch_first, dropout, bidirectional, proj_size)
        super().__init__(input_size, hidden_size, num_layers, *options, device=device, dtype=dtype)

    def forward(self, input: _Sequences, hx: _Pair | None = None) -> tuple[_Sequences, _Pair]:
        """Returns `output, (h_n, c_n)`."""
        states = _two_states(hx)
        if self._is_pytorchs_call(input, states[0]):
            return super().forward(input, hx)
        output, last = self._forward(input, states)
        return output, (last[0], last[1])


class GRU(_Picklable, torch.nn.GRU):
    """`torch.nn.GRU`, with all layers and steps fused."""

    _default_mode = "GRU"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **others: Never,
    ) -> None:
        options = (bias, batch_first, dropout, bidirectional)
        super().__init__(input_size, hidden_size, num_layers, *options, device=device, dtype=dtype, **others)

    def forward(self, input: _Sequences, hx: Tensor | None = None) -> tuple[_Sequences, Tensor]:
        """Returns `output, h_n`."""
        if self._is_pytorchs_call(input, hx):
            return super().forward(input, hx)
        output, last = self._forward(input, (hx,))
        return output, last[0]


class RNN(_Picklable, torch.nn.RNN):
    """`torch.nn.RNN`, with all layers and steps fused."""

    _default_mode = "RNN_TANH"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: Literal["tanh", "relu"] = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **others: Never,
    ) -> None:
        options = (nonlinearity, bias, batch_first, dropout, bidirectional)
        super().__init__(input_size, hidden_size, num_layers, *options, device=device, dtype=dtype, **others)

    def forward(self, input: _Sequences, hx: Tensor | None = None) -> tuple[_Sequences, Tensor]:
        """Returns `output, h_n`."""
        if self._is_pytorchs_call(input, hx):
            return super().forward(input, hx)
        output, last = self._forward(input, (hx,))
        return output, last[0]


class LayerNormLSTM(_Picklable):
    """An `LSTM` that normalises both of its products, and `c` before its tanh.

    Each layer also has the parameters `gain_ih`, `gain_hh`, `gain_c` and, unless `bias` is false, `bias_c`.
    It is no `torch.nn.LSTM`, since code that replaces those would drop the norms.
    """

    _default_mode = "LSTM"
    _cells = {"LSTM": "layer-norm-lstm"}

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = (bias, batch_first, dropout, bidirectional)
        super().__init__("LSTM", input_size, hidden_size, num_layers, *options, device=device, dtype=dtype)
        # Optimisers' states know parameters by their order, in which each pass's norms follow its matrices.
        for name in self._stack().names():
            if hasattr(self, name):
                weight = self.get_parameter(name)
                delattr(self, name)
            else:
                size = 4 * hidden_size if name.startswith(("gain_ih", "gain_hh")) else hidden_size
                weight = torch.nn.Parameter(torch.empty(size, device=device, dtype=dtype))
                self._reset(name, weight)
            self.register_parameter(name, weight)
        self._name_weights(self._stack().names_by_pass())

    def reset_parameters(self) -> None:
        """Draws the weights of an `LSTM` as `torch.nn` does, and makes the norms' gains 1 and biases 0."""
        for name, weight in self.named_parameters():
            self._reset(name, weight)

    def _reset(self, name: str, weight: Tensor) -> None:
        if name.startswith(("gain", "bias_c")):
            torch.nn.init.constant_(weight, 1.0 if name.startswith("gain") else 0.0)
        else:
            torch.nn.init.uniform_(weight, -(self.hidden_size**-0.5), self.hidden_size**-0.5)

    def forward(self, input: _Sequences, hx: _Pair | None = None) -> tuple[_Sequences, _Pair]:
        """Returns `output, (h_n, c_n)`."""
        output, last = self._forward(input, _two_states(hx))
        return output, (last[0], last[1])
