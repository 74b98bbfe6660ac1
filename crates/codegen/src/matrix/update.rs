//! The part of a step that updates or reads the state, in index notation.
//!
//! It ends at the first small values that are read off the state. It begins with the factors of what meets the state,
//! so that `beta * k` and `k` are seen to lie along each other.

use std::collections::{BTreeSet, HashMap};

use wavefold_ir::nests::{Access, BufferId, Cell, NestId, Node, NodeId, NodeKind, Source};
use wavefold_ir::program::{Statement, ValueId};
use wavefold_ir::schedule::Member;
use wavefold_ir::{Binary, DType, Id, Op, Reduction, Type, Unary};

use super::editor::Editor;
use crate::tile::{Axis, Body, Operation, Origin, State, Step, Store, Target, Tile, elements};

/// Of keys and of values. Tensor cores gain nothing on fewer, and more do not fit a warp's registers.
pub(super) const SIDES: std::ops::RangeInclusive<usize> = 16..=256;
/// The most values for which the kernels are at their best.
const MANY_VALUES: usize = 128;

pub(super) struct Update {
    /// Each load's buffer has the number of the value that it stands for.
    pub body: Body,
    /// The values that the rest of the step uses, which are the body's stores.
    pub wanted: Vec<ValueId>,
    /// Those of the state, in the order in which it lies.
    pub axes: Vec<Axis>,
}

/// What the state's axes are. Each list is in the state's order.
pub(super) struct Roles {
    pub heads: Vec<Axis>,
    pub keys: Vec<Axis>,
    pub values: Vec<Axis>,
}

pub(super) fn may_be_matrix(ty: &Type) -> bool {
    ty.dtype.computed_as() == DType::F32 && ty.shape.elements() >= SIDES.start() * SIDES.start()
}

/// The value that a load stands for.
pub(super) fn loaded_value(origin: &Origin) -> Option<ValueId> {
    let Origin::Source(source) = origin else { return None };
    Some(ValueId::new(source.as_access()?.buffer.index()))
}

fn stand_in(value: ValueId) -> Access {
    Access { buffer: BufferId::new(value.index()), index: Vec::new() }
}

impl Update {
    /// None if something is done to the state that is not linear.
    pub fn new(editor: &Editor) -> Option<Self> {
        let state = editor.state;
        let mut excerpt = Excerpt {
            editor,
            inside: values_inside(editor),
            affected: editor.followers(&editor.affected_carries()),
            cell: Cell::default(),
            nodes: HashMap::new(),
        };
        let outside = &editor.needed(&editor.effects(), None) - &excerpt.inside;
        let uses = outside.into_iter().filter_map(|value| editor.definition(value)).flat_map(Statement::uses);
        let used = BTreeSet::from_iter(uses.chain(editor.effects()));
        let wanted = Vec::from_iter(used.intersection(&excerpt.inside).copied());

        let (read, next) = (excerpt.node(state.current)?, excerpt.node(state.next)?);
        let stores = wanted.iter().map(|&value| {
            let target = Target::Buffer { access: stand_in(value), only_at: Vec::new() };
            Some(Store { value: excerpt.node(value)?, target, is_final: false })
        });
        let stores = stores.collect::<Option<_>>()?;
        let initial = Origin::Source(Source::At(stand_in(state.initial)));
        let member =
            Member { nest: NestId::new(0), bound: Vec::new(), normal: vec![1], offset: 0, sweep: Some(0) };
        let step = Step {
            member,
            cell: excerpt.cell,
            states: vec![State { read, next, initial }],
            stores,
            is_backward: false,
        };
        let body = Tile::new(step).ok()?.body;
        let axes = body.values.values().find(|it| matches!(it.op, Operation::State(_)))?.axes.clone();
        Some(Self { body, wanted, axes })
    }

    /// The ways to see the state that are worth a try, the best first.
    ///
    /// The keys are what is summed over, or any axis if no step reads the state. An axis that no key differs by may be
    /// one of the values', or that of heads which share their keys.
    pub fn roles(&self) -> Vec<Roles> {
        let follows = self.body.downstream_of(|it| matches!(it.op, Operation::State(_)));
        let reading = (self.body.values.values())
            .find(|it| matches!(it.op, Operation::Reduce(_)) && it.arguments().any(|arg| follows[arg]));
        let choices = match reading {
            Some(reading) => vec![reading.mixed_axes()],
            None => self.axes.iter().map(|&axis| vec![axis]).collect(),
        };
        let fits = |it: &Roles| SIDES.contains(&elements(&it.keys)) && SIDES.contains(&elements(&it.values));
        let mut roles = Vec::from_iter(choices.iter().flat_map(|keys| self.roles_beside(keys)).filter(fits));
        roles.sort_by_key(|it| (elements(&it.values) > MANY_VALUES, elements(&it.heads)));
        roles
    }

    /// Every way to divide the other axes between heads and values.
    fn roles_beside(&self, keys: &[Axis]) -> Vec<Roles> {
        let (keys, others): (Vec<_>, Vec<_>) = self.axes.iter().partition(|axis| keys.contains(axis));
        let subsets = (1..1usize << others.len().min(6)).map(|chosen| {
            let is_value = |axis: &&Axis| {
                others.iter().rev().position(|it| it == *axis).is_some_and(|at| chosen >> at & 1 == 1)
            };
            let (values, heads) = others.iter().partition(is_value);
            Roles { heads, keys: keys.clone(), values }
        });
        subsets.collect()
    }
}

/// The values that follow from the state, and that either become the next one or are made of a whole matrix.
fn values_inside(editor: &Editor) -> BTreeSet<ValueId> {
    let state = editor.state;
    let mut inside = &editor.followers(&[state]) & &editor.needed(&[state.next], None);
    inside.insert(state.current);
    for statement in &editor.looped.body {
        if statement.uses().iter().any(|&value| inside.contains(&value) && is_large(editor, value)) {
            inside.extend(statement.results());
        }
    }
    inside
}

fn is_large(editor: &Editor, value: ValueId) -> bool {
    editor.shape(value).elements() >= editor.shape(editor.state.current).elements()
}

struct Excerpt<'e> {
    editor: &'e Editor<'e>,
    inside: BTreeSet<ValueId>,
    /// What the state affects, even by way of another carry.
    affected: BTreeSet<ValueId>,
    cell: Cell,
    nodes: HashMap<ValueId, NodeId>,
}

impl Excerpt<'_> {
    fn node(&mut self, given: ValueId) -> Option<NodeId> {
        let (editor, value) = (self.editor, self.editor.original(given));
        if let Some(&known) = self.nodes.get(&value) {
            return Some(known);
        }
        editor.is_f32(value).then_some(())?;
        let kind = match editor.operation(value).filter(|(op, args)| self.looks_into(value, op, args)) {
            Some((op, args)) => {
                NodeKind::Op(op, args.iter().map(|&arg| self.node(arg)).collect::<Option<_>>()?)
            }
            None if self.affected.contains(&value) && value != editor.state.current => return None,
            None => NodeKind::Read(Source::At(stand_in(value))),
        };
        let shape = editor.shape(value).clone();
        let node = self.cell.push(Node { kind, shape, dtype: DType::F32, label: Default::default() });
        self.nodes.insert(value, node);
        Some(node)
    }

    /// Whether a value only takes elements from one that is not looked into.
    fn is_loaded(&self, value: ValueId) -> bool {
        match self.editor.operation(value) {
            Some((Op::Rearrange(_) | Op::Slice { .. }, args)) if self.is_loaded(args[0]) => true,
            Some((op, args)) => !self.looks_into(value, &op, &args),
            None => true,
        }
    }

    fn looks_into(&self, value: ValueId, op: &Op, args: &[ValueId]) -> bool {
        let (editor, follows_state) = (self.editor, self.affected.contains(&value));
        match op {
            Op::Constant(..) | Op::Binary(Binary::Mul) | Op::Unary(Unary::Neg) => true,
            Op::Binary(Binary::Add | Binary::Sub | Binary::Div)
            | Op::Select
            | Op::Cast(DType::F16 | DType::Bf16) => {
                (follows_state || is_large(editor, value)) && args.iter().all(|&arg| editor.is_f32(arg))
            }
            Op::Reduce(Reduction::Sum) => follows_state,
            Op::Slice { .. } => follows_state || self.is_loaded(args[0]),
            // An outer product.
            Op::MatMul => follows_state || matches!(editor.shape(args[1]).as_matrix(), Some([_, 1, _])),
            // A part of a computed tensor has axes of its own, which the rest of that would not share.
            Op::Rearrange(layout) => {
                let moving = layout.dimensions.iter().filter(|&&(_, stride)| stride > 0);
                let taken: usize = moving.map(|&(length, _)| length).product();
                follows_state || taken == editor.shape(args[0]).elements() || self.is_loaded(args[0])
            }
            _ => false,
        }
    }
}
