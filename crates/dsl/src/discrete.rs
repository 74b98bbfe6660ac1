//! Tensors of integers and of booleans.

use std::ops::{BitAnd, BitOr, BitXor, Not};

use wavefold_ir::{Binary, Op};

use crate::loops::at_leaves;
use crate::operations::operate;
use crate::recorder::{Handle, record};
use crate::tensor::{Tensor, apply};
use crate::value::{Value, arranged_like, levels, paired, tensor_value};

/// A tensor of integers, such as tokens or lengths.
///
/// `+ - * / % & | ^ << >>` take an `IntTensor` or an integer on the right. They wrap around, and `/` rounds towards zero
/// as Rust's does. A divisor of 0 fails the call.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct IntTensor(pub(crate) Handle);

/// A tensor of booleans, with `!`, `&`, `|` and `^`.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct BoolTensor(pub(crate) Handle);

tensor_value!(IntTensor, I64);
tensor_value!(BoolTensor, Bool);

macro_rules! comparisons {
    ($($name:ident),+) => {$(
        impl $name {
            /// Whether each element is below its partner in a tensor or number.
            #[track_caller]
            pub fn less(self, other: impl Into<Self>) -> BoolTensor {
                compare(Binary::Less, self.0, other.into().0)
            }

            /// Whether each element is above its partner.
            #[track_caller]
            pub fn greater(self, other: impl Into<Self>) -> BoolTensor {
                other.into().less(self)
            }

            /// Whether each element equals its partner.
            #[track_caller]
            pub fn equals(self, other: impl Into<Self>) -> BoolTensor {
                compare(Binary::Equal, self.0, other.into().0)
            }

            /// Whether each element differs from its partner. NaN differs from everything.
            #[track_caller]
            pub fn not_equals(self, other: impl Into<Self>) -> BoolTensor {
                !self.equals(other)
            }

            /// Whether each element is below or equal to its partner.
            #[track_caller]
            pub fn at_most(self, other: impl Into<Self>) -> BoolTensor {
                let other = other.into();
                self.less(other) | self.equals(other)
            }

            /// Whether each element is above or equal to its partner.
            #[track_caller]
            pub fn at_least(self, other: impl Into<Self>) -> BoolTensor {
                other.into().at_most(self)
            }
        }
    )+};
}

comparisons!(Tensor, IntTensor);

#[track_caller]
fn compare(how: Binary, a: Handle, b: Handle) -> BoolTensor {
    BoolTensor(apply(Op::Binary(how), &[Tensor(a), Tensor(b)]).0)
}

impl BoolTensor {
    /// `yes` where the mask is true and `no` elsewhere, in each tensor of two values. Shapes broadcast.
    /// The values of the side that is not chosen have no effect, even if they are NaN. Both sides are still computed,
    /// so to guard a [`get`](crate::List::get), select its index.
    #[track_caller]
    pub fn select<V: Value>(self, yes: V, no: V) -> V {
        let mut chosen = Vec::new();
        for (yes, no) in paired("select", &yes, &no) {
            chosen.push(self.choose(yes, no));
        }
        arranged_like(&yes, chosen)
    }

    /// Makes a call fail with this message, unless every element is true. The padding of a ragged list does not count.
    #[track_caller]
    pub fn assert(self, message: &str) {
        let mut holds = self;
        for guard in record(|recorder| Ok(recorder.guards.clone())).unwrap_or_default() {
            holds = holds | !Self(guard);
        }
        record(|recorder| {
            let (holds, fault) = (recorder.resolve(holds.0)?, recorder.fault(message));
            operate(recorder, Op::Check(fault), vec![holds])
        });
    }

    #[track_caller]
    pub(crate) fn choose(self, yes: Handle, no: Handle) -> Handle {
        let mask = Tensor(self.0);
        // A closure would lose the caller's line.
        match levels(yes) {
            0 => apply(Op::Select, &[mask, Tensor(yes), Tensor(no)]).0,
            _ => at_leaves(vec![yes, no], Box::new(|sides| apply(Op::Select, &[mask, sides[0], sides[1]]))),
        }
    }
}

impl Not for BoolTensor {
    type Output = Self;

    #[track_caller]
    fn not(self) -> Self {
        Tensor(self.0).equals(0.0)
    }
}

impl BitAnd for BoolTensor {
    type Output = Self;

    #[track_caller]
    fn bitand(self, other: Self) -> Self {
        self.select(other, self)
    }
}

impl BitOr for BoolTensor {
    type Output = Self;

    #[track_caller]
    fn bitor(self, other: Self) -> Self {
        self.select(self, other)
    }
}

impl BitXor for BoolTensor {
    type Output = Self;

    #[track_caller]
    fn bitxor(self, other: Self) -> Self {
        self.select(!other, other)
    }
}
