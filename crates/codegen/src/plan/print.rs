//! A plan as a report.

use std::fmt::{self, Display, Formatter};

use wavefold_ir::join;

use super::stages::{PlannedStage, Rejection, Work};
use super::whole::Plan;
use crate::cuda::identifier;

impl Work {
    fn lines(&self) -> Vec<String> {
        let mut lines = self.notes.clone();
        if let Some(short) = &self.short_calls {
            lines.push(format!("or, with up to {} steps:", short.longest));
            lines.extend(short.work.lines().iter().map(|line| format!("  {line}")));
        }
        lines.extend(
            self.faster_ways().map(|Rejection { way, reason, .. }| format!("  not {way}, because {reason}")),
        );
        lines
    }
}

impl Plan {
    fn show_stages(&self, f: &mut Formatter<'_>, stages: &[PlannedStage], indent: usize) -> fmt::Result {
        stages.iter().try_for_each(|stage| match stage {
            PlannedStage::Work(work) => {
                work.lines().iter().try_for_each(|line| writeln!(f, "{:indent$}{line}", ""))
            }
            PlannedStage::Enclosed => Ok(()),
            PlannedStage::Loop { extent, body, .. } => {
                let extent = extent.show(&self.schedule.nests.sizes);
                writeln!(f, "{:indent$}loop over {extent}, one iteration at a time:", "")?;
                self.show_stages(f, body, indent + 2)
            }
        })
    }
}

impl Display for Plan {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (request, target) = (&self.request, &self.request.target);
        writeln!(
            f,
            "{} in {} for {} with {} SMs",
            identifier(&request.name),
            request.precision,
            target.arch,
            target.sm_count
        )?;
        let sizes =
            self.schedule.nests.sizes.iter().map(|(size, name)| format!("{name} = {}", self.sizes[size]));
        if self.sizes.values().next().is_some() {
            writeln!(
                f,
                "planned for {}; it runs any sizes, and scans get a typical length",
                join(sizes, ", ")
            )?;
        }
        writeln!(f, "\nonce:")?;
        self.show_stages(f, &self.prepare, 2)?;
        for kernel in self.packing.iter().map(|launch| &self.kernels[launch.kernel]) {
            writeln!(f, "  {}", kernel.summary())?;
        }
        writeln!(f, "\neach call:")?;
        self.show_stages(f, &self.run, 2)?;
        writeln!(f, "\nmemory in bytes, at those sizes:")?;
        self.storage().into_iter().try_for_each(|storage| {
            let kind = if self.holds_weights(storage) { " (weights)" } else { "" };
            writeln!(f, "  {:>12}  {}{kind}", self.bytes(storage, &self.sizes), self.name(storage))
        })
    }
}
