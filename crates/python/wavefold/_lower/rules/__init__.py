"""The operators that have a meaning of their own here. Importing a module registers its rules.

A rule exists where the graph has the operation, where PyTorch has no decomposition, or where that would give
another gradient at a kink, lose range, or hide a pattern that the compiler knows. Rules are written in
torch's own operations wherever that will do.
"""

from . import (
    activations,
    arithmetic,
    attention,
    complex_numbers,
    factories,
    factorisations,
    fourier,
    indexing,
    linear_algebra,
    norms,
    pooling,
    products,
    reductions,
    sampling,
    shapes,
    sorting,
    special,
    subscripts,
)

__all__ = [
    "activations",
    "arithmetic",
    "attention",
    "complex_numbers",
    "factories",
    "factorisations",
    "fourier",
    "indexing",
    "linear_algebra",
    "norms",
    "pooling",
    "products",
    "reductions",
    "sampling",
    "shapes",
    "sorting",
    "special",
    "subscripts",
]
