//! The tile IR: a cell's values in index notation, over axes that a generator can lay out.
//!
//! A cell says `rearrange`, `matmul` and `concat` on flat rows, in any of many spellings. Here a value has only *axes*,
//! which it shares with the values that it meets. So whoever holds a part of an axis holds that part of every value,
//! and only a reduction or a *move* needs the numbers of another thread.
//!
//! ```text
//! v1: [4, 64, 1]  = rearrange k
//! v2: [4, 64, 32] = mul S, v1                 =>     seen[head, column] = sum of S[head, row, column] * k[head, row]
//! v3: [4, 32, 64] = rearrange v2
//! v4: [4, 32, 1]  = row_sum v3
//! ```
//!
//! | Pass | Does |
//! |---|---|
//! | `step`, `replay` | say what one step reads, carries and stores; a backward pass may take in its forward pass |
//! | `flatten` | turns every operation into a map or a reduction of strided views |
//! | `factor` | cuts each value's elements into axes, until both ends of every view agree |
//! | `reorder` | multiplies and sums in the cheapest order |
//! | `matmuls` | marks the sums of products that are for the tensor cores, if a generator wants to use those |
//! | `unify` | gives axes that meet one name, and adds a move where a value would get one name twice |
//! | `partial` | finds the sums that need not be finished within a step, and so the axes along which nothing mixes |
//! | `order` | says what is computed before the loop, in each step, and after it |
//! | `idle` | finds the scalar without which a step does nothing, as beyond the end of a ragged row |

mod body;
mod bounds;
mod factor;
mod flatten;
mod idle;
mod matmuls;
mod order;
mod partial;
mod reorder;
mod replay;
mod step;
mod unify;
mod view;

use std::collections::BTreeSet;

pub(crate) use body::{Axis, Body, Operation, Position, Value, ValueId, elements};
pub(crate) use idle::Idle;
pub(crate) use matmuls::two_colours;
pub(crate) use order::Order;
pub(crate) use partial::Partials;
pub(crate) use replay::Replay;
pub(crate) use step::{Checkpoint, Origin, State, Step, Store, Target};
use wavefold_ir::{Precision, ensure};

/// Larger cells are left to other generators, which bounds the time to plan and to compile.
const MOST_VALUES: usize = 4096;

/// One step of a nest, with all that is known of it before it has a layout.
pub(crate) struct Tile {
    pub step: Step,
    pub body: Body,
    /// By their names.
    pub axes: Vec<Axis>,
    pub partials: Partials,
    pub order: Order,
    pub idle: Option<Idle>,
    pub matmuls: Vec<ValueId>,
}

impl Tile {
    /// Fails in words that follow "because".
    pub fn new(step: Step) -> Result<Self, String> {
        let body = reordered(&step)?;
        Ok(Self::of(step, &body))
    }

    /// The same, and then one whose matmuls use the tensor cores in this precision, if it has any that are large enough.
    pub fn variants(step: Step, precision: Precision) -> Result<Vec<Self>, String> {
        let body = reordered(&step)?;
        let with_matmuls = matmuls::with_matmuls(&body, precision);
        Ok([body].iter().chain(&with_matmuls).map(|body| Self::of(step.clone(), body)).collect())
    }

    fn of(step: Step, body: &Body) -> Self {
        let (body, axes) = unify::unify(body);
        let (partials, order) = (Partials::new(&step, &body, &axes), Order::new(&step, &body));
        let idle = Idle::new(&step, &body, &order.varies);
        let matmuls = body.values.ids().filter(|&id| matches!(body.values[id].op, Operation::MatMul(_)));
        Self { matmuls: matmuls.collect(), step, body, axes, partials, order, idle }
    }

    /// The axes that the tensor cores lay out.
    pub fn fragment_axes(&self) -> BTreeSet<Axis> {
        self.matmuls.iter().flat_map(|&id| self.body.values[id].fragment_axes()).collect()
    }
}

fn reordered(step: &Step) -> Result<Body, String> {
    ensure!(step.cell.len() <= MOST_VALUES, "its cell has too many operations");
    let body = factor::factor(&flatten::flatten(step)?);
    ensure!(body.values.len() <= MOST_VALUES, "its cell has too many operations");
    Ok(reorder::reorder(&body))
}
