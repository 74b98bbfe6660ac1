//! Views of lists, which become index maps and so copy nothing.

use super::Flattener;
use super::index::{LEVEL, collect};
use crate::nests::{Node, NodeKind, Source};
use crate::program::{Label, ValueId, View};
use crate::{Affine, DType, Extent, Shape, replacing};

/// An index map can double with each view, so beyond this the list is copied.
const MOST_COMPLEX: usize = 32;

impl Flattener<'_> {
    pub(super) fn view(&mut self, view: &View, args: &[ValueId]) -> Source {
        match view {
            View::Reindex { extents, index } => {
                self.source(args[0]).substitute(&|axis| match axis.checked_sub(LEVEL) {
                    Some(level) if level < index.len() => {
                        index[level].substitute(&|new| Affine::axis(LEVEL + new))
                    }
                    Some(_) => Affine::axis(axis - index.len() + extents.len()),
                    None => Affine::axis(axis),
                })
            }
            &View::Positions(extent) => self.positions(extent),
            View::Join(_) => {
                let [front, back] = [0, 1].map(|side| self.source(args[side]).clone());
                match [0, 1].map(|side| self.program.ty(args[side]).lists[0]) {
                    [Extent::Fixed(0), _] => back,
                    [_, Extent::Fixed(0)] => front,
                    [length, _] => {
                        let back = back.substitute(&replacing(LEVEL, Affine::axis(LEVEL) - length));
                        Source::below(Affine::axis(LEVEL), length, front, back)
                    }
                }
            }
            View::Stack => {
                let mut options: Vec<_> = args.iter().map(|&arg| collect(self.source(arg), None)).collect();
                let last = options.pop().expect("verified stacks are not empty");
                Source::pick(Affine::axis(LEVEL), options, last)
            }
        }
    }

    /// The source of a list, or of a copy of it if its index map has grown too large.
    pub(super) fn materialize_if_complex(&mut self, value: ValueId, source: Source) -> Source {
        if source.complexity() <= MOST_COMPLEX {
            return source;
        }
        self.close();
        let buffer = self.temporary_per_point(value, "view");
        self.fill(buffer, &source);
        self.whole(buffer, Affine::identity(self.open.axes.len()))
    }

    fn positions(&mut self, extent: Extent) -> Source {
        if !self.positions.contains_key(&extent) {
            let label = Label { name: Some("position".into()), location: None };
            let axes = vec![self.axis(extent)];
            let access = self.store_separately(
                axes,
                Node { kind: NodeKind::Position, shape: Shape::default(), dtype: DType::I64, label },
            );
            self.positions.insert(extent, self.whole(access.buffer, Vec::new()));
        }
        self.positions[&extent].clone()
    }
}
