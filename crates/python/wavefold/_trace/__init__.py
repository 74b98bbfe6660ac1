"""Records what cells do, as a tape of PyTorch's own operations.

The cells run on `stand_in` tensors, with autograd on. `recorder` sees each operator that reaches PyTorch's
dispatcher, and `functions` the few calls that must be caught before that. `gradients` finds the backward
passes that the user has written.
"""

from .session import Recording, is_stand_in, recording_now

__all__ = ["Recording", "is_stand_in", "recording_now"]
