//! Small nests for unit tests.

use super::{
    Access, Axis, Buffer, BufferId, BufferKind, Nest, NestId, Nests, Node, NodeId, NodeKind, Source, Write,
};
use crate::program::{InputId, Label, OutputId};
use crate::{Affine, Binary, DType, Extent, Id, Op, Shape, Type};

/// The extents of every nest and every buffer.
pub const EXTENTS: [Extent; 2] = [Extent::Fixed(2), Extent::Fixed(5)];

/// The tensor of a buffer at a nest's own point.
pub fn here(buffer: BufferId) -> Access {
    Access { buffer, index: Affine::identity(EXTENTS.len()) }
}

/// Nests, of which the last is being written.
pub struct Sketch {
    pub nests: Nests,
    pub open: NestId,
}

impl Sketch {
    pub fn new() -> Self {
        let mut sketch = Self { nests: Nests::default(), open: NestId::new(0) };
        sketch.next_nest();
        sketch
    }

    pub fn next_nest(&mut self) -> NestId {
        let axes = EXTENTS.into_iter().zip(0..).map(|(extent, origin)| Axis { extent, origin });
        self.open = self.nests.nests.push(Nest { axes: axes.collect(), ..Nest::default() });
        self.open
    }

    pub fn nest(&self) -> &Nest {
        &self.nests.nests[self.open]
    }

    pub fn buffer(&mut self, kind: BufferKind, width: usize) -> BufferId {
        let ty = Type { lists: EXTENTS.into(), shape: Shape(vec![width]), dtype: DType::F32 };
        self.nests.buffers.push(Buffer { name: String::new(), ty, kind, may_round: false })
    }

    pub fn input(&mut self, width: usize) -> BufferId {
        self.buffer(BufferKind::Input(InputId::new(self.nests.buffers.len())), width)
    }

    pub fn read(&mut self, source: Source) -> NodeId {
        let buffer = source.accesses().next().expect("a source has an access").buffer;
        self.push(NodeKind::Read(source), self.nests.buffers[buffer].ty.shape.clone())
    }

    /// A read of a new input.
    pub fn given(&mut self, shape: &[usize]) -> NodeId {
        let buffer = self.input(1);
        self.nests.buffers[buffer].ty.shape = Shape(shape.into());
        self.read(Source::At(here(buffer)))
    }

    pub fn apply<const N: usize>(&mut self, op: Op, args: [NodeId; N]) -> NodeId {
        let shape = op.result_shape(&args.map(|arg| &self.nest().cell[arg].shape)).unwrap();
        self.push(NodeKind::Op(op, args.into()), shape)
    }

    pub fn add(&mut self, a: NodeId, b: NodeId) -> NodeId {
        self.apply(Op::Binary(Binary::Add), [a, b])
    }

    /// A value times a new square matrix.
    pub fn matmul(&mut self, left: NodeId) -> NodeId {
        let matrix = self.given(&[self.nest().cell[left].shape.width(); 2]);
        self.apply(Op::MatMul, [left, matrix])
    }

    pub fn write(&mut self, value: NodeId, buffer: BufferId) {
        let nest = &mut self.nests.nests[self.open];
        nest.writes.push(Write { value, target: here(buffer), only_at: Vec::new() });
        nest.update_carries();
    }

    /// Writes a value to a new temporary.
    pub fn temporary(&mut self, value: NodeId) -> BufferId {
        self.nests.nests[self.open].store(value, &mut self.nests.buffers).buffer
    }

    /// Writes a value to a new output.
    pub fn output(&mut self, value: NodeId) -> BufferId {
        let kind = BufferKind::Output(OutputId::new(self.nests.buffers.len()));
        let buffer = self.buffer(kind, self.nest().cell[value].shape.width());
        self.write(value, buffer);
        buffer
    }

    fn push(&mut self, kind: NodeKind, shape: Shape) -> NodeId {
        self.nests.nests[self.open].cell.push(Node {
            kind,
            shape,
            dtype: DType::F32,
            label: Label::default(),
        })
    }
}
