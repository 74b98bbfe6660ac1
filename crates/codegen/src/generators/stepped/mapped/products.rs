//! Finds, for the pieces that follow from matmuls, a numbering of their elements by the rows and columns of those.
//!
//! Each digit of an element's number must move only the rows of its matmuls, only their columns, or only their diagonal
//! blocks. The digits of the columns count *units*. The columns that one unit needs are its *gates*.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use wavefold_ir::nests::{Nest, NodeId};
use wavefold_ir::{Binary, Op};

use super::pieces::{Output, totals};
use super::tasks::Misfits;
use super::tiling::Shape;
use crate::mapped::{Index, Term, TermId, Terms, Total};
use crate::plan::Formula;

/// The variables of a task with matmuls.
pub(super) const ROW: &str = "row";
pub(super) const BLOCK: &str = "block";
pub(super) const UNIT: &str = "unit";
/// A tile has at least this many units, and a thread has registers for the sums of so many gates of them.
pub(super) const FEWEST_UNITS: usize = 8;
const MOST_GATES: usize = 16;

/// The matmuls of a task.
pub(super) struct Products {
    /// At each point.
    pub rows: usize,
    pub blocks: usize,
    pub units: usize,
    /// The matmuls that share each set of sums, since only their total is used.
    pub sums: Vec<Vec<Matmul>>,
    pub shape: Option<Shape>,
}

/// Some columns of one matmul.
#[derive(Clone)]
pub(super) struct Matmul {
    pub node: NodeId,
    pub row: Index,
    pub block: Index,
    /// The column of a unit, less that of its gate.
    pub column: Index,
    pub gates: Vec<Gate>,
}

#[derive(Clone, Copy)]
pub(super) struct Gate {
    pub first_column: i64,
    pub term: TermId,
}

/// The outputs of one piece or of several, in terms of these many rows, blocks and units.
struct Numbered {
    counts: [usize; 3],
    outputs: Vec<Output>,
}

/// The row, the block and the column of an element of a matmul.
fn coordinates(nest: &Nest, total: &Total) -> [Index; 3] {
    let [blocks, _, columns] =
        nest.cell[nest.cell[total.node].args()[1]].shape.as_matrix().expect("verified");
    let (rest, column) = total.index.divided(columns);
    let (row, block) = rest.divided(blocks);
    [row, block, column].map(Index::merged)
}

pub(super) fn group(
    terms: &mut Terms,
    outputs: Vec<Output>,
    misfits: &mut Misfits,
) -> Vec<(Vec<Output>, Products)> {
    let mut pieces = Vec::new();
    for output in outputs {
        match Numbered::new(terms, &output).filter(|it| it.gates(terms) <= MOST_GATES) {
            Some(piece) => pieces.push(piece),
            None => misfits.extend(totals(terms, &[output]).iter().map(|(_, total)| total.node)),
        }
    }
    pieces.sort_by_key(|piece| (piece.counts[2], Reverse(piece.gates(terms))));
    let mut groups: Vec<Numbered> = Vec::new();
    for piece in pieces {
        match groups.iter().enumerate().find_map(|(at, group)| Some((at, group.joined(terms, &piece)?))) {
            Some((at, both)) => groups[at] = both,
            None => groups.push(piece),
        }
    }
    let each = groups.into_iter().map(|group| {
        let ([rows, blocks, units], sums) = (group.counts, group.sums(terms));
        (group.outputs, Products { rows, blocks, units, sums, shape: None })
    });
    each.collect()
}

impl Numbered {
    fn new(terms: &mut Terms, output: &Output) -> Option<Self> {
        let (variable, count) = (output.piece.variable(), output.piece.count() as i64);
        let needed = totals(terms, std::slice::from_ref(output));
        let all = Vec::from_iter(needed.iter().map(|(_, total)| coordinates(&terms.nest, total)));
        // For rows, blocks and columns: from which unit to which each digit that they depend on reaches.
        let reaches = [0, 1, 2].map(|class| {
            let atoms = all.iter().flat_map(|coordinates| coordinates[class].atoms());
            let digits = atoms.filter_map(|atom| Some((atom.unit_in(&variable)?, atom.count())));
            // The variable stands by itself only if no digit is made from it.
            let bare = all.iter().any(|coordinates| coordinates[class].has_whole(&variable));
            Vec::from_iter(
                digits
                    .filter(|&digit| bare || digit != (1, count))
                    .map(|(unit, own)| unit..count.min(unit * own)),
            )
        });
        let ends = reaches.iter().flatten().flat_map(|reach| [reach.start, reach.end]);
        let cuts = Vec::from_iter(BTreeSet::from_iter(ends.chain([1, count])));
        let mut digits = [const { Vec::new() }; 3];
        for pair in cuts.windows(2) {
            let classes = (0..3).filter(|&class| reaches[class].iter().any(|reach| reach.contains(&pair[0])));
            let ([class], 0) = (&Vec::from_iter(classes)[..], pair[1] % pair[0]) else { return None };
            digits[*class].push((pair[0], (pair[1] / pair[0]) as usize));
        }
        let (mut element, mut counts) = (Index::default(), [1; 3]);
        for (class, name) in [ROW, BLOCK, UNIT].into_iter().enumerate() {
            // In the order of the first matmul's own.
            digits[class].sort_by_key(|&(unit, _)| all[0][class].at(&|_| unit));
            counts[class] = digits[class].iter().map(|(_, count)| count).product();
            let mut rest = Index::variable(name, counts[class]);
            for &(unit, count) in &digits[class] {
                let digit;
                (rest, digit) = rest.divided(count);
                element = element + digit * unit;
            }
        }
        Some(Self { counts, outputs: vec![output.piece.at(terms, element.merged())] })
    }

    /// With another's outputs, if they share an operand. Units beyond its own become further gates.
    fn joined(&self, terms: &mut Terms, other: &Self) -> Option<Self> {
        let (units, parts) = (self.counts[2], other.counts[2] / self.counts[2]);
        let can_cut = parts == 1 || units >= FEWEST_UNITS && parts <= MOST_GATES;
        (self.counts[..2] == other.counts[..2] && parts * units == other.counts[2] && can_cut)
            .then_some(())?;
        let theirs = other.matmuls(terms);
        self.matmuls(terms).iter().any(|own| theirs.iter().any(|it| it.has_operand_of(own))).then_some(())?;
        let mut outputs = self.outputs.clone();
        for (output, part) in
            other.outputs.iter().flat_map(|output| (0..parts).map(move |part| (output, part)))
        {
            let unit = Index::variable(UNIT, units) + (part * units) as i64;
            outputs.push(
                output
                    .piece
                    .at(terms, output.element.substituted(&|name| (name == UNIT).then(|| unit.clone()))),
            );
        }
        Some(Self { counts: self.counts, outputs }).filter(|both| both.gates(terms) <= MOST_GATES)
    }

    fn gates(&self, terms: &Terms) -> usize {
        self.sums(terms).iter().map(|matmuls| matmuls[0].gates.len()).sum()
    }

    fn matmuls(&self, terms: &Terms) -> Vec<Matmul> {
        let mut gates = BTreeMap::<_, Vec<Gate>>::new();
        for (term, total) in totals(terms, &self.outputs) {
            let [row, block, column] = coordinates(&terms.nest, total);
            gates
                .entry((total.node, row, block, column.without_offset()))
                .or_default()
                .push(Gate { first_column: column.offset, term });
        }
        let matmuls = gates.into_iter().map(|((node, row, block, column), mut gates)| {
            gates.sort_by_key(|gate| gate.first_column);
            Matmul { node, row, block, column, gates }
        });
        matmuls.collect()
    }

    /// A matmul adds to the sums of another if nothing uses a gate of either before the two have been added.
    fn sums(&self, terms: &Terms) -> Vec<Vec<Matmul>> {
        let users = terms.users(self.outputs.iter().map(|output| output.value));
        let only_sum = |term: &TermId| match users[term][..] {
            [Some(user)] if matches!(terms.elements[user].term, Term::Apply(Op::Binary(Binary::Add), _)) => {
                Some(user)
            }
            _ => None,
        };
        let last_sum = |gate: &Gate| std::iter::successors(Some(gate.term), only_sum).last();
        let mut sums: Vec<Vec<Matmul>> = Vec::new();
        for matmul in self.matmuls(terms) {
            let in_order_of = |first: &Matmul| {
                let partners = first
                    .gates
                    .iter()
                    .map(|gate| matmul.gates.iter().copied().find(|own| last_sum(own) == last_sum(gate)));
                let gates = partners.collect::<Option<Vec<_>>>()?;
                let distinct = BTreeSet::from_iter(gates.iter().map(|gate| gate.term)).len();
                (distinct == gates.len() && distinct == matmul.gates.len()).then_some(gates)
            };
            match sums.iter().enumerate().find_map(|(at, shared)| Some((at, in_order_of(&shared[0])?))) {
                Some((at, gates)) => sums[at].push(Matmul { gates, ..matmul }),
                None => sums.push(vec![matmul]),
            }
        }
        sums
    }
}

impl Matmul {
    fn has_operand_of(&self, other: &Self) -> bool {
        (self.node, &self.row, &self.block) == (other.node, &other.row, &other.block)
    }

    /// The length of its sums.
    pub fn depth(&self, nest: &Nest) -> usize {
        self.dimensions(nest)[1]
    }

    /// An element of its left operand, for the task's row and block.
    pub fn left(&self, nest: &Nest, [row, block]: [&Index; 2], along: &Index) -> (NodeId, Index) {
        let [blocks, depth, _] = self.dimensions(nest);
        let first = with(&self.row, ROW, row) * blocks + with(&self.block, BLOCK, block);
        (nest.cell[self.node].args()[0], (first * depth + along.clone()).merged())
    }

    /// An element of its matrix, for the task's block, gate and unit.
    pub fn right(&self, nest: &Nest, [block, gate, unit]: [&Index; 3], along: &Index) -> (NodeId, Index) {
        let [_, depth, columns] = self.dimensions(nest);
        let column = with(&self.column, UNIT, unit)
            + gate.entry(&Vec::from_iter(self.gates.iter().map(|gate| gate.first_column)));
        (
            nest.cell[self.node].args()[1],
            ((with(&self.block, BLOCK, block) * depth + along.clone()) * columns + column).merged(),
        )
    }

    fn dimensions(&self, nest: &Nest) -> [usize; 3] {
        nest.cell[nest.cell[self.node].args()[1]].shape.as_matrix().expect("verified")
    }
}

fn with(index: &Index, variable: &str, value: &Index) -> Index {
    index.substituted(&|name| (name == variable).then(|| value.clone()))
}

impl Products {
    pub fn elements(&self) -> usize {
        self.rows * self.blocks * self.units
    }

    /// Its variables for a row, a block and a unit.
    pub fn variables(&self) -> [Index; 3] {
        [(ROW, self.rows), (BLOCK, self.blocks), (UNIT, self.units)]
            .map(|(name, count)| Index::variable(name, count))
    }

    pub fn shape(&self) -> &Shape {
        self.shape.as_ref().expect("a division has chosen all its tiles")
    }

    /// Those of the GPU, for so many points.
    pub fn blocks(&self, points: &Formula, shape: &Shape) -> Formula {
        (points * shape.padded_rows).div_ceil(shape.rows()) * (self.blocks * self.units.div_ceil(shape.units))
    }
}
