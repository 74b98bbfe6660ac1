//! Where the arrays lie, and what a block knows of its rows.

use std::collections::HashMap;

use wavefold_ir::Arena;
use wavefold_ir::nests::{Access, Nest, Source};

use super::graph::{ArrayId, Content};
use super::layout::Layout;
use crate::cell::lanes;
use crate::cuda::{Expr, exprs, held_type, wf};
use crate::emit::{KernelBuilder, split_index};
use crate::plan::Scratch;
use crate::tile::Target;

/// Arrays and counters in global memory start at a cache line.
const LINE_BYTES: usize = 128;

/// What is the same throughout a block's launch.
pub(super) struct Frame<'a> {
    pub layout: &'a Layout,
    pub nest: &'a Nest,
    /// A point with the indices of the loops around the stage.
    bound: Vec<Expr>,
    /// The rows of the launch: the first among all, and how many.
    first_row: Expr,
    pub rows: Expr,
    /// Those of the block: the first within the launch, and how many. That is not positive if it has none.
    own_row: Expr,
    pub own_rows: Expr,
    pub part: Expr,
    pub length: Expr,
    /// The steps that are taken: all, unless the loop ends early.
    pub steps: Expr,
    /// One after each phase, and one before the first step. None if no block needs another.
    pub barriers: Option<Expr>,
    pub shared: Expr,
    /// The first slot of each ring.
    rings: Arena<ArrayId, Option<Expr>>,
    /// Where the warps of a reduction meet in shared memory.
    pub meeting_offset: usize,
}

pub(super) fn least(a: Expr, b: impl Into<Expr>) -> Expr {
    wf("least").of(exprs!["int"]).call(exprs![a, b.into()])
}

/// A point of a nest with the indices of the loops around its stage, which are a launch's first integers.
pub(super) fn bound_point(code: &mut KernelBuilder, layout: &Layout) -> Vec<Expr> {
    let member = &layout.graph.step.member;
    let mut point = vec![Expr::Int(0); member.normal.len()];
    member.bound.iter().for_each(|&axis| point[axis] = code.integer("loop index"));
    point
}

impl<'a> Frame<'a> {
    pub fn new<'c: 'a>(code: &mut KernelBuilder<'_, 'c>, layout: &'a Layout, ends_early: bool) -> Self {
        let (member, owners) = (&layout.graph.step.member, layout.arrangement.choice.owners);
        let nest = &code.context.schedule.nests.nests[member.nest];
        let (bound, first_row, rows) =
            (bound_point(code, layout), code.integer("first row"), code.integer("rows"));
        let block = Expr::from("blockIdx.x");
        let own_row = code.typed("int", "own row", &block / owners.parts * owners.block_rows);
        let own_rows = code.typed("int", "own rows", least(&rows - &own_row, owners.block_rows));
        let part =
            if owners.parts > 1 { code.typed("int", "part", block % owners.parts) } else { Expr::Int(0) };
        let length = code.extent(nest.axes[member.sweep.expect("it is a recurrence")].extent);
        let steps = if ends_early {
            code.variable("steps", wf("Index").call(exprs![&length]))
        } else {
            length.clone()
        };
        let barriers = layout.arrangement.has_barriers().then(|| {
            let count = layout.workers.len() + 1;
            // Two more lines count the blocks that have left, and say whether a wait has given up.
            let counters =
                code.plan.scratch(Scratch::workspace("counters", "wf::u32*", (count + 2) * LINE_BYTES));
            let fields = Expr::List(exprs![code.storage(counters), code.error_flag()]);
            code.typed(wf("GridBarriers").of(exprs![count]), "barriers", fields)
        });
        let shared = code.constant("shared", wf("shared_memory").call(Vec::new()));
        let [_, brief_bytes] = layout.arrangement.footprint(&layout.graph);
        let (rings, meeting_offset) = (Arena::default(), layout.passing_offset + brief_bytes);
        let mut frame = Self {
            layout,
            nest,
            bound,
            first_row,
            rows,
            own_row,
            own_rows,
            part,
            length,
            steps,
            barriers,
            shared,
            rings,
            meeting_offset,
        };
        frame.rings = frame.place_rings(code);
        frame
    }

    fn place_rings(&self, code: &mut KernelBuilder) -> Arena<ArrayId, Option<Expr>> {
        let Layout { graph, arrangement, passing_offset, .. } = self.layout;
        let global_bytes = |array: ArrayId| match arrangement.rings[array].filter(|ring| ring.is_global) {
            Some(ring) => ring.slots * self.slot_numbers(array) * graph.arrays[array].dtype.held_as().bytes(),
            None => 0,
        };
        let mut pools = [false, true].map(|are_marked| {
            let own = graph.arrays.ids().filter(|&array| arrangement.is_marked(array) == are_marked);
            let bytes = own.map(|array| global_bytes(array).next_multiple_of(LINE_BYTES)).sum::<usize>();
            let name = if are_marked { "marked rings" } else { "rings" };
            let pool = (bytes > 0).then(|| code.plan.scratch(Scratch::overwritten(name, "char*", bytes)));
            let pool = pool.map(|pool| code.storage(pool));
            if let Some(pool) = pool.as_ref().filter(|_| are_marked) {
                code.run(wf("clear_marks").call(exprs![pool, bytes]));
            }
            (pool, 0)
        });
        let mut shared_ends = HashMap::new();
        code.comment("The arrays through which tasks hand values on.");
        let each = graph.arrays.iter().map(|(id, array)| {
            let (ring, ty) = (arrangement.rings[id]?, exprs![held_type(array.dtype)]);
            let (kind, args) = if ring.is_global {
                let (pool, end) = &mut pools[usize::from(ring.is_marked)];
                let start = std::mem::replace(end, *end + global_bytes(id).next_multiple_of(LINE_BYTES));
                ("ring", exprs![pool.as_ref().expect("it has room for this one"), start])
            } else {
                let end = shared_ends
                    .entry(ring.only_time)
                    .or_insert(ring.only_time.map_or(0, |_| *passing_offset));
                (
                    "tile",
                    exprs![&self.shared, std::mem::replace(end, *end + arrangement.shared_bytes(graph, id))],
                )
            };
            let name = format!("{} {kind}", self.name(code, id));
            Some(code.constant(&name, wf("array_at").of(ty).call(args)))
        });
        each.collect()
    }

    /// An array in shared memory.
    pub fn tile(&self, ty: Expr, offset: usize) -> Expr {
        wf("array_at").of(vec![ty]).call(exprs![&self.shared, offset])
    }

    /// How many numbers lie between the tensors of neighbouring rows, if that is the same everywhere.
    pub fn pitch(&self, code: &mut KernelBuilder, access: &Access) -> Option<Expr> {
        let [axis] = Vec::from_iter(self.layout.graph.step.member.free_axes())[..] else { return None };
        code.pitch(access, axis)
    }

    pub fn name(&self, code: &KernelBuilder, array: ArrayId) -> String {
        let array = self.layout.graph.arrays[array];
        let name = lanes::name(code.context, self.nest, array.node);
        match array.content {
            Content::State(_) => format!("{name} state"),
            Content::Operand(_) => format!("{name} operand"),
            Content::Liveness => "liveness".into(),
            Content::Input | Content::Value | Content::Result(_) => name,
        }
    }

    /// The distance between the rows of the batch in an array's ring.
    pub fn row_numbers(&self, array: ArrayId) -> usize {
        let Layout { graph, arrangement, spreads, .. } = self.layout;
        match graph.arrays[array].content {
            Content::Result(at) => {
                graph.products[at].rows * graph.products[at].heads * spreads[at].tiling.padded_columns()
            }
            _ if arrangement.is_far(graph, array) => graph.arrays[array].elements,
            _ if graph.varies_by_row(array) => arrangement.shared_slot(graph, array)[1],
            _ => 0,
        }
    }

    /// The same between its slots.
    pub fn slot_numbers(&self, array: ArrayId) -> usize {
        let Layout { graph, arrangement, spreads, .. } = self.layout;
        let padded =
            |at: usize| spreads[at].tiling.padded_rows() * self.row_numbers(array) / graph.products[at].rows;
        match graph.arrays[array].content {
            Content::Operand(at) => padded(at),
            Content::Result(at) => padded(at) * spreads[at].tiling.depth.blocks,
            _ if arrangement.is_far(graph, array) => arrangement.choice.owners.rows * self.row_numbers(array),
            _ => arrangement.shared_slot(graph, array).iter().product(),
        }
    }

    /// The slot that holds an array in a step. None if it has no ring.
    pub fn slot(&self, array: ArrayId, t: &Expr) -> Option<Expr> {
        let slots = self.layout.arrangement.rings[array]?.slots;
        Some(self.rings[array].as_ref()? + t % slots * self.slot_numbers(array))
    }

    /// The mark of that slot's numbers.
    pub fn mark(&self, array: ArrayId, t: &Expr) -> Expr {
        let slots = self.layout.arrangement.rings[array].map_or(1, |ring| ring.slots);
        if self.layout.arrangement.is_marked(array) {
            wf("Mark").call(exprs![t / slots])
        } else {
            wf("NoMark").call(Vec::new())
        }
    }

    /// Both together.
    pub fn marked_slot(&self, array: ArrayId, t: &Expr) -> Option<Expr> {
        Some(wf("marked_slot").call(exprs![self.slot(array, t)?, self.mark(array, t)]))
    }

    /// What bounds the waits for marks.
    pub fn limit(&self) -> Expr {
        self.barriers.as_ref().expect("what crosses has a barrier").dot("spin_limit").call(Vec::new())
    }

    /// The block's first row in a slot.
    pub fn own_slot(&self, array: ArrayId, t: &Expr) -> Option<Expr> {
        let is_global = self.layout.arrangement.rings[array]?.is_global;
        let row = if is_global { wf("Index").call(exprs![&self.own_row]) } else { Expr::Int(0) };
        Some(self.slot(array, t)? + row * self.row_numbers(array))
    }

    /// The point of one of the block's rows in a step.
    pub fn point(&self, code: &mut KernelBuilder, row: &Expr, t: &Expr) -> Vec<Expr> {
        let (member, mut point) = (&self.layout.graph.step.member, self.bound.clone());
        let row = &self.first_row + &self.own_row + row;
        split_index(code, self.nest, &Vec::from_iter(member.free_axes()), row, &mut point);
        member.sweep.into_iter().for_each(|time| point[time] = t.clone());
        point
    }

    /// The tensor that a read yields there.
    pub fn tensor(&self, code: &mut KernelBuilder, source: &Source, row: &Expr, t: &Expr) -> Expr {
        let point = self.point(code, row, t);
        code.source(source, &point)
    }

    /// The tensor that one of the step's stores writes there, and whether it does.
    pub fn destination(&self, code: &mut KernelBuilder, store: usize, row: &Expr, t: &Expr) -> (Expr, Expr) {
        let (store, point) = (&self.layout.graph.step.stores[store], self.point(code, row, t));
        let Target::Buffer { access, only_at } = &store.target else {
            unreachable!("a plain step has no checkpoints")
        };
        let is_due = if store.is_final { t.equals(&self.steps - 1) } else { true.into() };
        (code.address(access, &point), is_due.and(code.pins_hold(only_at, &point)))
    }

    /// Writes something for each of the block's rows.
    pub fn each_row(&self, code: &mut KernelBuilder, mut write: impl FnMut(&mut KernelBuilder, Expr)) {
        match self.layout.arrangement.choice.owners.block_rows {
            1 => write(code, Expr::Int(0)),
            _ => code.looped("WF_ROLLED", "r", exprs![&self.own_rows], |code, row| write(code, row)),
        }
    }
}
