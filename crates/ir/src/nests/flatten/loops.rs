//! Loops. Each adds an axis to the nests inside it, and each of its carries becomes a buffer that is read further back
//! along that axis.
//!
//! ```text
//! scan over xs, carrying h from h0         nest0 over (i0 < length)
//!   h = tanh(h + x)                  =>      v0 = (h0[] if i0 = 0, else hs[i0 - 1])
//!                                            v1 = xs[i0]
//!                                            hs[i0] <- tanh(v0 + v1)
//! ```

use super::index::{collect, element};
use super::{Flattener, resolve};
use crate::nests::{Access, BufferId, BufferKind, Source, Write};
use crate::program::{Carry, Loop, ValueId};
use crate::{Affine, Extent};

impl Flattener<'_> {
    pub(super) fn any_loop(&mut self, looped: &Loop) {
        match looped.extent {
            Extent::Fixed(0) => self.empty_loop(looped),
            Extent::Fixed(1) => self.single_iteration(looped),
            _ => self.nested_loop(looped),
        }
    }

    fn empty_loop(&mut self, looped: &Loop) {
        for carry in &looped.carries {
            self.sources[carry.last] = self.sources[carry.initial].clone();
        }
        for result in &looped.results {
            let buffer = self.buffer("empty", self.program.ty(result.list).clone(), BufferKind::Temporary);
            self.sources[result.list] = Some(self.whole(buffer, Vec::new()));
        }
    }

    fn single_iteration(&mut self, looped: &Loop) {
        for read in &looped.reads {
            self.sources[read.element] = Some(element(self.source(read.list), &0.into()));
        }
        for carry in &looped.carries {
            self.sources[carry.current] = self.sources[carry.initial].clone();
        }
        self.body(&looped.body);
        for carry in &looped.carries {
            self.sources[carry.last] = self.sources[carry.next].clone();
        }
        for result in &looped.results {
            self.sources[result.list] = Some(collect(self.source(result.element), None));
        }
    }

    fn nested_loop(&mut self, looped: &Loop) {
        self.close();
        let (position, axis) = (self.open.axes.len(), self.axis(looped.extent));
        self.open.axes.push(axis);
        self.out.chunks.extend(looped.is_checkpointed.then_some(axis));
        let here = Affine::axis(position);
        let point = |index: Affine| [Affine::identity(position), vec![index]].concat();
        for read in &looped.reads {
            self.sources[read.element] = Some(element(self.source(read.list), &here));
        }
        let (unchanged, carries): (Vec<&Carry>, Vec<_>) =
            looped.carries.iter().partition(|carry| carry.next == carry.current);
        for carry in unchanged {
            self.sources[carry.current] = self.sources[carry.initial].clone();
            self.sources[carry.last] = self.sources[carry.initial].clone();
        }
        let mut buffers = Vec::new();
        for carry in &carries {
            let buffer = self.temporary_per_point(carry.current, "carry");
            let (first, previous) = (
                self.source(carry.initial).clone(),
                self.whole(buffer, point(here.clone() - looped.dilation as i64)),
            );
            self.sources[carry.current] =
                Some(Source::below(here.clone(), Extent::Fixed(looped.dilation), first, previous));
            buffers.push(buffer);
        }
        self.body(&looped.body);
        for (carry, buffer) in carries.iter().zip(buffers) {
            self.store_carry(carry.next, buffer);
            self.sources[carry.last] = Some(self.whole(buffer, point(Affine::from(looped.extent) - 1)));
        }
        for result in &looped.results {
            self.sources[result.list] = Some(collect(self.source(result.element), Some(position)));
        }
        self.close();
        self.open.axes.pop();
    }

    /// Makes a carry's buffer hold `next`, without a copy if a temporary holds it already.
    fn store_carry(&mut self, next: ValueId, buffer: BufferId) {
        let point = Affine::identity(self.open.axes.len());
        let is_list = !self.program.ty(next).lists.is_empty();
        // Any view of a list will do, such as the reverse of a scan's results.
        let can_hold = |held: &Access| {
            self.out.is_temporary(held.buffer)
                && if is_list { held.index.starts_with(&point) } else { held.index == point }
        };
        match self
            .with_levels_as_axes(self.source(next))
            .redirect(&mut |access| resolve(&self.aliases, access))
        {
            Source::At(held) if can_hold(&held) => {
                self.aliases.insert(buffer, held);
            }
            _ if is_list => self.fill(buffer, &self.source(next).clone()),
            _ => {
                self.close_if_chosen(&[next]);
                let value = self.node(next);
                self.open.writes.push(Write {
                    value,
                    target: Access { buffer, index: point },
                    only_at: Vec::new(),
                });
            }
        }
    }
}
