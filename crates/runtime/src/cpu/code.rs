//! Turns a cell into instructions over tiles: when each value is computed, where it lies, and what is fused.

use wavefold_ir::nests::{NodeId, NodeKind};
use wavefold_ir::{Arena, Binary, Op};

use super::memory::{Aligned, LINE, View};
use super::order::Loops;
use super::product::{MOST_ADDENDS, Matrix};
use super::route::{Route, Storage};
use crate::Result;

/// A run of operations takes so few points at a time that its widest value has about this many numbers, and all of
/// them stay in the first cache.
const STRIP_ELEMENTS: usize = 1024;

/// When a value is computed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    /// Once for a block, since it is the same at all its steps and rows.
    Once,
    /// For all the steps of a block together, since it needs no carry.
    Ahead,
    Step,
}

/// The work of one phase.
#[derive(Default)]
pub(super) struct Routine {
    pub loads: Vec<Load>,
    pub tasks: Vec<Task>,
}

pub(super) struct Load {
    pub value: NodeId,
    pub route: Route,
    pub is_strided: bool,
    /// Whether it is used where it lies, rather than copied to scratch.
    pub is_in_place: bool,
}

pub(super) enum Task {
    Product {
        left: Operand,
        right: Operand,
        matrix: Matrix,
        addends: [Option<Operand>; MOST_ADDENDS],
        out: NodeId,
    },
    /// Operations that run one after another on each strip of this many points.
    Fused {
        instructions: Vec<Instruction>,
        strip: usize,
    },
    Lookup {
        index: Operand,
        route: Route,
        length: usize,
        fault: String,
        out: NodeId,
    },
    Position {
        out: NodeId,
    },
}

pub(super) struct Instruction {
    pub op: Op,
    pub args: Vec<Operand>,
    /// Whether its result and its arguments are each one row of the same width.
    pub is_flat: bool,
    pub out: NodeId,
}

pub(super) struct Store {
    pub value: Operand,
    pub route: Route,
    pub only_at: Vec<(usize, i64)>,
    /// Whether all the points of a tile are stored alike.
    pub is_strided: bool,
}

/// Some columns of a value.
#[derive(Clone, Copy)]
pub(super) struct Operand {
    pub value: NodeId,
    pub column: usize,
    pub width: usize,
}

/// Where a value lies.
pub(super) struct Slot {
    pub view: View,
    /// Whether all the points of a tile have the same tensor.
    pub is_shared: bool,
    /// Whether it holds every step of the block.
    pub is_ahead: bool,
    /// Whether it holds only the current strip.
    pub is_local: bool,
}

/// A compiled cell with its scratch. Every operand but the left side of a product can be read up to a whole number of
/// panels, and every result written so far.
pub(super) struct Code {
    pub routines: [Routine; 3],
    pub stores: Vec<Store>,
    pub slots: Arena<NodeId, Slot>,
    pub scratch: Aligned,
}

struct Compiler<'a> {
    loops: &'a Loops<'a>,
    storage: &'a Storage<'a>,
    is_shared: Arena<NodeId, bool>,
    phases: Arena<NodeId, Phase>,
    /// The values computed from each value. A store is `None`.
    users: Arena<NodeId, Vec<Option<NodeId>>>,
    operands: Arena<NodeId, Operand>,
    is_in_place: Arena<NodeId, bool>,
    /// The products that wait for the sum that is their only user.
    waiting: Arena<NodeId, Option<Task>>,
    routines: [Routine; 3],
}

/// Compiles a member for tiles of `points` rows, and blocks of `steps`.
pub(super) fn compile(loops: &Loops, storage: &Storage, points: usize, steps: usize) -> Result<Code> {
    let (nest, cell) = (loops.nest, &loops.nest.cell);
    let mut users = cell.map(|_| Vec::new());
    for (id, node) in cell.iter() {
        node.args().iter().for_each(|&arg| users[arg].push(Some(id)));
    }
    nest.writes.iter().for_each(|write| users[write.value].push(None));
    let mut compiler = Compiler {
        loops,
        storage,
        is_shared: nest.varying_axes().map(|axes| loops.along.is_none_or(|axis| !axes.contains(&axis))),
        phases: phases(loops, steps),
        users,
        operands: cell
            .iter()
            .map(|(value, node)| Operand { value, column: 0, width: node.shape.width() })
            .collect(),
        is_in_place: cell.map(|_| false),
        waiting: cell.map(|_| None),
        routines: Default::default(),
    };
    cell.ids().for_each(|id| compiler.add(id));
    compiler.finish(points, steps)
}

fn phases(loops: &Loops, steps: usize) -> Arena<NodeId, Phase> {
    let (nest, varying) = (loops.nest, loops.nest.varying_axes());
    let mut phases: Arena<NodeId, Phase> = Arena::default();
    for (id, node) in nest.cell.iter() {
        let varies = |id: NodeId, axis: Option<usize>| axis.is_some_and(|axis| varying[id].contains(&axis));
        let by_row = loops.rows == 1 || varies(id, loops.along);
        let own = match &node.kind {
            NodeKind::Lookup(_) | NodeKind::Position => Phase::Step,
            NodeKind::Read(source) if source.accesses().any(|access| loops.is_carry(access)) => Phase::Step,
            NodeKind::Op(Op::MatMul, args) if phases[args[1]] != Phase::Once => Phase::Step,
            _ if !varies(id, loops.along) && !varies(id, loops.member.sweep) => Phase::Once,
            _ if by_row && !nest.products().any(|(.., matrix)| matrix == id) => Phase::Ahead,
            _ => Phase::Step,
        };
        phases.push(node.args().iter().map(|&arg| phases[arg]).fold(own, Phase::max));
    }
    // Only a product repays the copies.
    let is_worthwhile = steps > 1 && nest.products().any(|(product, ..)| phases[product] == Phase::Ahead);
    phases.map(|&phase| if phase == Phase::Ahead && !is_worthwhile { Phase::Step } else { phase })
}

impl Compiler<'_> {
    fn add(&mut self, id: NodeId) {
        let (cell, along, storage) = (&self.loops.nest.cell, self.loops.along, self.storage);
        let (node, phase) = (&cell[id], self.phases[id]);
        let has_whole_panels = node.shape.width().is_multiple_of(storage.panel);
        let task = match &node.kind {
            NodeKind::Read(source) => {
                let route = Route::new(source, along, storage);
                let is_strided = route.is_strided(along);
                // Stores and the left sides of products read no further than the row's end.
                let is_exact = self.users[id]
                    .iter()
                    .flatten()
                    .all(|&user| cell[user].op() == Some(&Op::MatMul) && cell[user].args()[1] != id);
                let is_in_place = self.is_packed(id)
                    || is_strided && phase != Phase::Ahead && (has_whole_panels || is_exact);
                self.is_in_place[id] = is_in_place;
                return self.routines[phase as usize].loads.push(Load {
                    value: id,
                    route,
                    is_strided,
                    is_in_place,
                });
            }
            NodeKind::Position => Task::Position { out: id },
            NodeKind::Lookup(lookup) => Task::Lookup {
                index: self.operands[lookup.index],
                route: Route::new(&lookup.source, along, storage),
                length: lookup.length.get(storage.sizes),
                fault: storage.schedule.nests.faults[lookup.fault].clone(),
                out: id,
            },
            &NodeKind::Op(Op::Slice { start, width }, ref args)
                if has_whole_panels || !self.is_in_place[self.operands[args[0]].value] =>
            {
                let whole = self.operands[args[0]];
                return self.operands[id] = Operand { column: whole.column + start, width, ..whole };
            }
            NodeKind::Op(Op::MatMul, args) => {
                let dimensions = cell[args[1]].shape.as_matrix().expect("verified products have a matrix");
                let matrix = Matrix { dimensions, is_packed: self.is_packed(args[1]) };
                let (left, right) = (self.operands[args[0]], self.operands[args[1]]);
                Task::Product { left, right, matrix, addends: [None; MOST_ADDENDS], out: id }
            }
            NodeKind::Op(op, args) => self.sum_of_product(id).unwrap_or_else(|| {
                let width = node.shape.width();
                let is_flat = args
                    .iter()
                    .chain([&id])
                    .all(|&value| cell[value].shape.rows() == 1 && cell[value].shape.width() == width);
                let args = args.iter().map(|&arg| self.operands[arg]).collect();
                Task::Fused {
                    instructions: vec![Instruction { op: op.clone(), args, is_flat, out: id }],
                    strip: 1,
                }
            }),
        };
        if self.can_wait(&task) {
            return self.waiting[id] = Some(task);
        }
        let tasks = &mut self.routines[phase as usize].tasks;
        match (tasks.last_mut(), task) {
            (Some(Task::Fused { instructions, .. }), Task::Fused { instructions: more, .. }) => {
                instructions.extend(more);
            }
            (_, task) => tasks.push(task),
        }
    }

    fn is_packed(&self, id: NodeId) -> bool {
        let source = self.loops.nest.cell[id].source();
        source.is_some_and(|source| source.accesses().any(|access| self.storage.is_packed[access.buffer]))
    }

    /// Whether this is a product that can do the addition which is its only use.
    fn can_wait(&self, task: &Task) -> bool {
        let cell = &self.loops.nest.cell;
        let &Task::Product { matrix: Matrix { dimensions: [1, ..], .. }, addends: [.., None], out, .. } =
            task
        else {
            return false;
        };
        let [Some(sum)] = self.users[out][..] else { return false };
        let shape = &cell[out].shape;
        let fits = |&arg: &NodeId| {
            let other = &cell[arg].shape;
            self.waiting[arg].is_none()
                && other.width() == shape.width()
                && [1, shape.rows()].contains(&other.rows())
        };
        cell[sum].op() == Some(&Op::Binary(Binary::Add))
            && cell[sum].shape == *shape
            && (self.phases[sum], self.is_shared[sum]) == (self.phases[out], self.is_shared[out])
            && cell[sum].args().iter().all(fits)
    }

    /// The product that has waited for this sum, with the other argument added.
    fn sum_of_product(&mut self, sum: NodeId) -> Option<Task> {
        let args = self.loops.nest.cell[sum].args();
        let position = args.iter().position(|&arg| self.waiting[arg].is_some())?;
        let mut task = self.waiting[args[position]].take()?;
        if let Task::Product { addends, out, .. } = &mut task {
            *addends.iter_mut().find(|addend| addend.is_none())? = Some(self.operands[args[1 - position]]);
            *out = sum;
        }
        Some(task)
    }

    /// Whether only these instructions use a value, or any slice of it.
    fn stays_among(&self, value: NodeId, instructions: &[Instruction]) -> bool {
        self.users[value].iter().all(|user| match *user {
            Some(slice) if self.operands[slice].value != slice => self.stays_among(slice, instructions),
            Some(user) => instructions.binary_search_by_key(&user, |instruction| instruction.out).is_ok(),
            None => false,
        })
    }

    /// Sizes the strips, and gives each value its scratch.
    fn finish(mut self, points: usize, steps: usize) -> Result<Code> {
        let (cell, panel) = (&self.loops.nest.cell, self.storage.panel);
        let mut routines = std::mem::take(&mut self.routines);
        let mut slots: Arena<NodeId, Slot> = cell
            .iter()
            .map(|(id, node)| {
                let (rows, width, is_ahead) =
                    (node.shape.rows(), node.shape.width(), self.phases[id] == Phase::Ahead);
                let view = View { data: std::ptr::null_mut(), point: 0, row: width, rows, width };
                Slot { view, is_shared: self.is_shared[id] && !is_ahead, is_ahead, is_local: false }
            })
            .collect();
        // Each value in scratch, with its points and the columns that are written.
        let mut held = Vec::new();
        for (routine, points) in routines.iter_mut().zip([1, points * steps, points]) {
            held.extend(
                routine.loads.iter().filter(|load| !load.is_in_place).map(|load| (load.value, points, 0)),
            );
            for task in &mut routine.tasks {
                match task {
                    Task::Product { matrix: Matrix { dimensions: [blocks, _, n], .. }, out, .. } => {
                        held.push((*out, points, blocks.saturating_sub(1) * *n + n.next_multiple_of(panel)));
                    }
                    Task::Lookup { out, .. } | Task::Position { out } => held.push((*out, points, 0)),
                    Task::Fused { instructions, strip } => {
                        let sizes =
                            instructions.iter().map(|instruction| cell[instruction.out].shape.elements());
                        *strip = (STRIP_ELEMENTS / sizes.fold(LINE, usize::max)).clamp(1, points);
                        for &Instruction { out, .. } in &*instructions {
                            slots[out].is_local = self.stays_among(out, instructions);
                            held.push((out, if slots[out].is_local { *strip } else { points }, 0));
                        }
                    }
                }
            }
        }
        let (mut starts, mut total) = (Vec::new(), 0_usize);
        for &(id, points, columns) in &held {
            let Slot { view, is_shared, .. } = &mut slots[id];
            view.row = view.width.max(columns).next_multiple_of(panel);
            // Rows a large power of two apart would fight for the same sets of the cache.
            view.row += if view.row.is_multiple_of(16 * LINE) { LINE } else { 0 };
            let tensor = view.rows * view.row;
            view.point = if *is_shared { 0 } else { tensor as isize };
            starts.push(total);
            total = total.saturating_add(tensor.saturating_mul(if *is_shared { 1 } else { points }));
        }
        // A slice at the end of the last value is read beyond it.
        let mut scratch = Aligned::zeros(total.saturating_add(panel))?;
        let data = scratch.get_mut().as_mut_ptr();
        held.iter().zip(starts).for_each(|(&(id, ..), start)| slots[id].view.data = data.wrapping_add(start));
        Ok(Code { routines, stores: self.stores(), slots, scratch })
    }

    fn stores(&self) -> Vec<Store> {
        let (along, storage) = (self.loops.along, self.storage);
        let stores = self.loops.nest.writes.iter().map(|write| {
            let route = Route::to(&write.target, along, storage);
            let is_strided =
                route.is_strided(along) && write.only_at.iter().all(|(axis, _)| Some(*axis) != along);
            let only_at = write.only_at.iter().map(|(axis, at)| (*axis, at.at(&[], storage.sizes))).collect();
            Store { value: self.operands[write.value], route, only_at, is_strided }
        });
        stores.collect()
    }
}
