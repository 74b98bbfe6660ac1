"""Tensors inside tuples, lists and dicts, where None holds none."""

from collections.abc import Iterator
from typing import Any

import torch


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, tuple | list):
        return [leaf for part in tree for leaf in leaves(part)]
    if isinstance(tree, dict):
        return leaves([tree[key] for key in sorted(tree)])
    return [] if tree is None else [tree]


def rebuilt(tree: Any, others: Iterator[Any]) -> Any:
    """The same containers around other leaves."""
    if isinstance(tree, tuple | list):
        parts = [rebuilt(part, others) for part in tree]
        if isinstance(tree, list):
            return parts
        return tuple(parts) if type(tree) is tuple else type(tree)(*parts)
    if isinstance(tree, dict):
        values = {key: rebuilt(tree[key], others) for key in sorted(tree)}
        return {key: values[key] for key in tree}
    return None if tree is None else next(others)


def outline(tree: Any) -> Any:
    """What a carry must keep: its containers, and each tensor's shape and whether it is boolean."""
    if isinstance(tree, dict):
        return {key: outline(part) for key, part in tree.items()}
    if isinstance(tree, tuple | list):
        return tuple([outline(part) for part in tree])
    if not hasattr(tree, "shape"):
        return tree
    return [*tree.shape, "bool"] if tree.dtype == torch.bool else [*tree.shape]
