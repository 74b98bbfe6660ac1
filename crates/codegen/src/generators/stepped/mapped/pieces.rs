//! Cuts what a launch stores into pieces, each of which comes from one part of every computed join.
//!
//! The gradient of a convolutional LSTM's gates is a sum of four joins with zeros. Its four pieces have one formula each, and one thread
//! computes all four for its unit.

use std::rc::Rc;

use wavefold_ir::nests::NodeId;
use wavefold_ir::program::FaultId;
use wavefold_ir::{Layout, Shape};

use crate::mapped::{Index, Term, TermId, Terms, Total};

/// The variable that counts the elements of a piece.
pub(super) const ELEMENT: &str = "element";
/// With more, the threads rather choose among the parts.
const MOST_PIECES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Target {
    /// This one of the nest's writes.
    Write(usize),
    /// Memory of the value's own, in which it may lie transposed.
    Scratch { is_transposed: bool },
    /// Nowhere, but a 0 raises this fault.
    Check(FaultId),
}

/// Some elements of a value, and where they go.
#[derive(Clone, Debug)]
pub(super) struct Piece {
    pub node: NodeId,
    pub targets: Rc<[Target]>,
    /// Where they lie in the value.
    layout: Layout,
}

/// The element of a piece that a thread computes.
#[derive(Clone, Debug)]
pub(super) struct Output {
    pub piece: Piece,
    /// Its number in the piece, and its index in the value.
    pub element: Index,
    pub index: Index,
    pub value: TermId,
}

impl Piece {
    /// All the pieces of a value.
    pub fn all(terms: &mut Terms, node: NodeId, targets: Vec<Target>) -> Vec<Self> {
        let shape = &terms.nest.cell[node].shape;
        let layout = match targets.contains(&Target::Scratch { is_transposed: true }) {
            true => Layout { start: 0, dimensions: vec![(shape.width(), 1), (shape.rows(), shape.width())] },
            false => Layout::dense(&Shape(vec![shape.elements()])),
        };
        let whole = Self { node, targets: targets.into(), layout };
        let (mut waiting, mut pieces) = (vec![whole.clone()], Vec::new());
        while let Some(piece) = waiting.pop() {
            match piece.halves(terms) {
                Some([first, second]) => waiting.extend([second, first]),
                None => pieces.push(piece),
            }
            if pieces.len() + waiting.len() > MOST_PIECES {
                return vec![whole];
            }
        }
        pieces
    }

    pub fn count(&self) -> usize {
        self.layout.shape().elements()
    }

    pub fn variable(&self) -> Index {
        Index::variable(ELEMENT, self.count())
    }

    pub fn at(&self, terms: &mut Terms, element: Index) -> Output {
        let index = element.through(&self.layout);
        Output { piece: self.clone(), value: terms.value(self.node, &index, &[]), element, index }
    }

    /// Its elements before and from where some join passes to its next part.
    fn halves(&self, terms: &mut Terms) -> Option<[Self; 2]> {
        let (index, variable) = (self.variable().through(&self.layout), self.variable());
        terms.undecided_in(self.node, &index).into_iter().find_map(|(join, column)| {
            let (atom, &factor) = column.terms.iter().max_by_key(|(_, factor)| **factor)?;
            let (unit, count) = (atom.unit_in(&variable)? as usize, atom.count() as usize);
            let widths =
                terms.nest.cell[join].args().iter().map(|&part| terms.nest.cell[part].shape.width() as i64);
            let ends = widths.scan(-column.offset, |end, width| {
                *end += width;
                Some(*end)
            });
            let cut = ends
                .filter(|end| end % factor == 0)
                .map(|end| end / factor)
                .find(|cut| (1..count as i64).contains(cut))?;
            let (layout, dimension) = self.with_digit(unit, count)?;
            Some(
                [0..cut as usize, cut as usize..count]
                    .map(|kept| Self { layout: layout.clone().narrowed(dimension, kept), ..self.clone() }),
            )
        })
    }

    /// Its layout with a dimension for one digit of its elements' numbers, and which dimension that is.
    fn with_digit(&self, unit: usize, count: usize) -> Option<(Layout, usize)> {
        let dense = Layout::dense(&self.layout.shape()).dimensions;
        let at = dense.iter().position(|&(length, own)| {
            unit.is_multiple_of(own) && (length * own).is_multiple_of(unit * count)
        })?;
        let (mut layout, inner) = (self.layout.clone(), unit / dense[at].1);
        let (length, stride) = layout.dimensions[at];
        layout.dimensions.splice(
            at..=at,
            [(length / inner / count, stride * inner * count), (count, stride * inner), (inner, stride)],
        );
        Some((layout, at + 1))
    }
}

impl Output {
    /// Where it lies in a target.
    pub fn position(&self, terms: &Terms, target: Target) -> Index {
        match target {
            Target::Scratch { is_transposed: true } => {
                self.index.transposed(&terms.nest.cell[self.piece.node].shape)
            }
            _ => self.index.clone(),
        }
    }
}

/// The elements of matmuls and reductions that some outputs need.
pub(super) fn totals<'t>(terms: &'t Terms, outputs: &[Output]) -> Vec<(TermId, &'t Total)> {
    let needed = terms.users(outputs.iter().map(|output| output.value)).into_keys();
    needed
        .filter_map(
            |id| if let Term::Total(total) = &terms.elements[id].term { Some((id, total)) } else { None },
        )
        .collect()
}

/// The indices at which some terms load.
pub(super) fn loaded(terms: &Terms, roots: impl IntoIterator<Item = TermId>) -> Vec<&Index> {
    let places = terms
        .users(roots)
        .into_keys()
        .filter_map(|id| if let Term::Load(place) = &terms.elements[id].term { Some(place) } else { None });
    places.flat_map(|place| place.memories()).map(|(_, index)| index).collect()
}
