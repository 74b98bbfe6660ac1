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

use wavefold_ir::nests::{Access, Cell, Graph, NestId, Nests, Node, NodeId, NodeKind, Source, Write};
use wavefold_ir::{Affine, Arena, Op, Verify};

use super::rows::{OCTET, Rows, Side, Work, arguments};

/// More would hold up the warps that feed the tensor cores, in each kernel that repeats the work.
const MOST_OPERATIONS: usize = 48;
const MOST_ROWS_READ: usize = 4;
/// Of a value and all that it is computed from.
const MOST_NODES: usize = 512;

/// With `norms`, it also takes in reductions, for which a block needs whole rows.
pub(super) fn absorb(mut nests: Nests, norms: bool) -> Nests {
    let matrix_nests = |nests: &Nests| {
        Vec::from_iter(nests.nests.ids().filter(|&it| nests.nests[it].matrix_step().is_some()))
    };
    for id in matrix_nests(&nests) {
        for position in 0..arguments(&nests.nests[id].cell).map_or(0, |all| all.len()) {
            nests = with_operand(&nests, id, position, norms).unwrap_or(nests);
        }
    }
    nests = nests.pruned();
    // A backward pass comes first. What it computes again, the forward pass then need not save.
    for position in (0..matrix_nests(&nests).len()).rev() {
        let Some(&id) = matrix_nests(&nests).get(position) else { continue };
        for other in nests.nests.ids() {
            nests = with_writes(nests, id, other, norms);
        }
        nests = nests.pruned();
    }
    nests.verified_after("absorb")
}

fn is_light(work: &Work, sub_steps: usize) -> bool {
    work.operations <= MOST_OPERATIONS && work.rows_read <= MOST_ROWS_READ * sub_steps
}

fn with_operand(nests: &Nests, id: NestId, position: usize, norms: bool) -> Option<Nests> {
    let (nest, step) = (&nests.nests[id], *nests.nests[id].matrix_step()?);
    let (operand, read) = arguments(&nest.cell)?[position];
    let width = Side::of(&step, operand)?.width(&step);
    nest.cell[read].source()?;
    let mut inliner = Inliner::new(nests, id, Cell::default(), width, norms);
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

/// All the writes of another nest, so that it need not run. Failing that, the outputs that are made of results.
fn with_writes(mut nests: Nests, id: NestId, other: NestId, norms: bool) -> Nests {
    let writes = 0..nests.nests[other].writes.len();
    if nests.nests[other].matrix_step().is_some() || nests.nests[other].list_reduction().is_some() {
        return nests;
    }
    let mut all = None;
    let takes_all = writes.clone().rev().all(|write| {
        all = with_write(all.as_ref().unwrap_or(&nests), id, other, write, norms).map(|moved| moved.nests);
        all.is_some()
    });
    if let Some(all) = all.filter(|_| takes_all) {
        return all;
    }
    for write in writes.rev() {
        if let Some(moved) = with_write(&nests, id, other, write, norms).filter(|moved| moved.gains_alone) {
            nests = moved.nests;
        }
    }
    nests
}

struct Moved {
    nests: Nests,
    gains_alone: bool,
}

/// For a value that is made of the matrix step's results, or at least of something that it reads too: the width of its
/// rows, and the point of its nest in the axes of the matrix step's.
fn tie(nests: &Nests, id: NestId, other: NestId, value: NodeId) -> Option<(usize, Vec<Affine>)> {
    let (nest, other) = (&nests.nests[id], &nests.nests[other]);
    let step = nest.matrix_step()?;
    let results = nest
        .writes
        .iter()
        .filter_map(|write| Some((&write.target, Side::of_result(&nest.cell, write.value)?)));
    let reads = nest.sources().filter_map(|source| Some((source.as_access()?, Side::Values)));
    let needed = other.needed([value], |_| true);
    results.chain(reads).find_map(|(own, side)| {
        let mut taken = needed.iter().filter_map(|&read| other.cell[read].source()?.as_access());
        let lists = &nests.buffers[own.buffer].ty.lists;
        own.inverse(lists, &nest.extents())?;
        let point = taken.find(|it| it.buffer == own.buffer)?.inverse(lists, &other.extents())?;
        Some((
            side.width(step),
            point.iter().map(|it| it.substitute(&|level| own.index[level].clone())).collect(),
        ))
    })
}

fn with_write(nests: &Nests, id: NestId, other: NestId, write: usize, norms: bool) -> Option<Moved> {
    let (nest, step) = (&nests.nests[id], *nests.nests[id].matrix_step()?);
    let Write { value, target, only_at } = &nests.nests[other].writes[write];
    let (width, point) = tie(nests, id, other, *value).filter(|_| only_at.is_empty())?;
    let mut inliner = Inliner::new(nests, id, nest.cell.clone(), width, norms);
    inliner.takes_results = true;
    let root = inliner.copy(other, *value, &point)?;
    let Inliner { nests: mut moved, cell, largest_stored, .. } = inliner;
    let (.., work) = Rows::of_stored(&cell, &step, root)?;
    (largest_stored == 0 && is_light(&work, step.sub_steps) && !nests.sides().separate(id, other))
        .then_some(())?;

    // Nothing that it reads may have to wait for the matrix step, nor that for what it writes.
    let (graph, writers) = (Graph::new(nests.nests.ids(), &nests.dependences()), nests.writers());
    let added = cell.values().skip(nest.cell.len()).filter_map(Node::source).flat_map(Source::accesses);
    let producers = Vec::from_iter(added.filter_map(|access| Some(writers[access.buffer]?.0)));
    let is_output = !nests.is_temporary(target.buffer);
    let stays_apart = is_output || !graph.needs(id, other) && !producers.contains(&other);
    (stays_apart && producers.into_iter().all(|it| !graph.needs(it, id))).then_some(())?;

    moved.nests[other].writes.remove(write);
    moved.nests[id].cell = cell;
    let mut own = target.substitute(&|axis| point[axis].clone());
    if !is_output {
        // A temporary lies in the order of its nest's points, so its readers must now look elsewhere.
        let back = own.inverse(&nests.buffers[own.buffer].ty.lists, &nest.extents())?;
        moved.buffers[own.buffer].ty.lists = nest.extents();
        let moved_to = |access: &Access| match access.buffer == own.buffer {
            true => Access {
                index: back.iter().map(|it| it.substitute(&|at| access.index[at].clone())).collect(),
                ..*access
            },
            false => access.clone(),
        };
        for reader in moved.nests.values_mut() {
            reader.map_sources(|source| source.redirect(&mut |access| Source::At(moved_to(access))));
        }
        own.index = Affine::identity(back.len());
    }
    moved.nests[id].writes.push(Write { value: root, target: own, only_at: Vec::new() });
    Some(Moved { nests: moved, gains_alone: is_output && !work.results.is_empty() })
}

/// Copies values of other nests into a cell for the matrix step's, and has their nests store what it cannot copy.
struct Inliner {
    nests: Nests,
    matrix: NestId,
    cell: Cell,
    width: usize,
    norms: bool,
    /// Whether the cell starts as the matrix step's own, so that its results need not be read.
    takes_results: bool,
    copies: HashMap<(NestId, NodeId, Vec<Affine>), NodeId>,
    /// The numbers of the largest value that was not stored before.
    largest_stored: usize,
}

impl Inliner {
    fn new(nests: &Nests, matrix: NestId, cell: Cell, width: usize, norms: bool) -> Self {
        let (nests, copies) = (nests.clone(), HashMap::new());
        Self { nests, matrix, cell, width, norms, takes_results: false, copies, largest_stored: 0 }
    }

    fn can_copy(&self, id: NestId, value: NodeId) -> bool {
        let (nest, node) = (&self.nests.nests[id], &self.nests.nests[id].cell[value]);
        let NodeKind::Op(op, args) = &node.kind else { return false };
        let argument_width = args.first().map_or(1, |&arg| nest.cell[arg].shape.width());
        // A recurrence's scalars are cheaper to store than what they are made of.
        let step = self.nests.nests[self.matrix].matrix_step().expect("it has one");
        let is_wide = node.shape.elements() >= OCTET * step.heads;
        Rows::may_have(self.width, op, argument_width)
            && (self.norms || !matches!(op, Op::Reduce(_)))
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
                self.apply(op, args, &node)
            }
            _ => {
                let access = self.stored(id, value).substitute(&there);
                self.cell.push(Node { kind: NodeKind::Read(Source::At(access)), ..node })
            }
        };
        self.copies.insert(key, copy);
        Some(copy)
    }

    /// Two rearrangements become one, since only their outcome has to keep rows whole.
    fn apply(&mut self, op: &Op, args: Vec<NodeId>, like: &Node) -> NodeId {
        if let Op::Rearrange(outer) = op
            && let NodeKind::Op(Op::Rearrange(inner), earlier) = &self.cell[args[0]].kind
            && let Some(both) = outer.after(inner)
        {
            return self.apply(&Op::Rearrange(both), earlier.clone(), like);
        }
        self.cell.push(Node { kind: NodeKind::Op(op.clone(), args), ..like.clone() })
    }

    fn read(&mut self, node: &Node, source: Source) -> Option<NodeId> {
        if let Some(Access { buffer, index }) = source.as_access()
            && let Some((writer, value)) = self.nests.writers()[*buffer]
        {
            if writer == self.matrix && self.takes_results && *index == Affine::identity(index.len()) {
                return Some(value);
            }
            let is_plain_read = self.nests.nests[writer].cell[value].source().is_some()
                && self.nests.nests[writer].carries.is_empty();
            if self.can_copy(writer, value) || is_plain_read {
                return self.copy(writer, value, index);
            }
        }
        Some(self.cell.push(Node { kind: NodeKind::Read(source), ..node.clone() }))
    }

    fn stored(&mut self, id: NestId, value: NodeId) -> Access {
        let mut writes = self.nests.nests[id].writes.iter();
        if let Some(known) = writes.find(|it| it.value == value && self.nests.is_temporary(it.target.buffer))
        {
            return known.target.clone();
        }
        let Nests { nests, buffers, .. } = &mut self.nests;
        self.largest_stored = self.largest_stored.max(nests[id].cell[value].shape.elements());
        nests[id].store(value, buffers)
    }
}
