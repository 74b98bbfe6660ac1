"""Tensors inside tuples, lists, dicts and dataclasses, where None holds none."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

_SEQUENCES = (tuple, list)


def _is_record(tree: Any) -> bool:
    return not isinstance(tree, torch.Tensor) and dataclasses.is_dataclass(type(tree))


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, torch.Tensor):
        return [tree]
    if isinstance(tree, _SEQUENCES):
        return [leaf for part in tree for leaf in leaves(part)]
    if isinstance(tree, dict):
        return leaves([tree[key] for key in sorted(tree)])
    if _is_record(tree):
        return leaves(_fields(tree))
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
    if _is_record(tree):
        # Its constructor may check or compute what a leaf cannot yet tell.
        record = object.__new__(type(tree))
        for name, part in rebuilt(_fields(tree), others).items():
            object.__setattr__(record, name, part)
        return record
    return None if tree is None else next(others)


def outline(tree: Any) -> Any:
    """What a carry must keep: its containers, and each tensor's shape."""
    if _is_record(tree):
        return outline(_fields(tree))
    if isinstance(tree, dict):
        return {key: outline(part) for key, part in tree.items()}
    if isinstance(tree, _SEQUENCES):
        return tuple([outline(part) for part in tree])
    return [*tree.shape] if hasattr(tree, "shape") else tree


def signature(tree: Any, dim: int | None) -> Any:
    """All that a cell can learn of its argument, whose tensors lose the dimension `dim`."""
    if isinstance(tree, torch.Tensor):
        if dim is None:
            return tree.shape, tree.dtype
        shape = list(tree.shape)
        del shape[dim]
        return *shape, tree.dtype
    if isinstance(tree, dict):
        return dict, *[(key, signature(part, dim)) for key, part in tree.items()]
    if isinstance(tree, _SEQUENCES):
        return type(tree), *[signature(part, dim) for part in tree]
    return (type(tree), signature(_fields(tree), dim)) if _is_record(tree) else type(tree)
