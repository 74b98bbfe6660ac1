//! What passes through shared memory, and how many steps make a chunk.
//!
//! The inputs of a chunk are fetched while the chunk before it runs. A dear function of them that many threads would
//! repeat is *prepared* once, by the whole block, before the chunk's steps.

use wavefold_ir::{Arena, Binary, Op, Unary};

use super::layout::{Exchange, Layout};
use super::shared::{Dimension, Shape};
use crate::tile::{Operation, Origin, Tile, Value, ValueId};

pub(super) struct Placement {
    /// The loads that are fetched into tiles.
    pub fetched: Vec<ValueId>,
    pub prepared: Vec<ValueId>,
    /// Whether a step reads each value from a tile.
    pub is_tiled: Arena<ValueId, bool>,
    /// As in the tile's order, without what only prepared values need.
    pub replay: Vec<ValueId>,
    pub step: Vec<ValueId>,
    /// What only they need.
    pub preparing: Vec<ValueId>,
}

/// The shared memory of a block.
#[derive(Clone, Copy)]
pub(super) struct Footprint {
    pub fixed_bytes: usize,
    pub bytes_per_step: usize,
}

impl Footprint {
    pub fn bytes(self, chunk: usize) -> usize {
        self.fixed_bytes.saturating_add(self.bytes_per_step.saturating_mul(chunk))
    }
}

impl Placement {
    pub fn new(tile: &Tile, layout: &Layout) -> Self {
        let (values, order) = (&tile.body.values, &tile.order);
        let (mut is_plain, mut is_tiled) = (Arena::<ValueId, bool>::default(), Arena::default());
        for (id, value) in values.iter() {
            let is_own =
                matches!(value.op, Operation::Map(_) | Operation::Constant(_)) || value.is_free_to_repeat();
            is_plain.push(is_own && !value.has_effect() && value.arguments().all(|arg| is_plain[arg]));
            is_tiled.push(is_plain[id] && order.varies[id] && suits_tile(tile, layout, value));
        }
        let [replay, step] = [&order.replay, &order.step].map(|all| {
            let mut is_needed = values.map(Value::has_effect);
            tile.idle.iter().flat_map(|idle| &idle.test).for_each(|&id| is_needed[id] = true);
            for &id in all.iter().rev() {
                if is_needed[id] && !is_tiled[id] {
                    values[id].arguments().for_each(|arg| is_needed[arg] = true);
                }
            }
            Vec::from_iter(all.iter().copied().filter(|&id| is_needed[id]))
        });
        let mut is_used = values.map(|_| false);
        replay.iter().chain(&step).for_each(|&id| is_used[id] = true);
        let is_load = |id: ValueId| matches!(values[id].op, Operation::Load(..));
        let prepared = Vec::from_iter(values.ids().filter(|&id| is_used[id] && is_tiled[id] && !is_load(id)));
        let fetched = values.ids().filter(|&id| order.varies[id] && is_load(id)).collect();
        let is_preparing = |&id: &ValueId| {
            is_plain[id] && order.varies[id] && !is_load(id) && (!is_used[id] || is_tiled[id])
        };
        let preparing = values.ids().filter(is_preparing).collect();
        Self { fetched, prepared, is_tiled, replay, step, preparing }
    }

    pub fn footprint(&self, tile: &Tile, layout: &Layout) -> Footprint {
        let mut total = Footprint { fixed_bytes: 0, bytes_per_step: 0 };
        let mut add = |shape: Shape| {
            let [without, with] = [0, 1].map(|chunk| shape.bytes(layout, chunk));
            total.fixed_bytes = total.fixed_bytes.saturating_add(without + Shape::ALIGNMENT);
            total.bytes_per_step = total.bytes_per_step.saturating_add(with - without);
        };
        self.fetched.iter().chain(&self.prepared).for_each(|&id| add(input_shape(tile, id)));
        let phases = [
            (&tile.order.before, false),
            (&self.replay, true),
            (&self.step, true),
            (&tile.order.after, false),
        ];
        for (values, is_repeated) in phases {
            for &id in values {
                if matches!(tile.body.values[id].op, Operation::Store(..)) && layout.has_parts(tile, id) {
                    add(parts_shape(tile, layout, id, is_repeated));
                } else if layout.exchange(tile, id) == Exchange::SharedMemory {
                    add(exchange_shape(tile, layout, id, is_repeated));
                }
            }
        }
        total
    }
}

/// Of a value that follows from loads element by element.
fn suits_tile(tile: &Tile, layout: &Layout, value: &Value) -> bool {
    let Operation::Map(op) = &value.op else { return true };
    let is_cheap = matches!(
        op,
        Op::Select
            | Op::Cast(_)
            | Op::Unary(Unary::Neg | Unary::Abs)
            | Op::Binary(
                Binary::Add
                    | Binary::Sub
                    | Binary::Mul
                    | Binary::Max
                    | Binary::Min
                    | Binary::Less
                    | Binary::Equal
            )
    );
    let saves_loads = value.args.iter().filter(|arg| tile.order.varies[arg.value]).count() > 1
        && value.args.iter().any(|arg| tile.order.varies[arg.value] && arg.axes.len() == value.axes.len());
    let repeats = layout.owner_threads() / layout.product(&value.axes, |split| split.threads);
    repeats >= 4 && (!is_cheap || saves_loads)
}

fn elements_of(value: &Value) -> impl Iterator<Item = Dimension> + '_ {
    value.axes.iter().map(|&axis| Dimension::Element(axis))
}

/// The tile of a load or a prepared value.
pub(super) fn input_shape(tile: &Tile, id: ValueId) -> Shape {
    let value = &tile.body.values[id];
    let outer = match &value.op {
        Operation::Load(Origin::Checkpoint(_), _) => vec![Dimension::Side, Dimension::Row],
        Operation::Load(origin, _) if !tile.step.varies_by_row(origin) => {
            vec![Dimension::Side, Dimension::InputStep]
        }
        Operation::Load(..) => vec![Dimension::Side, Dimension::InputStep, Dimension::Row],
        _ => vec![Dimension::InputStep, Dimension::Row],
    };
    Shape { dimensions: outer.into_iter().chain(elements_of(value)).collect(), dtype: value.dtype }
}

/// One dimension for the threads that hold parts of a value.
fn holders<'a>(tile: &'a Tile, layout: &'a Layout, id: ValueId) -> impl Iterator<Item = Dimension> + 'a {
    tile.partials.over[id]
        .iter()
        .filter(|&&axis| layout.of(axis).threads > 1)
        .map(|&axis| Dimension::Thread(axis))
}

/// The tile in which the parts of a store wait to be added.
pub(super) fn parts_shape(tile: &Tile, layout: &Layout, id: ValueId, is_repeated: bool) -> Shape {
    let value = &tile.body.values[id];
    let outer =
        holders(tile, layout, id).chain(is_repeated.then_some(Dimension::Step)).chain([Dimension::Row]);
    Shape { dimensions: outer.chain(elements_of(value)).collect(), dtype: value.dtype }
}

/// The tile through which a reduction or a move goes. Steps take turns with its sides, so one barrier is enough.
pub(super) fn exchange_shape(tile: &Tile, layout: &Layout, id: ValueId, is_repeated: bool) -> Shape {
    let value = &tile.body.values[id];
    let mut dimensions = Vec::from_iter(is_repeated.then_some(Dimension::Side));
    dimensions.extend(holders(tile, layout, id).chain([Dimension::Row]));
    if let Operation::Reduce(_) = value.op {
        dimensions.extend(layout.exchanged_axes(tile, id).into_iter().map(Dimension::Warp));
        dimensions.extend(elements_of(value));
    } else {
        dimensions.extend(elements_of(&tile.body.values[value.args[0].value]));
    }
    Shape { dimensions, dtype: value.dtype }
}
