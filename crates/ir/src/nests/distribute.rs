//! Moves matmuls by weights inside the joins and resets of their operands, so that they multiply what is stored.
//! The operand then needs no copy, and a recurrence no further exchange. Leaves work on weights for `hoist`.

use super::{BufferId, Cell, NestId, Nests, Node, NodeId, NodeKind};
use crate::program::Label;
use crate::{Arena, Binary, Layout, Number, Op, Shape};

/// More parts than this are better copied into one operand.
const MOST_PARTS: usize = 4;

pub(super) fn distribute(nests: &mut Nests) {
    let (constant, writers) = (nests.constant_buffers(), nests.writers());
    let rewritten = nests.nests.iter().map(|(id, nest)| {
        let fixed = nest.fixed_values(|buffer| constant[buffer]);
        let mut rewriter = Rewriter {
            nests,
            writers: &writers,
            id,
            fixed,
            is_given: nest.reads_only(|buffer| writers[buffer].is_none_or(|(writer, _)| writer != id)),
            cell: Cell::default(),
            new_ids: Arena::default(),
        };
        for node in nest.cell.values() {
            let value = rewriter.matmul(node);
            let value =
                value.unwrap_or_else(|| rewriter.cell.push(node.renumbered(|arg| rewriter.new_ids[arg])));
            rewriter.new_ids.push(value);
        }
        (rewriter.cell, rewriter.new_ids)
    });
    let rewritten: Vec<_> = rewritten.collect();
    for (nest, (cell, new_ids)) in nests.nests.values_mut().zip(rewritten) {
        nest.cell = cell;
        nest.writes.iter_mut().for_each(|write| write.value = new_ids[write.value]);
    }
}

struct Rewriter<'a> {
    nests: &'a Nests,
    writers: &'a Arena<BufferId, Option<(NestId, NodeId)>>,
    id: NestId,
    /// Whether each value of the old cell is made of weights.
    fixed: Arena<NodeId, bool>,
    /// Whether each needs nothing that the nest itself writes.
    is_given: Arena<NodeId, bool>,
    cell: Cell,
    new_ids: Arena<NodeId, NodeId>,
}

impl Rewriter<'_> {
    /// The new form of a value of the old cell, if it is a matmul that has one.
    fn matmul(&mut self, node: &Node) -> Option<NodeId> {
        let (Some(Op::MatMul), &[left, matrix]) = (node.op(), node.args()) else { return None };
        (self.fixed[matrix] && !self.fixed[left]).then_some(())?;
        let matrix = self.new_ids[matrix];
        let value = (self.of_parts(left, matrix, &node.label))
            .or_else(|| self.of_reset(left, matrix, &node.label))
            .or_else(|| self.of_masked(left, matrix, &node.label))?;
        self.cell[value].label = node.label.clone();
        Some(value)
    }

    fn add(&mut self, op: Op, args: Vec<NodeId>, near: &Label) -> NodeId {
        let shapes: Vec<_> = args.iter().map(|&arg| &self.cell[arg].shape).collect();
        let shape = op.result_shape(&shapes).expect("the rewrites keep shapes");
        let dtypes: Vec<_> = args.iter().map(|&arg| self.cell[arg].dtype).collect();
        let dtype = op.result_dtype(&dtypes).expect("the rewrites keep dtypes");
        self.cell.push(Node {
            kind: NodeKind::Op(op, args),
            shape,
            dtype,
            label: Label { name: None, ..near.clone() },
        })
    }

    /// `(a ++ b)·W = a·W[..k] + b·W[k..]`.
    fn of_parts(&mut self, left: NodeId, matrix: NodeId, label: &Label) -> Option<NodeId> {
        let whole = Layout::dense(&self.cell[matrix].shape);
        let parts =
            self.parts(left).filter(|parts| parts.len() <= MOST_PARTS && whole.dimensions.len() == 2)?;
        let (mut start, mut sum) = (0, None);
        for part in parts {
            let end = start + self.cell[part].shape.width();
            let rows = self.add(Op::Rearrange(whole.clone().narrowed(0, start..end)), vec![matrix], label);
            let term = self.add(Op::MatMul, vec![part, rows], label);
            sum = Some(sum.map_or(term, |sum| self.add(Op::Binary(Binary::Add), vec![sum, term], label)));
            start = end;
        }
        sum
    }

    /// The rows that an operand joins, in this cell or from memory in another.
    fn parts(&mut self, left: NodeId) -> Option<Vec<NodeId>> {
        let own = &self.nests.nests[self.id].cell;
        let is_join = |cell: &Cell, id: NodeId| {
            cell[id].op() == Some(&Op::Concat)
                && cell[id].args().iter().all(|&part| !cell[part].shape.0.is_empty())
        };
        if is_join(own, left) {
            return (!self.is_best_whole(left))
                .then(|| own[left].args().iter().map(|&part| self.new_ids[part]).collect());
        }
        let access = own[left].source()?.as_access()?;
        let (writer, joined) = self.writers[access.buffer].filter(|&(writer, _)| writer != self.id)?;
        let other = &self.nests.nests[writer].cell;
        is_join(other, joined).then_some(())?;
        let parts = other[joined].args().iter().map(|&part| {
            let source = other[part].source()?.substitute(&|axis| access.index[axis].clone());
            Some(self.cell.push(Node { kind: NodeKind::Read(source), ..other[part].clone() }))
        });
        parts.collect()
    }

    /// A join that is stored anyway needs no copy, and one exchange serves all its parts, unless other joins want them too.
    fn is_best_whole(&self, join: NodeId) -> bool {
        let nest = &self.nests.nests[self.id];
        let others = || nest.cell.iter().filter(|&(id, node)| id != join && node.op() == Some(&Op::Concat));
        let is_own = |part: &NodeId| {
            nest.cell[*part].source().is_none() && others().all(|(_, it)| !it.args().contains(part))
        };
        nest.writes.iter().any(|write| write.value == join) && nest.cell[join].args().iter().all(is_own)
    }

    /// `select(m, a, b)·W = select(m, a·W, b·W)`, where `m` picks whole rows and one side is made of weights.
    fn of_reset(&mut self, left: NodeId, matrix: NodeId, label: &Label) -> Option<NodeId> {
        let own = &self.nests.nests[self.id].cell;
        let (Some(Op::Select), &[mask, yes, no]) = (own[left].op(), own[left].args()) else { return None };
        let is_zero =
            |side: NodeId| matches!(own[side].op(), Some(Op::Constant(value, _)) if value.get() == 0.0);
        let is_whole = |side: NodeId| own[side].shape == own[left].shape;
        let fits = |reset: NodeId, state: NodeId| {
            self.fixed[reset]
                && (is_zero(reset) || is_whole(reset))
                && is_whole(state)
                && own[state].source().is_some()
        };
        (own[mask].shape.width() == 1 && (fits(yes, no) || fits(no, yes))).then_some(())?;
        let zero = Number::of(0.0, own[left].dtype);
        let [yes, no] = [yes, no].map(|side| match is_zero(side) {
            true => self.add(Op::Constant(zero, Shape::default()), Vec::new(), label),
            false => self.add(Op::MatMul, vec![self.new_ids[side], matrix], label),
        });
        Some(self.add(Op::Select, vec![self.new_ids[mask], yes, no], label))
    }

    /// `(m·h)·W = m·(h·W)`, where `h` is a carry and `m` one number from memory, such as `1 - done`.
    fn of_masked(&mut self, left: NodeId, matrix: NodeId, label: &Label) -> Option<NodeId> {
        let nest = &self.nests.nests[self.id];
        let (Some(Op::Binary(Binary::Mul)), &[a, b]) = (nest.cell[left].op(), nest.cell[left].args()) else {
            return None;
        };
        let is_mask =
            |mask: NodeId| nest.cell[mask].shape.elements() == 1 && self.is_given[mask] && !self.fixed[mask];
        let is_state =
            |state: NodeId| nest.carry(state).is_some() && nest.cell[state].shape == nest.cell[left].shape;
        let [mask, state] =
            [[a, b], [b, a]].into_iter().find(|&[mask, state]| is_mask(mask) && is_state(state))?;
        let product = self.add(Op::MatMul, vec![self.new_ids[state], matrix], label);
        Some(self.add(Op::Binary(Binary::Mul), vec![self.new_ids[mask], product], label))
    }
}
