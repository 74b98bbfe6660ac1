//! States a nest's carries as data. This is the only place that reads them off the index maps.
//!
//! ```text
//! v0 = (h0[i0] if i1 = 0, else hs[i0, i1 - 1])
//! v2 = tanh v1                                    =>    carry v0 <- v2 at i1 - 1, in hs, from h0[i0]
//! hs[i0, i1] <- v2
//! ```
//!
//! A nest can read its own results in other ways, such as at a distance that differs from layer to layer. Those are
//! [dependences](super::Dependence) like any other, but no carries.

use super::{Access, Axis, Carry, Cell, Nest, NodeId, Source, Write};
use crate::{Affine, Extent, replacing};

impl Nest {
    /// A nest with the carries that its cell and writes have.
    pub fn new(axes: Vec<Axis>, cell: Cell, writes: Vec<Write>) -> Self {
        let mut nest = Self { axes, cell, writes, carries: Vec::new() };
        nest.update_carries();
        nest
    }

    /// States the carries anew, after a change to the cell or the writes.
    pub fn update_carries(&mut self) {
        self.carries = self.find_carries();
    }

    /// The carry that a value reads, if it reads one.
    pub fn carry(&self, read: NodeId) -> Option<&Carry> {
        self.carries.iter().find(|carry| carry.read == read)
    }

    /// The carries from each step of `time` to the next. None if the nest reads its own results in any other way,
    /// unless they are those of an earlier index along `layer`.
    pub(super) fn only_carries_along(&self, time: usize, layer: Option<usize>) -> Option<Vec<Carry>> {
        let is_below = |access: &Access, layer: usize| {
            access.index[layer].as_shifted_axis().is_some_and(|(axis, shift)| axis == layer && shift < 0)
        };
        let is_ready = |source: &Source| {
            source.accesses().all(|access| {
                self.writes.iter().all(|write| write.target.buffer != access.buffer)
                    || layer.is_some_and(|layer| is_below(access, layer))
            })
        };
        let is_plain = |carry: &&Carry| carry.axis == time && carry.distance == 1 && is_ready(&carry.initial);
        let recurrent =
            self.cell.iter().filter(|(_, node)| node.memory().is_some_and(|source| !is_ready(source)));
        recurrent.map(|(read, _)| self.carry(read).filter(is_plain).cloned()).collect()
    }

    pub(super) fn find_carries(&self) -> Vec<Carry> {
        self.cell.ids().filter_map(|read| self.find_carry(read)).collect()
    }

    fn find_carry(&self, read: NodeId) -> Option<Carry> {
        let Source::Pick { index, options, otherwise } = self.cell[read].source()? else { return None };
        let ([initial], Source::At(earlier)) = (&options[..], &**otherwise) else { return None };
        let write = self.writes.iter().find(|write| write.target.buffer == earlier.buffer)?;
        let mut point = Affine::identity(self.axes.len());
        (write.target.index == point && write.only_at.is_empty()).then_some(())?;

        let axis = index.axes().next()?;
        let distance =
            usize::try_from(-earlier.index[axis].offset()).ok().filter(|&distance| distance > 0)?;
        point[axis] = Affine::axis(axis) - distance as i64;
        (earlier.index == point && *index == Affine::axis(axis).divided(Extent::Fixed(distance)).0).then(
            || {
                let initial =
                    if distance == 1 { initial.substitute(&replacing(axis, 0)) } else { initial.clone() };
                Carry { read, next: write.value, buffer: earlier.buffer, axis, distance, initial }
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nests::BufferKind;
    use crate::nests::fixtures::{Sketch, here};
    use crate::{Op, Unary, Verify};

    /// `h = tanh(h)`, which starts from an input for `start` steps, and then reads itself this far back.
    fn recurrence(start: usize, back: [i64; 2]) -> (Sketch, Carry) {
        let mut sketch = Sketch::new();
        let (initial, hs) = (Source::At(here(sketch.input(4))), sketch.buffer(BufferKind::Temporary, 4));
        let earlier =
            Access { buffer: hs, index: (0..2).map(|axis| Affine::axis(axis) - back[axis]).collect() };
        let read = sketch.read(Source::below(
            Affine::axis(1),
            Extent::Fixed(start),
            initial.clone(),
            Source::At(earlier),
        ));
        let next = sketch.apply(Op::Unary(Unary::Tanh), [read]);
        sketch.write(next, hs);
        (sketch, Carry { read, next, buffer: hs, axis: 1, distance: start, initial })
    }

    #[test]
    fn a_carry_starts_from_its_initial_source_at_the_first_step() {
        let (sketch, carry) = recurrence(1, [0, 1]);
        let carries = vec![Carry { initial: carry.initial.substitute(&replacing(1, 0)), ..carry }];
        assert_eq!(sketch.nest().carries, carries);
        assert_eq!(sketch.nest().only_carries_along(1, None), Some(carries));
        assert_eq!(sketch.nest().only_carries_along(0, None), None);
    }

    #[test]
    fn a_dilated_carry_has_its_distance() {
        let (sketch, carry) = recurrence(3, [0, 3]);
        assert_eq!(sketch.nest().carries, [carry]);
        assert_eq!(sketch.nest().only_carries_along(1, None), None);
    }

    #[test]
    fn other_reads_of_own_results_are_no_carries() {
        for (start, back) in [(1, [1, 1]), (3, [0, 1]), (1, [1, 0])] {
            let (sketch, _) = recurrence(start, back);
            assert_eq!(sketch.nest().carries, [], "{start} {back:?}");
            assert_eq!(sketch.nest().only_carries_along(1, None), None);
        }
    }

    #[test]
    fn the_verifier_rejects_a_missing_or_a_stale_carry() {
        let (sketch, _) = recurrence(1, [0, 1]);
        assert_eq!(sketch.nests.verify(), Ok(()));
        let changes: [fn(&mut Nest); 2] =
            [|nest| nest.carries.clear(), |nest| nest.writes[0].value = nest.carries[0].read];
        for change in changes {
            let mut nests = sketch.nests.clone();
            change(&mut nests.nests[sketch.open]);
            assert!(nests.verify().unwrap_err().contains("carries"));
        }
    }
}
