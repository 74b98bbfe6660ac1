//! Lets a buffer lie inside another, its *host*, so that it needs no memory of its own.
//!
//! ```text
//! hs[i] <- v1; ys[i] <- v1                    =>    hs[i] is ys[i]
//! ys[i] <- concat(fs[i], bs[n - 1 - i])       =>    fs[i] is ys[i] from column 0, bs[i] is ys[n - 1 - i] from column 8
//! ds[i] <- f(gs[i]), the only read of gs      =>    gs[i] is ds[i], until ds overwrites it
//! ```
//!
//! The back end says which buffers may take part, since it must be able to address them at their host's strides.
//! No host is itself an alias.

use std::collections::BTreeMap;

use crate::nests::{Access, BufferId, BufferKind, Nest, NestId, Nests, NodeId, Write};
use crate::{Affine, Op};

/// The buffers that lie inside others.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Aliases(BTreeMap<BufferId, Alias>);

/// How a buffer lies inside its host.
#[derive(Clone, Debug, PartialEq)]
pub struct Alias {
    /// Where each of its tensors is, with the tensor's indices as the axes.
    pub place: Place,
    /// Why it can lie there.
    pub sharing: Sharing,
}

/// Where a tensor starts in memory.
#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    /// A tensor of a buffer that has its own memory.
    pub tensor: Access,
    /// The first column within that tensor.
    pub column: usize,
}

/// Why two buffers can have the same memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// The host is an output that gets the same values, so the buffer's own write can be left out.
    SameAsOutput,
    /// The host is an output that the buffer would only be copied to, so the nest that copies can be left out.
    PartOfOutput,
    /// This nest reads each number for the last time, and then stores one of the host's in its place.
    OverwrittenBy(NestId),
}

impl Aliases {
    /// How a buffer lies inside another, if it does.
    pub fn get(&self, buffer: BufferId) -> Option<&Alias> {
        self.0.get(&buffer)
    }

    /// The buffer whose memory holds this one.
    pub fn host(&self, buffer: BufferId) -> BufferId {
        self.get(buffer).map_or(buffer, |alias| alias.place.tensor.buffer)
    }

    /// Where the tensor that an access names lies.
    pub fn locate(&self, access: &Access) -> Place {
        let Some(Alias { place, .. }) = self.get(access.buffer) else {
            return Place { tensor: access.clone(), column: 0 };
        };
        Place { tensor: place.tensor.substitute(&|axis| access.index[axis].clone()), column: place.column }
    }

    /// Whether an output holds all that would be stored in a buffer.
    pub fn repeats_output(&self, buffer: BufferId) -> bool {
        self.get(buffer).is_some_and(|alias| alias.sharing == Sharing::SameAsOutput)
    }

    /// The nest that reads a buffer and stores its results there, if one does.
    pub fn overwriter(&self, buffer: BufferId) -> Option<NestId> {
        if let Sharing::OverwrittenBy(nest) = self.get(buffer)?.sharing { Some(nest) } else { None }
    }

    /// The [`overwriter`](Self::overwriter) of each buffer that has one.
    pub fn overwriters(&self) -> impl Iterator<Item = NestId> {
        self.0.keys().filter_map(|&buffer| self.overwriter(buffer))
    }

    /// Puts each of the `candidates` in the output that the same value goes to at every point, if there is one.
    pub fn share_outputs(
        &mut self,
        nests: &Nests,
        candidates: &[BufferId],
        can_host: impl Fn(BufferId) -> bool,
    ) {
        for nest in nests.nests.values() {
            let always = || nest.writes.iter().filter(|write| write.only_at.is_empty());
            for write in always().filter(|write| candidates.contains(&write.target.buffer)) {
                let is_host = |it: &&Write| {
                    it.value == write.value && is_output(nests, it) && can_host(it.target.buffer)
                };
                if let Some(output) = always().find(is_host) {
                    let place = Place { tensor: output.target.clone(), column: 0 };
                    self.0.insert(write.target.buffer, Alias { place, sharing: Sharing::SameAsOutput });
                }
            }
        }
    }

    /// If all that a nest does is to copy or concatenate whole candidates into an output, puts them there instead, and
    /// says so.
    pub fn elide_copy(&mut self, nests: &Nests, id: NestId, is_candidate: impl Fn(BufferId) -> bool) -> bool {
        let found = parts_of_output(nests, &nests.nests[id], |it| is_candidate(it) && self.get(it).is_none());
        found.map(|parts| self.0.extend(parts)).is_some()
    }

    /// Puts the `candidates` that only this nest reads, once at each point, where it stores other candidates at that
    /// point. The nest must then read each column before it stores that column.
    ///
    /// `can_share` is asked about a buffer and its host. In a concatenation, buffers start where a part does, so that a
    /// column stays with one thread.
    pub fn overwrite_in_place(
        &mut self,
        nests: &Nests,
        id: NestId,
        candidates: &[BufferId],
        can_share: impl Fn(BufferId, BufferId) -> bool,
    ) {
        let (nest, readers) = (&nests.nests[id], nests.readers());
        let width = |buffer: BufferId| nests.buffers[buffer].ty.shape.width();
        let is_free = |buffer: BufferId| candidates.contains(&buffer) && self.get(buffer).is_none();
        let is_host = |buffer: BufferId| self.0.values().any(|alias| alias.place.tensor.buffer == buffer);
        let hosts =
            nest.writes.iter().filter(|write| write.only_at.is_empty() && is_free(write.target.buffer));
        // Each with the number of its columns that are taken.
        let mut hosts = Vec::from_iter(hosts.map(|write| (write, 0)));
        let found = candidates.iter().filter(|&&it| is_free(it) && !is_host(it)).filter_map(|&buffer| {
            let [reader] = readers[buffer][..] else { return None };
            (reader.nest == id).then_some(())?;
            let point = reading_point(nests, nest, reader.node)?;
            point.iter().enumerate().all(|(axis, index)| index.axes().eq([axis])).then_some(())?;
            let (host, taken) = hosts.iter_mut().find(|(host, taken)| {
                let part = &nest.cell[nest.concatenated(&host.value)[0]];
                can_share(buffer, host.target.buffer)
                    && nests.buffers[buffer].ty.dtype == part.dtype
                    && width(buffer).is_multiple_of(part.shape.width())
                    && taken + width(buffer) <= width(host.target.buffer)
            })?;
            let place = Place { tensor: host.target.substitute(&|axis| point[axis].clone()), column: *taken };
            *taken += width(buffer);
            Some((buffer, Alias { place, sharing: Sharing::OverwrittenBy(id) }))
        });
        let found = Vec::from_iter(found);
        self.0.extend(found);
    }
}

impl Nest {
    /// The parts of a concatenation, or else the value itself.
    fn concatenated<'a>(&'a self, value: &'a NodeId) -> &'a [NodeId] {
        let node = &self.cell[*value];
        if node.op() == Some(&Op::Concat) { node.args() } else { std::slice::from_ref(value) }
    }
}

fn is_output(nests: &Nests, write: &Write) -> bool {
    matches!(nests.buffers[write.target.buffer].kind, BufferKind::Output(_))
}

/// The point at which a plain read yields each tensor of its buffer, if it yields each once.
fn reading_point(nests: &Nests, nest: &Nest, read: NodeId) -> Option<Vec<Affine>> {
    let access = nest.cell[read].source()?.as_access()?;
    access.inverse(&nests.buffers[access.buffer].ty.lists, &nest.extents())
}

fn parts_of_output(
    nests: &Nests,
    nest: &Nest,
    is_free: impl Fn(BufferId) -> bool,
) -> Option<BTreeMap<BufferId, Alias>> {
    let [write] = &nest.writes[..] else { return None };
    let parts = nest.concatenated(&write.value);
    let only_copies = nest.cell.ids().all(|id| id == write.value || parts.contains(&id));
    let is_row = nest.cell[write.value].shape.rows() == 1;
    (is_output(nests, write) && only_copies && is_row && write.only_at.is_empty()).then_some(())?;

    let (mut found, mut column) = (BTreeMap::new(), 0);
    for &part in parts {
        let buffer = nest.cell[part].source()?.as_access()?.buffer;
        (is_free(buffer) && !found.contains_key(&buffer)).then_some(())?;
        let point = reading_point(nests, nest, part)?;
        let place = Place { tensor: write.target.substitute(&|axis| point[axis].clone()), column };
        found.insert(buffer, Alias { place, sharing: Sharing::PartOfOutput });
        column += nest.cell[part].shape.width();
    }
    Some(found)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nests::Source;
    use crate::nests::fixtures::{EXTENTS, Sketch, here};

    fn reversed(buffer: BufferId) -> Access {
        Access { buffer, index: vec![Affine::axis(0), Affine::from(EXTENTS[1]) - 1 - Affine::axis(1)] }
    }

    /// A nest that fills two temporaries of 4 columns, and an open one that has concatenated them, the second reversed.
    fn concatenation() -> (Sketch, [BufferId; 2], NodeId) {
        let mut sketch = Sketch::new();
        let [a, b] = [(); 2].map(|()| sketch.given(&[4])).map(|value| sketch.temporary(value));
        sketch.next_nest();
        let parts = [here(a), reversed(b)].map(|access| sketch.read(Source::At(access)));
        let both = sketch.apply(Op::Concat, parts);
        (sketch, [a, b], both)
    }

    #[test]
    fn a_temporary_that_repeats_an_output_lies_in_it() {
        let mut sketch = Sketch::new();
        let [h, c] = [(); 2].map(|()| sketch.given(&[4]));
        let (hs, cs, ys, last) =
            (sketch.temporary(h), sketch.temporary(c), sketch.output(h), sketch.output(c));
        let write = sketch.nests.nests[sketch.open].writes.iter_mut().find(|it| it.target.buffer == last);
        write.unwrap().only_at.push((1, 4.into()));
        let mut aliases = Aliases::default();
        aliases.share_outputs(&sketch.nests, &[hs, cs], |_| true);
        assert_eq!(aliases.locate(&reversed(hs)), Place { tensor: reversed(ys), column: 0 });
        assert_eq!((aliases.repeats_output(hs), aliases.host(cs)), (true, cs));
    }

    #[test]
    fn the_parts_of_an_output_are_written_straight_into_it() {
        let (mut sketch, [a, b], both) = concatenation();
        let ys = sketch.output(both);
        let mut aliases = Aliases::default();
        assert!(!aliases.elide_copy(&sketch.nests, sketch.open, |buffer| buffer == a));
        assert_eq!(aliases.get(a), None);
        assert!(aliases.elide_copy(&sketch.nests, sketch.open, |_| true));
        assert_eq!(aliases.locate(&here(a)), Place { tensor: here(ys), column: 0 });
        assert_eq!(aliases.locate(&here(b)), Place { tensor: reversed(ys), column: 4 });
        assert!(!aliases.repeats_output(a));
    }

    #[test]
    fn a_last_reader_stores_its_results_over_what_it_read() {
        let (mut sketch, [a, b], both) = concatenation();
        let (host, nest) = (sketch.temporary(both), sketch.open);
        let mut aliases = Aliases::default();
        aliases.overwrite_in_place(&sketch.nests, nest, &[a, b, host], |_, _| true);
        assert_eq!(aliases.locate(&here(a)), Place { tensor: here(host), column: 0 });
        assert_eq!(aliases.locate(&here(b)), Place { tensor: reversed(host), column: 4 });
        assert_eq!(Vec::from_iter(aliases.overwriters()), [nest; 2]);

        // The host cannot move on into the results of its own last reader.
        let next = sketch.next_nest();
        let read = sketch.read(Source::At(here(host)));
        let further = sketch.temporary(read);
        aliases.overwrite_in_place(&sketch.nests, next, &[a, b, host, further], |_, _| true);
        assert_eq!(aliases.get(host), None);
    }

    #[test]
    fn what_is_read_again_or_cannot_share_is_not_overwritten() {
        let (mut sketch, [a, b], both) = concatenation();
        let (host, nest) = (sketch.temporary(both), sketch.open);
        sketch.next_nest();
        sketch.read(Source::At(here(a)));
        let mut aliases = Aliases::default();
        aliases.overwrite_in_place(&sketch.nests, nest, &[a, b, host], |buffer, _| buffer != b);
        assert_eq!((aliases.get(a), aliases.get(b)), (None, None));
    }
}
