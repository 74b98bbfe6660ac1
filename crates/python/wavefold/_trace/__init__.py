"""Records what a cell of torch operations does to one row of the batch."""

from . import elementwise, layers, products, shapes  # noqa: F401 (they register their operations)
from .core import Trace, Traced, promoted, unsupported

__all__ = ["Trace", "Traced", "promoted", "unsupported"]
