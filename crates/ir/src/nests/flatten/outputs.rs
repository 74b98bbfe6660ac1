//! Outputs. The nest that computes one also stores it where it can, and otherwise a nest of its own copies it.

use std::collections::HashMap;

use super::Flattener;
use crate::nests::{Access, Source, Write};
use crate::{Affine, Extent, Type, replacing};

impl Flattener<'_> {
    /// Fills part of an output. Index `i` of `target` is either axis `i` or a constant.
    pub(super) fn output(&mut self, source: &Source, target: Access) {
        let ty = self.out.buffers[target.buffer].ty.clone();
        if ty.lists.contains(&Extent::Fixed(0)) {
            return;
        }
        let open: Vec<_> = target.index.iter().filter_map(Affine::as_axis).collect();
        let listed = match source {
            Source::Pick { index, options, .. } => index.as_axis().map(|axis| (axis, options.len() + 1)),
            Source::At(_) => None,
        };
        let singles = open.iter().map(|&axis| (axis, 1));
        if let Some((axis, length)) =
            singles.chain(listed).find(|&(axis, length)| ty.lists[axis] == Extent::Fixed(length))
        {
            for at in 0..length as i64 {
                let fixed = replacing(axis, at);
                self.output(&source.substitute(&fixed), target.substitute(&fixed));
            }
        } else if source.as_access().is_none_or(|held| self.write_from_producer(held, &target, &ty).is_none())
        {
            let dense = |axis| Affine::axis(open.partition_point(|&other| other < axis));
            let axes = open.iter().map(|&axis| self.axis(ty.lists[axis])).collect();
            self.copy(axes, source.substitute(&dense), target.substitute(&dense));
        }
    }

    /// Has the nest that computes `held` also store it in `target`, if each tensor goes to one place.
    fn write_from_producer(&mut self, held: &Access, target: &Access, ty: &Type) -> Option<()> {
        let held = &self.before_reshape(held).unwrap_or_else(|| held.clone());
        let (nest, value) = self.out.nests.values_mut().find_map(|nest| {
            let value = nest.writes.iter().find(|write| write.target.buffer == held.buffer)?.value;
            Some((nest, value))
        })?;
        let (mut inverse, mut only_at) = (HashMap::new(), Vec::new());
        for (position, index) in held.index.iter().enumerate() {
            let extent = nest.axes[position].extent;
            let is_reversed = (Affine::from(extent) - 1 - index.clone()).as_axis();
            match index.as_axis().or(is_reversed) {
                // Both maps are their own inverse.
                Some(axis) if ty.lists[axis] == extent && !inverse.contains_key(&axis) => {
                    inverse.insert(axis, index.substitute(&|_| Affine::axis(position)));
                }
                None if index.is_uniform() => only_at.push((position, index.clone())),
                _ => return None,
            }
        }
        let covered = target.index.iter().flat_map(Affine::axes).all(|axis| inverse.contains_key(&axis));
        covered.then(|| {
            nest.writes.push(Write {
                value,
                target: target.substitute(&|axis| inverse[&axis].clone()),
                only_at,
            })
        })
    }
}
