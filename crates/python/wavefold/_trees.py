"""Tensors inside tuples, lists and dicts, where None holds none."""

from collections.abc import Hashable, Iterator
from typing import Any

import torch

_SEQUENCES = (tuple, list)


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, _SEQUENCES):
        return [leaf for part in tree for leaf in leaves(part)]
    if isinstance(tree, dict):
        return leaves([tree[key] for key in sorted(tree)])
    return [] if tree is None else [tree]


def rebuilt(tree: Any, others: Iterator[Any]) -> Any:
    """The same containers around other leaves."""
    if isinstance(tree, _SEQUENCES):
        parts = [rebuilt(part, others) for part in tree]
        if isinstance(tree, list):
            return parts
        return tuple(parts) if type(tree) is tuple else type(tree)(*parts)
    if isinstance(tree, dict):
        values = {key: rebuilt(tree[key], others) for key in sorted(tree)}
        return {key: values[key] for key in tree}
    return None if tree is None else next(others)


def outline(tree: Any) -> Any:
    """What a carry must keep: its containers, and each tensor's shape."""
    if isinstance(tree, dict):
        return {key: outline(part) for key, part in tree.items()}
    if isinstance(tree, _SEQUENCES):
        return tuple([outline(part) for part in tree])
    return [*tree.shape] if hasattr(tree, "shape") else tree


def signature(tree: Any, dim: int | None) -> Hashable:
    """All that a cell can learn of its argument, whose tensors lose the dimension `dim`."""
    if isinstance(tree, torch.Tensor):
        shape = list(tree.shape)
        if dim is not None:
            del shape[dim]
        return *shape, tree.dtype
    if isinstance(tree, dict):
        return dict, *[(key, signature(part, dim)) for key, part in tree.items()]
    return None if tree is None else (type(tree), *[signature(part, dim) for part in tree])
