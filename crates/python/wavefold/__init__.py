"""Fused recurrent networks. `load` needs only NumPy, and the rest needs PyTorch."""

import importlib
import sys
from typing import TYPE_CHECKING

from . import _native
from ._files import Model, load
from ._stream import Stream

__all__ = ["Model", "Stream", "convert", "explain", "load", "nn", "scan", "scan_layers", "scan_until"]
__version__: str = _native.VERSION

# PyTorch's wheel brings NVRTC with it, into one of these folders.
_native.prefer_packages([folder for folder in sys.path if isinstance(folder, str)])

if TYPE_CHECKING:
    from . import nn
    from ._convert import convert
    from ._explain import explain
    from ._scan import scan, scan_layers, scan_until
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'wavefold' has no attribute {name!r}")
        if name == "nn":
            return importlib.import_module(".nn", __name__)
        home = "._scan" if name.startswith("scan") else f"._{name}"
        globals()[name] = getattr(importlib.import_module(home, __name__), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
