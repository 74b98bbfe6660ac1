//! Moves the elementwise work around a matrix step into its nest, where kernels do it as they load and store.
//!
//! ```text
//! for all t: ks <- k / norm(k)
//! over t:    S, o = matrix step(S, q, ks, ..);  os <- o    =>    over t: S, o = matrix step(S, q, k / norm(k), ..)
//! for all t: y <- os * gate                                              y <- o * gate
//! ```
//!
//! Each move is tried on a copy, and kept if [`Rows`] says that a kernel can do it.

use std::collections::HashMap;

use wavefold_ir::nests::{Access, BufferKind, Cell, Graph, NestId, Nests, Node, NodeId, NodeKind, Source, Write};
use wavefold_ir::{Affine, Arena, Op, Verify};

use super::rows::{OCTET, Rows, Side, Work, arguments};

/// More would hold up the warps that feed the tensor cores, in each kernel that repeats the work.
const MOST_OPERATIONS: usize = 48;
const MOST_ROWS_READ: usize = 4;
/// Of a value and all that it is computed from.
const MOST_NODES: usize = 512;

/// With `sums`, it also takes in norms, for which a block needs whole rows.
pub(super) fn absorb(mut nests: Nests, sums: bool) -> Nests {
    for id in nests.nests.ids().filter(|&id| nests.nests[id].matrix_step().is_some()).collect::<Vec<_>>() {
        for position in 0..arguments(&nests.nests[id].cell).map_or(0, |all| all.len()) {
            nests = with_operand(&nests, id, position, sums).unwrap_or(nests);
        }
        for later in nests.nests.ids() {
            for write in (0..nests.nests[later].writes.len()).rev() {
                nests = with_write(&nests, id, later, write, sums).unwrap_or(nests);
            }
        }
    }
    nests.pruned().verified_after("absorb")
}

fn is_light(work: &Work, sub_steps: usize) -> bool {
    work.operations <= MOST_OPERATIONS && work.rows_read <= MOST_ROWS_READ * sub_steps
}

fn with_operand(nests: &Nests, id: NestId, position: usize, sums: bool) -> Option<Nests> {
    let (nest, step) = (&nests.nests[id], *nests.nests[id].matrix_step()?);
    let (operand, read) = arguments(&nest.cell)?[position];
    let width = Side::of(&step, operand)?.width(&step);
    nest.cell[read].source()?;
    let mut inliner = Inliner::new(nests, id, Cell::default(), width, sums);
    let root = inliner.copy(id, read, &Affine::identity(nest.axes.len()))?;
    let Inliner { mut nests, mut cell, largest_stored, .. } = inliner;
    let work = Rows { cell: &cell, width }.work(Rows { cell: &cell, width }.whole(root))?;
    // A nest that has to store as many numbers anyway may as well finish them.
    let gains = largest_stored < step.elements(operand) || work.operations == 0;
    (gains && is_light(&work, step.sub_steps)).then_some(())?;

    let mut new_ids = Arena::<NodeId, NodeId>::default();
    for (value, node) in nest.cell.iter() {
        let new_id = if value == read { root } else { cell.push(node.renumbered(|arg| new_ids[arg])) };
        new_ids.push(new_id);
    }
    let nest = &mut nests.nests[id];
    nest.cell = cell;
    nest.writes.iter_mut().for_each(|write| write.value = new_ids[write.value]);
    nest.update_carries();
    Some(nests)
}

/// Only an output's write moves. Whatever reads a temporary can do the work as it loads.
fn with_write(nests: &Nests, id: NestId, later: NestId, write: usize, sums: bool) -> Option<Nests> {
    let (nest, other, step) = (&nests.nests[id], &nests.nests[later], *nests.nests[id].matrix_step()?);
    let Write { value, target, only_at } = &other.writes[write];
    let is_output = matches!(nests.buffers[target.buffer].kind, BufferKind::Output(_));
    (is_output && only_at.is_empty() && other.matrix_step().is_none()).then_some(())?;
    let needed = other.needed([*value], |_| true);
    let (taken, result) = needed.iter().find_map(|&read| {
        let access = other.cell[read].source()?.as_access()?;
        Some((access, nest.writes.iter().find(|write| write.target.buffer == access.buffer)?.value))
    })?;
    (!nests.sides().separate(id, later)).then_some(())?;
    let point = taken.inverse(&nest.extents(), &other.extents())?;
    let width = Side::of_result(&nest.cell, result)?.width(&step);
    let mut inliner = Inliner::new(nests, id, nest.cell.clone(), width, sums);
    inliner.takes_results = true;
    let root = inliner.copy(later, *value, &point)?;
    let Inliner { nests: mut moved, cell, largest_stored, .. } = inliner;
    let (.., work) = Rows::of_stored(&cell, &step, root)?;
    (largest_stored == 0 && is_light(&work, step.sub_steps)).then_some(())?;

    // Nothing that it reads may have to wait for the matrix step.
    let (graph, writers) = (Graph::new(nests.nests.ids(), &nests.dependences()), nests.writers());
    let added = cell.values().skip(nest.cell.len()).filter_map(Node::source).flat_map(Source::accesses);
    let producers = Vec::from_iter(added.filter_map(|access| Some(writers[access.buffer]?.0)));
    producers.into_iter().all(|it| !graph.needs(it, id)).then_some(())?;

    let target = target.substitute(&|axis| point[axis].clone());
    moved.nests[later].writes.remove(write);
    moved.nests[id].cell = cell;
    moved.nests[id].writes.push(Write { value: root, target, only_at: Vec::new() });
    Some(moved)
}

/// Copies values of other nests into a cell for the matrix step's, and has their nests store what it cannot copy.
struct Inliner {
    nests: Nests,
    matrix: NestId,
    cell: Cell,
    width: usize,
    sums: bool,
    /// Whether the cell starts as the matrix step's own, so that its results need not be read.
    takes_results: bool,
    copies: HashMap<(NestId, NodeId, Vec<Affine>), NodeId>,
    /// The numbers of the largest value that was not stored before.
    largest_stored: usize,
}

impl Inliner {
    fn new(nests: &Nests, matrix: NestId, cell: Cell, width: usize, sums: bool) -> Self {
        let (nests, copies) = (nests.clone(), HashMap::new());
        Self { nests, matrix, cell, width, sums, takes_results: false, copies, largest_stored: 0 }
    }

    fn can_copy(&self, id: NestId, value: NodeId) -> bool {
        let (nest, node) = (&self.nests.nests[id], &self.nests.nests[id].cell[value]);
        let NodeKind::Op(op, args) = &node.kind else { return false };
        let argument_width = args.first().map_or(1, |&arg| nest.cell[arg].shape.width());
        // A recurrence's scalars are cheaper to store than what they are made of.
        let step = self.nests.nests[self.matrix].matrix_step().expect("it has one");
        let is_wide = node.shape.elements() >= OCTET * step.heads;
        Rows::may_have(self.width, op, argument_width)
            && (self.sums || !matches!(op, Op::Reduce(_)))
            && (is_wide || nest.carries.is_empty() || args.is_empty())
            && nest.matrix_step().is_none()
    }

    /// A value at a point of its nest, which is given in the axes of the matrix step's.
    fn copy(&mut self, id: NestId, value: NodeId, point: &[Affine]) -> Option<NodeId> {
        let key = (id, value, point.to_vec());
        if let Some(&known) = self.copies.get(&key) {
            return Some(known);
        }
        (self.copies.len() < MOST_NODES).then_some(())?;
        let (node, there) = (self.nests.nests[id].cell[value].clone(), |axis: usize| point[axis].clone());
        let copy = match &node.kind {
            NodeKind::Read(source) if self.nests.nests[id].carry(value).is_none() => {
                self.read(&node, source.substitute(&there))?
            }
            NodeKind::Op(op, args) if self.can_copy(id, value) => {
                let args = args.iter().map(|&arg| self.copy(id, arg, point)).collect::<Option<_>>()?;
                self.cell.push(Node { kind: NodeKind::Op(op.clone(), args), ..node.clone() })
            }
            _ => {
                let access = self.stored(id, value).substitute(&there);
                self.cell.push(Node { kind: NodeKind::Read(Source::At(access)), ..node })
            }
        };
        self.copies.insert(key, copy);
        Some(copy)
    }

    fn read(&mut self, node: &Node, source: Source) -> Option<NodeId> {
        if let Some(Access { buffer, index }) = source.as_access()
            && let Some((writer, value)) = self.nests.writers()[*buffer]
        {
            if writer == self.matrix && self.takes_results && *index == Affine::identity(index.len()) {
                return Some(value);
            }
            let is_plain_read = self.nests.nests[writer].cell[value].source().is_some() && self.nests.nests[writer].carries.is_empty();
            if self.can_copy(writer, value) || is_plain_read {
                return self.copy(writer, value, index);
            }
        }
        Some(self.cell.push(Node { kind: NodeKind::Read(source), ..node.clone() }))
    }

    fn stored(&mut self, id: NestId, value: NodeId) -> Access {
        let mut writes = self.nests.nests[id].writes.iter();
        if let Some(known) = writes.find(|it| it.value == value && self.nests.is_temporary(it.target.buffer)) {
            return known.target.clone();
        }
        let Nests { nests, buffers, .. } = &mut self.nests;
        self.largest_stored = self.largest_stored.max(nests[id].cell[value].shape.elements());
        nests[id].store(value, buffers)
    }
}
