//! The text form of a schedule.

use std::fmt;

use super::{Schedule, Stage, Wavefront};
use crate::nests::{Dependence, NestId};
use crate::{Affine, dot, join};

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dependences = self.nests.dependences();
        for (title, stages) in [("once, on the weights", &self.prepare), ("on each call", &self.run)] {
            if !stages.is_empty() {
                writeln!(f, "{title}:")?;
                self.print_stages(f, stages, &dependences, "  ")?;
            }
        }
        for (id, ring) in self.rings.iter().filter_map(|(id, ring)| Some((id, ring.as_ref()?))) {
            let slot = self.nests.show_affine(&dot(&ring.normal, &Affine::identity(ring.normal.len())));
            let name = &self.nests.buffers[id].name;
            let reused = if ring.is_per_chunk { ", in each chunk anew" } else { "" };
            writeln!(
                f,
                "{id} {name:?} is a ring: slot ({slot}) mod {} replaces i{}{reused}",
                ring.window, ring.axis
            )?;
        }
        Ok(())
    }
}

impl Schedule {
    /// A nest with its axes, such as `nest1 over (i0 < batch)`.
    pub fn heading(&self, nest: NestId) -> String {
        let axes = self.nests.nests[nest].axes.iter().enumerate();
        let axes = axes.map(|(at, axis)| format!("i{at} < {}", axis.extent.show(&self.nests.sizes)));
        format!("{nest} over ({})", join(axes, ", "))
    }

    fn print_stages(
        &self,
        f: &mut fmt::Formatter<'_>,
        stages: &[Stage],
        dependences: &[Dependence],
        indent: &str,
    ) -> fmt::Result {
        stages.iter().try_for_each(|stage| match stage {
            Stage::Wavefront(wavefront) => self.print_wavefront(f, wavefront, dependences, indent),
            Stage::Loop { extent, body } => {
                writeln!(f, "{indent}loop over {}", extent.show(&self.nests.sizes))?;
                self.print_stages(f, body, dependences, &format!("{indent}  "))
            }
        })
    }

    fn print_wavefront(
        &self,
        f: &mut fmt::Formatter<'_>,
        wavefront: &Wavefront,
        dependences: &[Dependence],
        indent: &str,
    ) -> fmt::Result {
        let show = |function: &Affine| self.nests.show_affine(function);
        if let [member] = &wavefront.members[..]
            && member.sweep.is_none()
        {
            return writeln!(f, "{indent}{} all at once", member.nest);
        }
        writeln!(f, "{indent}wavefront")?;
        for member in &wavefront.members {
            let step = show(&member.step(&Affine::identity(member.normal.len())));
            let last = show(&member.last_step(&self.nests));
            let heading = self.heading(member.nest);
            writeln!(f, "{indent}  {heading} on k = {step}, from {} to {last}", member.offset)?;
            for dependence in dependences.iter().filter(|dependence| dependence.consumer == member.nest) {
                let Some(lag) = wavefront.lag(dependence) else { continue };
                let origin = match dependence.vector().filter(|_| dependence.producer == member.nest) {
                    Some(vector) => format!("at distance ({})", join(vector, ", ")),
                    None => format!(
                        "from {} at ({})",
                        dependence.producer,
                        join(dependence.point.iter().map(show), ", ")
                    ),
                };
                writeln!(f, "{indent}    reads {} {origin}, written at k - {lag}", dependence.buffer)?;
            }
            for axis in member.free_axes().filter(|&axis| member.normal[axis] != 0) {
                let (sweep, back) = (member.sweep.unwrap_or(axis), member.normal[axis]);
                writeln!(f, "{indent}    neighbours lie one stride apart: i{axis} + 1, i{sweep} - {back}")?;
            }
        }
        Ok(())
    }
}
