"""Products: of rows and a weight, or of two values of the same row."""

import math
import string
from typing import Any

from .core import MIXES_ROWS, Refusal, Traced, is_real, operation, trace_of
from .elementwise import clone, elementwise
from .shapes import permuted, reshaped, squeeze


def _times(input: Traced, matrix: Traced) -> Traced:
    if not input.row:
        raise Refusal(MIXES_ROWS)
    if input.row[-1] != matrix.row[0]:
        raise RuntimeError(f"rows of width {input.row[-1]} cannot multiply a matrix of {list(matrix.row)}")
    return input.trace.emit("matmul", (input, matrix), (*input.row[:-1], matrix.row[1]))


@operation("linear")
def linear(input: Any, weight: Any, bias: Any = None) -> Any:
    if not isinstance(input, Traced) or not is_real(weight) or weight.dim() != 2:
        raise Refusal("its weight must be a matrix that depends on neither the carry nor x")
    outputs, inputs = weight.shape
    product: Any = _times(input, input.trace.closed_over("transposed", weight, (inputs, outputs)))
    return product if bias is None else product + bias


@operation("matmul", "mm", "bmm", "__matmul__")
def _matmul(input: Any, other: Any) -> Any:
    if is_real(other) and is_real(input):
        return input @ other
    # A weight's leading dimension of 1 repeats over the batch.
    if is_real(other) and 2 < other.dim() == input.dim() and other.shape[0] == 1:
        return _matmul(input, other[0])
    if is_real(other) and other.dim() == 1:
        return clone(squeeze(_matmul(input, other[:, None]), -1))
    if not is_real(other) or other.dim() > 2:
        return _einsum("j,...jk->...k" if input.dim() == 1 else "...ij,...jk->...ik", input, other)
    if not other.is_contiguous():
        return linear(input, other.t())
    return _times(input, input.trace.closed_over("weight", other, tuple(other.shape)))


@operation("__rmatmul__")
def _matmul_reflected(input: Any, other: Any) -> Any:
    return _matmul(other, input)


@operation("addmm")
def _addmm(input: Any, mat1: Any, mat2: Any) -> Any:
    return _matmul(mat1, mat2) + input


@operation("einsum")
def _einsum(equation: str, *operands: Any) -> Traced:
    operands = tuple(operands[0]) if isinstance(operands[0], tuple | list) else operands
    (*terms, result), trace = _letters(equation, operands), trace_of(operands).trace
    batch, sides = result[:1], []
    for operand, letters in zip(operands, terms, strict=True):
        is_batched = letters.startswith(batch)
        if not batch or batch in letters[1:] or not (is_batched or is_real(operand)):
            raise Refusal(MIXES_ROWS)
        value = (
            trace.batched(operand)
            if is_batched
            else trace.closed_over("weight", operand, tuple(operand.shape))
        )
        sides.append((value, letters.removeprefix(batch)))
    # A weight must be the right side.
    a, b = sides if terms[0].startswith(batch) else sides[::-1]
    return clone(_contracted(*a, *b, result[1:]))


def _letters(equation: str, operands: tuple[Any, ...]) -> list[str]:
    """One for each dimension of the two operands, and of the result."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms, spare = left.split(","), "".join([it for it in string.ascii_letters if it not in equation])
    if not arrow or len(terms) != 2 or len(operands) != 2:
        raise Refusal("it needs two operands, and an equation with `->`")
    counts = [
        it.dim() - len(term) + 3 if "..." in term else 0 for it, term in zip(operands, terms, strict=True)
    ]
    terms = [
        term.replace("...", spare[max(counts) - count : max(counts)])
        for term, count in zip([*terms, result], [*counts, max(counts)], strict=True)
    ]
    fits = all(len(term) == it.dim() for it, term in zip(operands, terms, strict=False))
    if not fits or not set(terms[2]) <= set(terms[0] + terms[1]):
        raise RuntimeError(f"`{equation}` does not suit tensors of {[list(it.shape) for it in operands]}")
    if any(len(set(term)) < len(term) for term in terms) or not set(terms[0]) ^ set(terms[1]) <= set(
        terms[2]
    ):
        raise Refusal("each letter must be in two of the operands and the result, and once in each")
    return terms


def _contracted(a: Traced, a_letters: str, b: Traced, b_letters: str, letters: str) -> Traced:
    """As one product by a block-diagonal matrix, with a block for each index that all three have."""
    sizes = dict(zip(a_letters, a.row, strict=True))
    if any(sizes.setdefault(letter, size) != size for letter, size in zip(b_letters, b.row, strict=True)):
        raise Refusal("the sizes of its operands must agree without broadcasting")
    left = [it for it in a_letters if it not in b_letters]
    right = [it for it in b_letters if it not in a_letters]
    shared = [it for it in a_letters if it in b_letters and it in letters]
    summed = [it for it in a_letters if it not in letters]
    rows, blocks, depth, width = [
        math.prod([sizes[it] for it in part]) for part in (left, shared, summed, right)
    ]
    a = permuted(a, [a_letters.index(it) for it in left + shared + summed])
    b = permuted(b, [b_letters.index(it) for it in shared + summed + right])
    if depth == 1:
        product = elementwise("mul", reshaped(a, (rows, blocks, 1)), reshaped(b, (1, blocks, width)))
    else:
        leading = (rows,) if rows > 1 else ()
        a = reshaped(a, (*leading, blocks * depth))
        b = reshaped(b, (blocks, depth, width) if blocks > 1 else (depth, width))
        product = a.trace.emit("matmul", (a, b), (*leading, blocks * width))
    order = left + shared + right
    return permuted(
        reshaped(product, tuple([sizes[it] for it in order])), [order.index(it) for it in letters]
    )
