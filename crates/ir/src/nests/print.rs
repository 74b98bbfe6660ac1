//! The text form of nests.

use std::fmt;

use super::{Access, BufferKind, Carry, Nests, NodeKind, RowLength, Source};
use crate::{Affine, DType, join};

impl Nests {
    /// An index function, with axes called `i0`, `i1` and so on.
    pub fn show_affine(&self, function: &Affine) -> String {
        function.show(&self.sizes)
    }

    fn show_access(&self, access: &Access) -> String {
        format!("{}[{}]", access.buffer, join(access.index.iter().map(|index| self.show_affine(index)), ", "))
    }

    fn show_source(&self, source: &Source) -> String {
        match source {
            Source::At(access) => self.show_access(access),
            Source::Pick { index, options, otherwise } => {
                let index = self.show_affine(index);
                let cases = options
                    .iter()
                    .enumerate()
                    .map(|(at, case)| format!("{} if {index} = {at}", self.show_source(case)));
                format!("({}, else {})", join(cases, ", "), self.show_source(otherwise))
            }
        }
    }
}

impl fmt::Display for Nests {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (id, buffer) in self.buffers.iter() {
            let kind = match buffer.kind {
                BufferKind::Input(_) => "input",
                BufferKind::Weights(_) => "weight",
                BufferKind::Output(_) => "output",
                BufferKind::Temporary | BufferKind::Export => "temporary",
            };
            writeln!(f, "{kind} {id} {:?}: {}", buffer.name, buffer.ty.show(&self.sizes))?;
        }
        for (id, nest) in self.nests.iter() {
            let axes = nest
                .axes
                .iter()
                .enumerate()
                .map(|(at, axis)| format!("i{at} < {}", axis.extent.show(&self.sizes)));
            writeln!(f, "\n{id} over ({})", join(axes, ", "))?;
            for (id, node) in nest.cell.iter() {
                let value = match &node.kind {
                    NodeKind::Read(source) => self.show_source(source),
                    NodeKind::Lookup(lookup) => {
                        format!("{} where ? = {}", self.show_source(&lookup.source), lookup.index)
                    }
                    NodeKind::ListReduction(reduction, args) => format!("{reduction} {}", join(args, ", ")),
                    NodeKind::Position => "i0".into(),
                    NodeKind::Op(op, args) => format!("{op} {}", join(args, ", ")),
                };
                let name = node.label.name.as_ref().map(|name| format!("  # {name:?}")).unwrap_or_default();
                let dtype = if node.dtype == DType::F32 { String::new() } else { node.dtype.to_string() };
                writeln!(f, "  {id}: {dtype}{} = {}{name}", node.shape, value.trim_end())?;
            }
            for Carry { read, next, buffer, axis, distance, initial } in &nest.carries {
                let initial = self.show_source(initial);
                writeln!(f, "  carry {read} <- {next} at i{axis} - {distance}, in {buffer}, from {initial}")?;
            }
            if let Some(RowLength { position, length, .. }) = self.row_length(id) {
                writeln!(f, "  idle unless {position} < {length}")?;
            }
            for write in &nest.writes {
                let pins =
                    write.only_at.iter().map(|(axis, at)| format!(" at i{axis} = {}", self.show_affine(at)));
                writeln!(f, "  {} <- {}{}", self.show_access(&write.target), write.value, join(pins, ","))?;
            }
        }
        Ok(())
    }
}
