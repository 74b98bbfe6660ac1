//! What passes through shared memory, and how many steps make a chunk.
//!
//! The inputs of a chunk are fetched while the chunk before it runs. A dear function of them that many threads would
//! repeat is *prepared* once, by the whole block, before the chunk's steps.

use std::collections::BTreeSet;

use wavefold_ir::{Arena, Binary, Op, Unary};

use super::layout::{Exchange, Layout};
use super::operands::{Product, staged_shape, tile_shape};
use super::shared::{Dimension, SHORTEST_PADDED_CHUNK, Shape};
use crate::tile::{Operation, Origin, Tile, Value, ValueId};

/// In a block's step, the numbers of an input that may be streamed.
pub(super) const FEWEST_STREAMED: usize = 2048;

pub(super) struct Placement {
    /// The loads that are fetched into tiles.
    pub fetched: Vec<ValueId>,
    /// Those that are only fetched into L2.
    pub streamed: Vec<ValueId>,
    pub prepared: Vec<ValueId>,
    /// Whether a step reads each value from a tile.
    pub is_tiled: Arena<ValueId, bool>,
    /// As in the tile's order, without what only prepared values need, or only matmuls read from a tile.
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
    /// For the step that follows a chunk.
    pub padding_bytes: usize,
}

impl Footprint {
    pub fn bytes(self, chunk: usize) -> usize {
        let padding = if chunk >= SHORTEST_PADDED_CHUNK { self.padding_bytes } else { 0 };
        self.fixed_bytes.saturating_add(padding).saturating_add(self.bytes_per_step.saturating_mul(chunk))
    }
}

impl Placement {
    pub fn new(tile: &Tile, layout: &Layout) -> Self {
        let (values, order) = (&tile.body.values, &tile.order);
        let is_load = |id: ValueId| matches!(values[id].op, Operation::Load(..));
        let (streamed, fetched): (Vec<_>, _) =
            values.ids().filter(|&id| order.varies[id] && is_load(id)).partition(|&id| {
                layout.choice.streams && layout.product(&values[id].axes, |it| it.span()) >= FEWEST_STREAMED
            });
        let (mut is_plain, mut is_tiled) = (Arena::<ValueId, bool>::default(), Arena::default());
        for (id, value) in values.iter() {
            let is_own =
                matches!(value.op, Operation::Map(_) | Operation::Constant(_)) || value.is_free_to_repeat();
            let is_own = is_own && !streamed.contains(&id);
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
        let prepared = Vec::from_iter(values.ids().filter(|&id| is_used[id] && is_tiled[id] && !is_load(id)));
        let is_preparing = |&id: &ValueId| {
            is_plain[id] && order.varies[id] && !is_load(id) && (!is_used[id] || is_tiled[id])
        };
        let preparing = values.ids().filter(is_preparing).collect();
        let [replay, step] = [replay, step].map(|mut all| {
            let mut is_in_registers = is_tiled.map(|is| !is);
            let readers = all.iter().filter(|&&id| !is_tiled[id] && !tile.matmuls.contains(&id));
            let read = readers.flat_map(|&id| values[id].arguments());
            read.chain(tile.idle.iter().flat_map(|idle| idle.test.clone()))
                .for_each(|id| is_in_registers[id] = true);
            all.retain(|&id| is_in_registers[id]);
            all
        });
        Self { fetched, streamed, prepared, is_tiled, replay, step, preparing }
    }

    /// The operands that the matmuls among some values need in shared memory, where they are not yet.
    pub fn staged(&self, tile: &Tile, layout: &Layout, values: &[ValueId]) -> BTreeSet<ValueId> {
        let operands =
            values.iter().filter_map(|&id| Product::new(tile, layout, id)).flat_map(|it| it.operands);
        operands.filter(|it| !it.is_fragment && !self.is_tiled[it.value]).map(|it| it.value).collect()
    }

    pub fn footprint(&self, tile: &Tile, layout: &Layout) -> Footprint {
        let mut total = Footprint { fixed_bytes: 0, bytes_per_step: 0, padding_bytes: 0 };
        let mut add = |shape: Shape| {
            let [without, with, padded] =
                [0, 1, SHORTEST_PADDED_CHUNK].map(|chunk| shape.bytes(layout, chunk));
            let padding =
                (padded - without).saturating_sub((with - without).saturating_mul(SHORTEST_PADDED_CHUNK));
            total.padding_bytes = total.padding_bytes.saturating_add(padding);
            total.fixed_bytes = total.fixed_bytes.saturating_add(without + Shape::ALIGNMENT);
            total.bytes_per_step = total.bytes_per_step.saturating_add(with - without);
        };
        self.fetched.iter().chain(&self.prepared).for_each(|&id| add(input_shape(tile, layout, id)));
        let constant =
            self.staged(tile, layout, &tile.matmuls).into_iter().filter(|&id| !tile.order.varies[id]);
        let in_steps = [&self.replay, &self.step].into_iter().flat_map(|it| self.staged(tile, layout, it));
        constant
            .chain(in_steps.filter(|&id| tile.order.varies[id]))
            .for_each(|id| add(staged_shape(tile, layout, id)));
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
pub(super) fn input_shape(tile: &Tile, layout: &Layout, id: ValueId) -> Shape {
    let value = &tile.body.values[id];
    let outer = match &value.op {
        Operation::Load(Origin::Checkpoint(_), _) => vec![Dimension::Side, Dimension::Row],
        Operation::Load(origin, _) if !tile.step.varies_by_row(origin) => {
            vec![Dimension::Side, Dimension::InputStep]
        }
        Operation::Load(..) => vec![Dimension::Side, Dimension::InputStep, Dimension::Row],
        _ => vec![Dimension::InputStep, Dimension::Row],
    };
    tile_shape(tile, layout, id, outer)
}

fn holders(tile: &Tile, layout: &Layout, id: ValueId) -> impl Iterator<Item = Dimension> + use<> {
    layout.holders(tile, id).into_iter().map(Dimension::Thread)
}

/// The tile in which the parts of a store wait to be added.
pub(super) fn parts_shape(tile: &Tile, layout: &Layout, id: ValueId, is_repeated: bool) -> Shape {
    let value = &tile.body.values[id];
    let outer =
        holders(tile, layout, id).chain(is_repeated.then_some(Dimension::Step)).chain([Dimension::Row]);
    Shape { dimensions: outer.chain(elements_of(value)).collect(), dtype: value.dtype, pitch: None }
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
    Shape { dimensions, dtype: value.dtype, pitch: None }
}
