//! Sees a cell as rows, one for each *head*. Heads need nothing of each other, so each can have a group of its own.
//!
//! ```text
//! h: [4, 192]    p = reshape(h) · blocks [4, 192, 768]    i, f, z, o = split(reshape(p): [4, 768])
//!     =>    for each of 4 heads:    h: [192]    p = h · [192, 768]    i, f, z, o = split(p)
//! ```
//!
//! The cell keeps its values and their columns, and is written for the first head. Another head finds its own columns
//! of each value a *stride* further on. A cell that has no heads is seen as one, which rids it of its reshapes.

use wavefold_ir::nests::{Nest, NodeId, NodeKind};
use wavefold_ir::{Arena, Layout, Op, Shape, ensure};

use super::mention;
use crate::context::Context;

/// A cell as one of its heads sees it.
#[derive(Clone, Debug)]
pub(super) struct HeadView {
    /// It has slices in place of rearrangements. Apart from matrices, each value is one row or a row for each head.
    pub nest: Nest,
    pub heads: usize,
    /// The columns from one head's part of each value to the next one's, or 0 if the heads share it. A long row may go
    /// through the heads several times, as when it holds one gate after another.
    pub strides: Arena<NodeId, usize>,
    /// Whether each value is more than the matrix of a matmul.
    pub is_row: Arena<NodeId, bool>,
}

/// The number of heads that a cell with weights seems to have, if that is more than one.
pub(super) fn count(nest: &Nest) -> Option<usize> {
    let blocks = nest.matmuls().filter_map(|(_, _, matrix)| Some(nest.cell[matrix].shape.as_matrix()?[0]));
    let rows = nest.matmuls().map(|(_, left, _)| nest.cell[left].shape.rows());
    blocks.chain(rows).find(|&heads| heads > 1)
}

impl HeadView {
    /// Fails with the reason why the cell is not this many rows.
    pub fn new(context: &Context, given: &Nest, heads: usize) -> Result<Self, String> {
        let mut is_row = given.cell.map(|_| false);
        let arguments = given.cell.values().flat_map(|node| match node.op() {
            Some(Op::MatMul) => &node.args()[..1],
            _ => node.args(),
        });
        let (written, carried) =
            (given.writes.iter().map(|it| it.value), given.carries.iter().map(|it| it.read));
        let computed = given.cell.ids().filter(|&id| given.cell[id].source().is_none());
        arguments.copied().chain(written).chain(carried).chain(computed).for_each(|id| is_row[id] = true);

        for (_, _, matrix) in given.matmuls() {
            let is_only_matrix = !is_row[matrix] || given.cell[matrix].shape.rows() == 1;
            ensure!(
                is_only_matrix,
                "the matrix {} is also used element by element",
                mention(context, given, matrix)
            );
        }

        let mut finder =
            Finder { context, given, nest: given.clone(), heads, demands: Vec::new(), links: Vec::new() };
        given.cell.ids().filter(|&id| is_row[id]).try_for_each(|id| finder.visit(id))?;
        given.carries.iter().for_each(|carry| finder.link(carry.read, carry.next));
        let strides = finder.strides()?;
        let mut nest = finder.nest;
        skip_reshapes_of_operands(&mut nest, &strides);
        Ok(Self { nest, heads, strides, is_row })
    }

    /// The columns from a head's first one of a value to its last.
    pub fn span(&self, value: NodeId) -> usize {
        self.nest.cell[value].shape.elements() - (self.heads - 1) * self.strides[value]
    }

    /// Whether each head's part of a value starts at a multiple of these columns, and so does each row of the batch.
    pub fn is_aligned(&self, value: NodeId, columns: usize) -> bool {
        self.nest.cell[value].shape.elements().is_multiple_of(columns)
            && self.strides[value].is_multiple_of(columns)
    }

    /// From one head's weights of a matmul to the next one's.
    pub fn matrix_strides(&self, matmul: NodeId) -> MatrixStrides {
        let node = &self.nest.cell[matmul];
        if node.shape.rows() > 1 {
            return MatrixStrides { rows: 0, columns: 0 };
        }
        MatrixStrides { rows: self.strides[node.args()[0]], columns: self.strides[matmul] }
    }
}

/// A carry or an input is then itself the operand, and can arrive ahead.
fn skip_reshapes_of_operands(nest: &mut Nest, strides: &Arena<NodeId, usize>) {
    for (matmul, mut left, matrix) in Vec::from_iter(nest.matmuls()) {
        while let (Some(Op::Slice { .. }), &[whole]) = (nest.cell[left].op(), nest.cell[left].args())
            && nest.cell[whole].shape.elements() == nest.cell[left].shape.elements()
            && strides[whole] == strides[left]
        {
            left = whole;
        }
        nest.cell[matmul].kind = NodeKind::Op(Op::MatMul, vec![left, matrix]);
    }
}

pub(super) struct MatrixStrides {
    pub rows: usize,
    pub columns: usize,
}

/// Gathers what each operation says of the strides.
struct Finder<'a> {
    context: &'a Context,
    given: &'a Nest,
    nest: Nest,
    heads: usize,
    /// The stride that a value must have.
    demands: Vec<(NodeId, usize)>,
    /// Values that must have the same.
    links: Vec<[NodeId; 2]>,
}

impl Finder<'_> {
    fn shape(&self, value: NodeId) -> &Shape {
        &self.given.cell[value].shape
    }

    fn has_row_per_head(&self, value: NodeId) -> bool {
        self.heads > 1 && self.shape(value).rows() == self.heads
    }

    /// A constant is the same in all columns, so it suits any stride.
    fn is_constant(&self, value: NodeId) -> bool {
        matches!(self.given.cell[value].op(), Some(Op::Constant(..)))
    }

    fn demand(&mut self, value: NodeId, stride: usize) {
        self.demands.push((value, stride));
    }

    fn link(&mut self, a: NodeId, b: NodeId) {
        if !self.is_constant(a) && !self.is_constant(b) {
            self.links.push([a, b]);
        }
    }

    fn visit(&mut self, id: NodeId) -> Result<(), String> {
        let node = &self.given.cell[id];
        let (shape, args, has_row_per_head) = (&node.shape, node.args(), self.has_row_per_head(id));
        if has_row_per_head {
            self.demand(id, shape.width());
        } else if shape.rows() > 1 {
            let is_alike = |arg: &NodeId| [1, shape.elements()].contains(&self.shape(*arg).elements());
            let ignores_rows = match node.op() {
                None | Some(Op::Constant(..) | Op::Rearrange(_)) => true,
                Some(op) => op.is_elementwise() && args.iter().all(is_alike),
            };
            ensure!(ignores_rows, "{} has the shape {shape}, and is not one row", self.mention(id));
            self.nest.cell[id].shape = Shape(vec![shape.elements()]);
        }
        let single_rows = Vec::from_iter(args.iter().copied().filter(|&arg| !self.has_row_per_head(arg)));
        match node.op() {
            Some(Op::Rearrange(layout)) => {
                let is_slice = self.rearrangement(id, layout).is_some();
                ensure!(is_slice, "{} changes the order of its numbers", self.mention(id));
                let slice = Op::Slice { start: layout.start, width: self.nest.cell[id].shape.width() };
                self.nest.cell[id].kind = NodeKind::Op(slice, args.into());
            }
            Some(Op::MatMul) => {
                let [blocks, depth, columns] = self.shape(args[1]).as_matrix().expect("verified");
                if has_row_per_head {
                    ensure!(blocks == 1, "{} has heads within its heads", self.mention(id));
                } else if self.heads > 1 && blocks == self.heads {
                    self.demands.extend([(args[0], depth), (id, columns)]);
                } else {
                    self.demand(args[0], 0);
                }
            }
            Some(Op::Slice { .. } | Op::Concat) => single_rows.into_iter().for_each(|arg| self.link(id, arg)),
            Some(op) if op.is_elementwise() && !has_row_per_head => {
                for arg in single_rows {
                    if self.shape(arg).elements() > 1 { self.link(id, arg) } else { self.demand(arg, 0) }
                }
            }
            _ => single_rows.into_iter().for_each(|arg| self.demand(arg, 0)),
        }
        Ok(())
    }

    /// None unless each head takes some neighbouring columns, or repeats a single one.
    fn rearrangement(&mut self, id: NodeId, layout: &Layout) -> Option<()> {
        let (arg, heads, start) = (self.given.cell[id].args()[0], self.heads, layout.start);
        let takes = |dimensions: &[(usize, usize)]| {
            layout.takes_same(&Layout { start, dimensions: dimensions.into() })
        };
        let (elements, width, of_arg) =
            (self.shape(id).elements(), self.shape(id).width(), self.shape(arg).elements());
        if of_arg == 1 {
            return Some(());
        }
        if !self.has_row_per_head(id) {
            return takes(&[(elements, 1)]).then(|| self.link(id, arg));
        }
        let stride = layout.position(width).checked_sub(start)?;
        let is_repeated = self.has_row_per_head(arg) && of_arg == heads && takes(&[(heads, 1), (width, 0)]);
        let stays_within = stride == 0 || start % (heads * stride) + width <= stride;
        (is_repeated || stays_within && takes(&[(heads, stride), (width, 1)]))
            .then(|| self.demand(arg, stride))
    }

    fn strides(&self) -> Result<Arena<NodeId, usize>, String> {
        let (mut strides, mut waiting) = (self.nest.cell.map(|_| None), self.demands.clone());
        let mut linked = self.nest.cell.map(|_| Vec::new());
        for &[a, b] in &self.links {
            linked[a].push(b);
            linked[b].push(a);
        }
        while let Some((value, stride)) = waiting.pop() {
            let node = &self.nest.cell[value];
            let start = if let Some(&Op::Slice { start, .. }) = node.op() { start } else { 0 };
            let is_even = |columns: usize| stride == 0 || columns.is_multiple_of(self.heads * stride);
            // Each part of a join goes through all heads, even a constant one, which has no stride of its own.
            let parts =
                if node.op() == Some(&Op::Concat) { node.args() } else { std::slice::from_ref(&value) };
            let are_whole = parts.iter().all(|&part| is_even(self.shape(part).elements()));
            let fits = self.has_row_per_head(value) || is_even(start) && are_whole;
            let known = strides[value].replace(stride);
            ensure!(
                fits && known.is_none_or(|known| known == stride),
                "{} mixes its heads",
                self.mention(value)
            );
            waiting.extend(linked[value].iter().filter(|_| known.is_none()).map(|&other| (other, stride)));
        }
        Ok(strides.map(|stride| stride.unwrap_or(0)))
    }

    fn mention(&self, value: NodeId) -> String {
        mention(self.context, self.given, value)
    }
}
