//! Gives an input, a weight or an output the shape in which all nests see it, if that is not its own.

use super::{Nests, Source};
use crate::Shape;

pub(super) fn reshape(nests: &mut Nests) {
    let mut seen = nests.buffers.map(|_| Vec::<Shape>::new());
    for nest in nests.nests.values() {
        let read = nest.cell.values().flat_map(|node| {
            node.memory().into_iter().flat_map(Source::accesses).map(move |access| (access, node))
        });
        let written = nest.writes.iter().map(|write| (&write.target, &nest.cell[write.value]));
        for (access, node) in read.chain(written) {
            if !seen[access.buffer].contains(&node.shape) {
                seen[access.buffer].push(node.shape.clone());
            }
        }
    }
    for (buffer, shapes) in nests.buffers.values_mut().zip(seen.values()) {
        if let [only] = &shapes[..] {
            buffer.ty.shape = only.clone();
        }
    }
}
