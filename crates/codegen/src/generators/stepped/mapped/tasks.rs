//! Groups the pieces of each level into tasks: sets that the same threads compute together.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use wavefold_ir::Op;
use wavefold_ir::nests::{BufferKind, Nest, NodeId};
use wavefold_ir::schedule::Member;

use super::levels::{Levels, unshaped};
use super::pieces::{Output, Piece, Target, loaded, totals};
use super::products::{self, Products};
use super::scatters::is_sorted;
use crate::context::{Context, points};
use crate::mapped::{Direction, Form, Index, Terms, padded_rows};
use crate::plan::Formula;

/// Of a block without matmuls.
pub(super) const THREADS: usize = 256;
/// The elements that each of its threads computes.
pub(super) const LANES: usize = 4;
/// A matmul or a reduction is stored whole, if its users would compute more than this many times its elements.
const MOST_REPETITION: f64 = 1.5;

/// One member of a wavefront.
pub(super) struct Cell {
    pub member: Member,
    pub nest: Rc<Nest>,
    /// The axes of the points that share their matrices, and the other free ones.
    pub rows: Vec<usize>,
    pub cells: Vec<usize>,
    /// Where later launches find each stored value.
    pub homes: BTreeMap<NodeId, Target>,
    pub tasks: Vec<Task>,
}

pub(super) struct Task {
    pub level: usize,
    pub terms: Rc<Terms>,
    pub outputs: Vec<Output>,
    pub kind: Kind,
}

pub(super) enum Kind {
    Elements,
    Teams(Teams),
    Products(Products),
}

/// Each element is a reduction by some threads.
#[derive(Clone, Copy)]
pub(super) struct Teams {
    pub terms: usize,
    pub threads: usize,
    /// The terms that a thread takes in each turn.
    pub lanes: usize,
    /// Whether a team's threads are neighbours, as they should be if its terms are.
    pub are_neighbours: bool,
    /// Whether it is a scatter, whose terms a table lists. `terms` is then their mean.
    pub is_listed: bool,
}

/// The matmuls and reductions that cannot be computed with their users.
pub(super) type Misfits = BTreeSet<NodeId>;

impl Cell {
    /// `nest` is the member's, [prepared](crate::mapped::prepared).
    pub fn new(context: &Context, member: &Member, nest: Rc<Nest>) -> Option<Self> {
        let nests = &context.schedule.nests;
        let (rows, cells) = member.rows_and_cells(nests);
        let (readers, mut written) = (nests.readers(), BTreeMap::<_, Vec<_>>::new());
        let (mut homes, mut apart) = (BTreeMap::new(), Misfits::new());
        for (index, write) in nest.writes.iter().enumerate() {
            let (buffer, value) = (write.target.buffer, unshaped(&nest, write.value));
            if matches!(nests.buffers[buffer].kind, BufferKind::Output(_)) || !readers[buffer].is_empty() {
                written.entry(value).or_default().push(Target::Write(index));
                if write.only_at.is_empty() && !nest.cell[value].args().is_empty() {
                    homes.entry(value).or_insert(Target::Write(index));
                }
            }
        }
        for (id, node) in nest.cell.iter() {
            if let Some(&Op::Check(fault)) = node.op() {
                written.entry(id).or_default().push(Target::Check(fault));
            }
        }
        loop {
            let levels = Levels::new(&nest, homes.keys().copied().collect(), &apart);
            let mut cell = Self {
                member: member.clone(),
                nest: nest.clone(),
                rows: rows.clone(),
                cells: cells.clone(),
                homes: homes.clone(),
                tasks: Vec::new(),
            };
            let misfits = cell.add_tasks(context, &levels, written.clone());
            if misfits.is_empty() {
                return Some(cell);
            }
            (!misfits.is_subset(&apart)).then(|| apart.extend(misfits))?;
        }
    }

    /// The points of a hyperplane.
    pub fn points(&self, context: &Context) -> [usize; 2] {
        [&self.rows, &self.cells]
            .map(|axes| points(axes.iter().map(|&axis| &self.nest.axes[axis].extent), &context.sizes))
    }

    pub fn blocks_per_cell(&self, task: &Task) -> Formula {
        let points = Formula::product(self.rows.iter().map(|&axis| self.nest.axes[axis].extent));
        match &task.kind {
            Kind::Products(products) => products.blocks(&points, products.shape()),
            _ => (points * task.rows()[1]).div_ceil(task.height()),
        }
    }

    fn add_tasks(
        &mut self,
        context: &Context,
        levels: &Levels,
        mut roots: BTreeMap<NodeId, Vec<Target>>,
    ) -> Misfits {
        for &node in &levels.stored {
            self.homes.entry(node).or_insert_with(|| {
                let target = Target::Scratch { is_transposed: levels.is_across(node) };
                roots.entry(node).or_default().push(target);
                target
            });
        }
        let mut misfits = Misfits::new();
        for level in BTreeSet::from_iter(roots.keys().map(|&node| levels.level(node))) {
            let earlier = self.homes.iter().filter(|(node, _)| levels.level(**node) < level);
            let stored =
                earlier.map(|(&node, &home)| (node, home == Target::Scratch { is_transposed: true }));
            let mut terms = Terms::new(self.nest.clone(), stored.collect());
            let own = roots.iter().filter(|(node, _)| levels.level(**node) == level);
            let pieces = Vec::from_iter(
                own.flat_map(|(&node, targets)| Piece::all(&mut terms, node, targets.clone())),
            );
            let groups = self.group(context, &mut terms, pieces, &mut misfits);
            let terms = Rc::new(terms);
            self.tasks.extend(groups.into_iter().map(|(outputs, kind)| Task {
                level,
                terms: terms.clone(),
                outputs,
                kind,
            }));
        }
        let mut computed = BTreeMap::<NodeId, usize>::new();
        for task in &self.tasks {
            totals(&task.terms, &task.outputs)
                .iter()
                .for_each(|(_, total)| *computed.entry(total.node).or_default() += task.elements());
        }
        computed.retain(|&node, count| {
            *count as f64 > MOST_REPETITION * self.nest.cell[node].shape.elements() as f64
        });
        misfits.into_iter().chain(computed.into_keys()).collect()
    }

    fn group(
        &self,
        context: &Context,
        terms: &mut Terms,
        pieces: Vec<Piece>,
        misfits: &mut Misfits,
    ) -> Vec<(Vec<Output>, Kind)> {
        let (mut multiplied, mut others) = (Vec::new(), BTreeMap::<_, Vec<Output>>::new());
        for piece in pieces {
            let output = piece.at(terms, piece.variable());
            let needed = totals(terms, std::slice::from_ref(&output));
            let nodes = needed.iter().map(|(_, total)| total.node);
            // Its terms differ from column to column, so it has its loop to itself.
            let sorted = needed
                .iter()
                .find(|(_, total)| is_sorted(context, &self.nest, total.node))
                .map(|(term, _)| *term);
            let (matmuls, reductions): (Vec<_>, Vec<_>) =
                nodes.partition(|&node| matches!(Form::of(&self.nest, node), Some((Form::TensorCores, _))));
            let lengths = BTreeSet::from_iter(
                reductions.iter().filter_map(|&node| Some(Form::of(&self.nest, node)?.1)),
            );
            if lengths.len() + usize::from(!matmuls.is_empty()) > 1 || sorted.is_some() && needed.len() > 1 {
                misfits.extend(reductions);
            } else if matmuls.is_empty() {
                others.entry((lengths.first().copied(), piece.count(), sorted)).or_default().push(output);
            } else {
                multiplied.push(output);
            }
        }
        let mut multiplied = products::group(terms, multiplied, misfits);
        // What would be the only reason for a second launch rather joins the epilogue of a matmul.
        let host = |count: usize| {
            multiplied.iter().position(|(outputs, _)| {
                outputs[0].piece.count() == count && outputs.iter().all(|it| it.piece.count() >= count)
            })
        };
        let hosts = others.keys().map(|&(length, count, _)| host(count).filter(|_| length.is_none()));
        if let Some(hosts) = hosts.collect::<Option<Vec<_>>>() {
            for (riders, host) in std::mem::take(&mut others).into_values().zip(hosts) {
                let element = multiplied[host].0[0].element.clone();
                multiplied[host].0.extend(riders.iter().map(|rider| rider.piece.at(terms, element.clone())));
            }
        }
        let others = others.into_iter().map(|((length, ..), outputs)| {
            let kind = length
                .map_or(Kind::Elements, |length| Kind::Teams(self.teams(context, terms, &outputs, length)));
            (outputs, kind)
        });
        multiplied
            .into_iter()
            .map(|(outputs, products)| (outputs, Kind::Products(products)))
            .chain(others)
            .collect()
    }

    /// Teams grow until they fill the GPU.
    fn teams(&self, context: &Context, terms: &mut Terms, outputs: &[Output], length: usize) -> Teams {
        const FULL_THREADS_PER_SM: usize = 1024;
        let (element, along) = (outputs[0].piece.variable(), Index::variable("term", length));
        let total = totals(terms, outputs)[0].1.clone();
        let is_listed = is_sorted(context, &self.nest, total.node);
        let length =
            if is_listed { length.div_ceil(self.nest.cell[total.node].shape.width()) } else { length };
        let summand = terms.summand(total.node, &total.index, &along, &[]);
        let are_neighbours =
            !is_listed && Direction::of(loaded(terms, [summand]), &element, &along) == Direction::Channels;
        let results = self.points(context).into_iter().fold(outputs[0].piece.count(), usize::saturating_mul);
        let wanted =
            (FULL_THREADS_PER_SM * context.request.target.sm_count).div_ceil(results).next_power_of_two();
        // Neighbouring threads should take at least a sector of memory.
        let (fewest, most) = if are_neighbours { (32, THREADS) } else { (1, THREADS / 8) };
        let threads = wanted.clamp(fewest, most).min(length.div_ceil(LANES).next_power_of_two());
        let lanes = if is_listed { 1 } else { length.div_ceil(threads).min(2 * LANES) };
        Teams { terms: length, threads, lanes, are_neighbours, is_listed }
    }
}

impl Task {
    /// How many times, at each point, its threads compute all its outputs.
    pub fn elements(&self) -> usize {
        match &self.kind {
            Kind::Products(products) => products.elements(),
            _ => self.outputs[0].piece.count(),
        }
    }

    /// The elements of a block without matmuls.
    pub fn height(&self) -> usize {
        if let Kind::Teams(teams) = self.kind { THREADS / teams.threads } else { THREADS * LANES }
    }

    /// Those of a point, and the room that they take among the blocks.
    pub fn rows(&self) -> [usize; 2] {
        [self.elements(), padded_rows(self.elements(), self.height())]
    }

    /// At least as many as the parameters that it adds to a kernel.
    pub fn parameters(&self) -> usize {
        const INTEGERS: usize = 3;
        let nest = &self.terms.nest;
        let mut needed = BTreeSet::from_iter(self.outputs.iter().map(|output| output.piece.node));
        let mut count = INTEGERS
            + usize::from(matches!(self.kind, Kind::Teams(_)))
            + self.outputs.iter().map(|output| output.piece.targets.len()).sum::<usize>();
        while let Some(id) = needed.pop_last() {
            match nest.cell[id].source() {
                Some(source) => count += source.accesses().count(),
                None if self.terms.is_stored(id) => count += 1,
                None => needed.extend(nest.cell[id].args()),
            }
        }
        count
    }
}

impl Teams {
    pub fn turns(self) -> usize {
        self.terms.div_ceil(self.threads * self.lanes)
    }
}
