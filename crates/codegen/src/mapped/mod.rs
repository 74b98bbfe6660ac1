//! Evaluates a cell element by element, through its index maps, so that no view is ever stored.
//!
//! Reshapes, transposes, slices, joins, padding and windows only change *where* an element is found. Asking for a value
//! at a symbolic [`Index`] passes through them, and ends at loads, at sums that whole blocks compute, and at the
//! arithmetic between those:
//!
//! ```text
//! v2 = concat x, h                            v4[32·channel + place] =
//! v3 = concat 0, v2, 0       along a row  =>      0 <= place - 1 < 30 ? (channel < 16 ? x[…] : h[…]) : 0
//! v4 = rearrange v3
//! ```
//!
//! A matmul loads both its operands in that way, a [`Tile`] at a time. The stepped and the reductions generators use this.

mod cursor;
mod index;
mod lanes;
mod order;
mod prepare;
mod product;
mod terms;
mod tile;

pub(crate) use cursor::{Cursor, padded_rows};
pub(crate) use index::{Index, Inside, gcd};
pub(crate) use lanes::{Domain, Printer};
pub(crate) use order::Order;
pub(crate) use prepare::prepared;
pub(crate) use product::{Deposit, Item, MainLoop, Side};
pub(crate) use terms::{Form, Place, Term, TermId, Terms, Total, is_view, reduction};
pub(crate) use tile::{Direction, Matrix, RUN, Taps, Tile, Workload};
