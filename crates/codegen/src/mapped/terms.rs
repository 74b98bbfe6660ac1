//! The elements of a cell's values at symbolic indices, as a graph of single numbers.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use wavefold_ir::nests::{Nest, Node, NodeId};
use wavefold_ir::{Arena, Binary, DType, Layout, Number, Op, Reduction};

pub(crate) use super::index::TermId;
use super::index::{Atom, Index, Inside};

/// A thread spells out a reduction or a matmul with up to this many terms.
pub(super) const LONGEST_REDUCTION: usize = 16;
const LONGEST_MATMUL: usize = 27;
/// Tensor cores would mostly multiply zeros if a matrix had fewer numbers than this.
const SMALLEST_MATRIX: usize = 128;

/// Where an element of a view is found.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    Memory(NodeId, Index),
    Constant(Number),
    Choice(Inside, Box<[Place; 2]>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Term {
    Load(Place),
    /// An elementwise operation.
    Apply(Op, Vec<TermId>),
    Choice(Inside, [TermId; 2]),
    /// The index itself, in `I64`.
    Number(Index),
    /// An element of a matmul or a reduction that threads compute together.
    Total(Total),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Total {
    pub node: NodeId,
    pub index: Index,
}

/// How the elements of a matmul or a reduction are computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    /// Each by the thread that needs it.
    SpeltOut,
    /// Each by a team of threads.
    Team,
    TensorCores,
}

impl Form {
    /// With the number of its terms, if the value is a matmul, a reduction or a scatter.
    pub fn of(nest: &Nest, id: NodeId) -> Option<(Self, usize)> {
        let node = &nest.cell[id];
        let (terms, longest) = match node.op()? {
            Op::Reduce(_) | Op::Scatter { .. } => {
                (nest.cell[node.args()[0]].shape.width(), LONGEST_REDUCTION)
            }
            Op::MatMul => {
                let [blocks, depth, columns] = nest.cell[node.args()[1]].shape.as_matrix()?;
                let is_large = depth * columns >= SMALLEST_MATRIX && (columns > 1 || blocks == 1);
                if is_large && node.dtype == DType::F32 {
                    return Some((Self::TensorCores, depth));
                }
                (depth, LONGEST_MATMUL)
            }
            _ => return None,
        };
        Some((if terms <= longest { Self::SpeltOut } else { Self::Team }, terms))
    }
}

/// How the terms of an operation that has a [`Form`] are combined.
pub(crate) fn reduction(op: &Op) -> Reduction {
    if let Op::Reduce(how) | Op::Scatter { how, .. } = op { *how } else { Reduction::Sum }
}

/// Whether a value only takes elements of its arguments. Those of a gather's index aside.
pub(crate) fn is_view(node: &Node) -> bool {
    matches!(node.op(), Some(Op::Rearrange(_) | Op::Slice { .. } | Op::Concat | Op::Gather))
}

/// A term, with the value of the cell that it is an element of.
#[derive(Clone, Debug)]
pub(crate) struct Element {
    pub term: Term,
    pub node: NodeId,
}

/// Equal terms have one id, and each follows those that it needs.
#[derive(Clone)]
pub(crate) struct Terms {
    pub nest: Rc<Nest>,
    pub elements: Arena<TermId, Element>,
    undecided: Vec<(NodeId, Index)>,
    /// The computed values that are in memory, each with whether it lies there transposed.
    stored: BTreeMap<NodeId, bool>,
    /// Whether each value is in memory or constant, or a view of such values.
    has_place: Arena<NodeId, bool>,
    ids: HashMap<(Term, DType), TermId>,
    known: HashMap<(NodeId, Index, Vec<Inside>), TermId>,
}

impl Place {
    /// Its cases that are in memory.
    pub fn memories(&self) -> Vec<(NodeId, &Index)> {
        match self {
            Self::Memory(node, index) => vec![(*node, index)],
            Self::Constant(_) => Vec::new(),
            Self::Choice(_, sides) => sides.iter().flat_map(Self::memories).collect(),
        }
    }

    /// Itself where all conditions hold, and otherwise zero.
    pub fn guarded(self, guards: &[Inside], dtype: DType) -> Self {
        let zero = || Self::Constant(Number::of(0.0, dtype));
        guards.iter().rfold(self, |place, guard| Self::choice(guard.clone(), place, zero()))
    }

    fn choice(condition: Inside, yes: Self, no: Self) -> Self {
        if yes == no { yes } else { Self::Choice(condition, [yes, no].into()) }
    }
}

impl Term {
    /// The terms that it is computed from, apart from any in its indices.
    pub fn args(&self) -> &[TermId] {
        match self {
            Self::Apply(_, args) => args,
            Self::Choice(_, sides) => sides,
            Self::Load(_) | Self::Number(_) | Self::Total(_) => &[],
        }
    }
}

/// One part of a join that an index may lie in.
struct Part {
    node: NodeId,
    index: Index,
    condition: Option<Inside>,
}

impl Terms {
    pub fn new(nest: Rc<Nest>, stored: BTreeMap<NodeId, bool>) -> Self {
        let mut has_place = Arena::<NodeId, bool>::default();
        for (id, node) in nest.cell.iter() {
            let viewed = if node.op() == Some(&Op::Gather) { &node.args()[..1] } else { node.args() };
            let is_given = node.source().is_some() || matches!(node.op(), Some(Op::Constant(..)));
            has_place.push(
                is_given
                    || stored.contains_key(&id)
                    || is_view(node) && viewed.iter().all(|&it| has_place[it]),
            );
        }
        let (elements, ids, known) = Default::default();
        Self { nest, elements, undecided: Vec::new(), stored, has_place, ids, known }
    }

    /// Where a value that is in memory, or a view of some, has an element.
    pub fn place(&mut self, id: NodeId, index: &Index, guards: &[Inside]) -> Place {
        let nest = self.nest.clone();
        let node = &nest.cell[id];
        if let Some((arg, index)) = self.viewed(id, index) {
            return self.place(arg, &index, guards);
        }
        match (self.stored.get(&id), node.op()) {
            (Some(true), _) => Place::Memory(id, index.transposed(&node.shape)),
            (Some(false), _) | (_, None) => Place::Memory(id, index.clone()),
            (_, Some(&Op::Constant(number, _))) => Place::Constant(number),
            _ => {
                let parts = self.parts(id, index, guards);
                let last =
                    (node.op() == Some(&Op::Gather)).then(|| Place::Constant(Number::of(0.0, node.dtype)));
                let chain = parts.into_iter().rfold(last, |rest, part| {
                    let own = self.place(part.node, &part.index, &part.guards(guards));
                    Some(match part.condition.zip(rest) {
                        Some((condition, rest)) => Place::choice(condition, own, rest),
                        None => own,
                    })
                });
                chain.unwrap_or(Place::Constant(Number::of(0.0, node.dtype)))
            }
        }
    }

    /// An element of any value. It counts only where the `guards` hold, and loads nothing elsewhere.
    pub fn value(&mut self, id: NodeId, index: &Index, guards: &[Inside]) -> TermId {
        let key = (id, index.clone(), guards.to_vec());
        if let Some(&known) = self.known.get(&key) {
            return known;
        }
        let term = self.evaluate(id, index, guards);
        self.known.insert(key, term);
        term
    }

    /// The joins of computed parts that leave open which part an element of a value comes from, each with its column.
    pub fn undecided_in(&self, id: NodeId, index: &Index) -> Vec<(NodeId, Index)> {
        let mut fresh = Self::new(self.nest.clone(), self.stored.clone());
        fresh.value(id, index, &[]);
        fresh.undecided
    }

    pub fn is_stored(&self, id: NodeId) -> bool {
        self.stored.contains_key(&id)
    }

    /// One term of an element of a matmul or a reduction.
    pub fn summand(&mut self, id: NodeId, index: &Index, along: &Index, guards: &[Inside]) -> TermId {
        let nest = self.nest.clone();
        let (node, left) = (&nest.cell[id], nest.cell[id].args()[0]);
        if let Some(Op::Scatter { how, width }) = node.op() {
            let ((row, column), indices) = (index.divided(*width), node.args()[1]);
            let source = row * nest.cell[left].shape.width() + along.clone();
            let sides = vec![
                self.value(indices, &self.repeated(left, indices, &source), guards),
                self.add(indices, Term::Number(column)),
            ];
            let nothing = Place::Constant(Number { scalar: how.identity(node.dtype), dtype: node.dtype });
            let args = vec![
                self.add(id, Term::Apply(Op::Binary(Binary::Equal), sides)),
                self.value(left, &source, guards),
                self.add(id, Term::Load(nothing)),
            ];
            return self.add(id, Term::Apply(Op::Select, args));
        }
        let Some(&matrix) = node.args().get(1) else {
            return self.value(
                left,
                &(index.clone() * nest.cell[left].shape.width() + along.clone()),
                guards,
            );
        };
        let [blocks, depth, columns] = nest.cell[matrix].shape.as_matrix().expect("verified");
        let (row_and_block, column) = index.divided(columns);
        let block = row_and_block.divided(blocks).1;
        let factors = vec![
            self.value(left, &(row_and_block * depth + along.clone()), guards),
            self.value(matrix, &((block * depth + along.clone()) * columns + column), guards),
        ];
        self.add(id, Term::Apply(Op::Binary(Binary::Mul), factors))
    }

    /// The same element, in the first value that is no plain view.
    pub fn fully_viewed(&self, (id, index): (NodeId, Index)) -> (NodeId, Index) {
        self.viewed(id, &index).map_or((id, index), |inner| self.fully_viewed(inner))
    }

    /// The argument and its index, if the value is a plain view that is not in memory itself.
    fn viewed(&self, id: NodeId, index: &Index) -> Option<(NodeId, Index)> {
        let node = Some(&self.nest.cell[id]).filter(|_| !self.stored.contains_key(&id))?;
        let (&arg, op) = node.args().first().zip(node.op())?;
        match op {
            Op::Rearrange(layout) if layout.takes_same(&Layout::dense(&node.shape)) => {
                Some((arg, index.clone()))
            }
            Op::Rearrange(layout) => Some((arg, index.through(layout))),
            &Op::Slice { start, width } => {
                let dimensions = vec![(node.shape.rows(), self.nest.cell[arg].shape.width()), (width, 1)];
                Some((arg, index.through(&Layout { start, dimensions })))
            }
            _ => None,
        }
    }

    /// The terms that some need, themselves included, each with the terms that use it.
    pub fn users(&self, roots: impl IntoIterator<Item = TermId>) -> BTreeMap<TermId, Vec<Option<TermId>>> {
        let mut users = BTreeMap::<_, Vec<_>>::new();
        let mut waiting = Vec::from_iter(roots.into_iter().map(|root| (root, None)));
        while let Some((term, user)) = waiting.pop() {
            let known = users.entry(term).or_default();
            if known.is_empty() {
                waiting.extend(self.elements[term].term.args().iter().map(|&arg| (arg, Some(term))));
            }
            known.push(user);
        }
        users
    }

    fn evaluate(&mut self, id: NodeId, index: &Index, guards: &[Inside]) -> TermId {
        let nest = self.nest.clone();
        let node = &nest.cell[id];
        if let Some((arg, index)) = self.viewed(id, index) {
            return self.value(arg, &index, guards);
        }
        if self.has_place[id] {
            let place = self.place(id, index, guards);
            let place =
                if let Place::Constant(_) = place { place } else { place.guarded(guards, node.dtype) };
            return self.add(id, Term::Load(place));
        }
        match (node.op().expect("a read has a place"), Form::of(&nest, id)) {
            (op, Some((Form::SpeltOut, count))) => {
                let how = reduction(op);
                let terms =
                    Vec::from_iter((0..count as i64).map(|at| self.summand(id, index, &at.into(), guards)));
                let combine =
                    |sum, term| self.add(id, Term::Apply(Op::Binary(how.combine()), vec![sum, term]));
                terms.into_iter().reduce(combine).expect("a row has elements")
            }
            (_, Some(_)) => self.add(id, Term::Total(Total { node: id, index: index.clone() })),
            (Op::Columns(_), _) => self.add(id, Term::Number(index.clone())),
            (op @ (Op::Concat | Op::Gather), _) => {
                let parts = self.parts(id, index, guards);
                if *op == Op::Concat && parts.len() > 1 {
                    self.undecided.push((id, index.divided(node.shape.width()).1));
                }
                let zero = self.add(id, Term::Load(Place::Constant(Number::of(0.0, node.dtype))));
                let chain = parts.into_iter().rfold((*op == Op::Gather).then_some(zero), |rest, part| {
                    let own = self.value(part.node, &part.index, &part.guards(guards));
                    Some(match part.condition.zip(rest).filter(|(_, rest)| *rest != own) {
                        Some((condition, rest)) => self.add(id, Term::Choice(condition, [own, rest])),
                        None => own,
                    })
                });
                chain.unwrap_or(zero)
            }
            (op, _) => {
                let args =
                    node.args().iter().map(|&arg| self.value(arg, &self.repeated(id, arg, index), guards));
                let args = Vec::from_iter(args);
                match (op, &args[..]) {
                    (Op::Binary(Binary::Add), &[zero, other] | &[other, zero]) if self.is_zero(zero) => other,
                    _ => self.add(id, Term::Apply(op.clone(), args)),
                }
            }
        }
    }

    fn is_zero(&self, term: TermId) -> bool {
        matches!(self.elements[term].term, Term::Load(Place::Constant(number)) if number.get() == 0.0)
    }

    /// The element of an argument that may have fewer rows or columns than its user.
    fn repeated(&self, user: NodeId, arg: NodeId, index: &Index) -> Index {
        let [whole, own] = [user, arg].map(|id| &self.nest.cell[id].shape);
        if whole.elements() == own.elements() {
            return index.clone();
        }
        let (row, column) = index.divided(whole.width());
        (row.divided(own.rows()).1 * own.width() + column * i64::from(own.width() > 1)).merged()
    }

    /// Those that an element of a join or a gather may come from. Constants are last, so that margins share one case.
    fn parts(&mut self, id: NodeId, index: &Index, guards: &[Inside]) -> Vec<Part> {
        let nest = self.nest.clone();
        let (node, mut start) = (&nest.cell[id], 0);
        let (row, column) = index.divided(node.shape.width());
        if let (Some(Op::Gather), &[source, indices]) = (node.op(), node.args()) {
            let (shape, term) =
                (&nest.cell[source].shape, self.value(indices, &self.repeated(id, indices, index), guards));
            // Below two, it would count as a constant.
            let computed = Index::from(Atom::Computed { term, count: shape.width().max(2) as i64 });
            let inside = Inside { of: computed.into(), count: shape.width() as i64 };
            let index = row.divided(shape.rows()).1 * shape.width() + Atom::Within(inside.clone());
            return vec![Part { node: source, index, condition: Some(inside) }];
        }
        let parts = node.args().iter().filter_map(|&part| {
            let width = nest.cell[part].shape.width();
            start += width;
            let (condition, column) = column.inside(start - width, width)?;
            Some(Part { node: part, index: (row.clone() * width + column).merged(), condition })
        });
        let mut parts = Vec::from_iter(parts);
        parts.sort_by_key(|part| matches!(nest.cell[part.node].op(), Some(Op::Constant(..))));
        parts
    }

    fn add(&mut self, node: NodeId, term: Term) -> TermId {
        let Self { ids, elements, nest, .. } = self;
        *ids.entry((term.clone(), nest.cell[node].dtype))
            .or_insert_with(|| elements.push(Element { term, node }))
    }
}

impl Part {
    fn guards(&self, outer: &[Inside]) -> Vec<Inside> {
        outer.iter().chain(&self.condition).cloned().collect()
    }
}
