"""Turns a tape of PyTorch's operators into a graph of the native module's.

`lowering` runs the tape again, on `symbolic` tensors that hold nodes. An operator either has a rule in
`rules`, or is taken apart by PyTorch's own decompositions until it has. Views and changes in place need no
rules: `slots` turn them into plain data flow.
"""

from .lowering import Lowered, lower

__all__ = ["Lowered", "lower"]
