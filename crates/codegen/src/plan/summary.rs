//! A plan in a few plain lines: how each loop runs, and why not in a faster way.

use wavefold_ir::nests::Source;
use wavefold_ir::schedule::{Member, Stage, Wavefront};
use wavefold_ir::{Sizes, join};

use super::commands::Command;
use super::formula::Bindings;
use super::layout::Layout;
use super::stages::{PlannedStage, Rejection, Work};
use super::whole::{Plan, expanded};

/// A model of many loops is told by its first few.
const MOST_LOOPS: usize = 12;

impl Plan {
    /// How a call of these sizes runs.
    pub fn summary(&self, sizes: &Sizes) -> String {
        let nests = &self.schedule.nests;
        let given = nests.sizes.iter().filter(|&(size, _)| !nests.formulas.derives(size));
        let given = given.map(|(size, name)| format!(", {name} = {}", sizes[size]));
        let (arch, precision) = (&self.request.target.arch, self.request.precision);
        let mut lines = vec![format!("On an {arch} GPU, in {precision}{}:", join(given, ""))];

        let passes = match self.schedule.forward_stages() {
            Some(cut) => vec![("The forward pass", 0..cut), ("The backward pass", cut..self.run.len())],
            None => vec![("A call", 0..self.run.len())],
        };
        for (title, range) in passes {
            let (stages, planned) = (&self.schedule.run[range.clone()], &self.run[range]);
            lines.push(format!("{title} takes {}.", launches(count(&expanded(planned, sizes)))));
            let mut loops = Vec::new();
            for (stage, planned) in stages.iter().zip(planned) {
                let launches = || launches(count(&expanded(std::slice::from_ref(planned), sizes)));
                loops.extend(self.tell(stage, planned, sizes).map(|mut lines| {
                    lines[0] += &format!(" ({}).", launches());
                    lines
                }));
            }
            let loops = Vec::from_iter(loops.chunk_by(|a, b| a == b).map(|alike| {
                let count =
                    (alike.len() > 1).then(|| format!("  There are {} such loops in a row.", alike.len()));
                alike[0].iter().cloned().chain(count)
            }));
            let untold = loops.len().saturating_sub(MOST_LOOPS);
            lines.extend(loops.into_iter().take(MOST_LOOPS).flatten().map(|line| format!("  {line}")));
            lines.extend((untold > 0).then(|| format!("  The plan has {untold} more loops.")));
        }
        if let preparation @ 1.. = count(&self.preparation(sizes)) {
            lines.push(format!("Preparing the weights takes {}.", launches(preparation)));
        }
        lines.iter().map(|line| format!("{line}\n")).collect()
    }

    /// The lines of a stage that is a loop. The first has no full stop.
    fn tell(&self, stage: &Stage, planned: &PlannedStage, sizes: &Sizes) -> Option<Vec<String>> {
        match (stage, planned) {
            (Stage::Wavefront(wavefront), PlannedStage::Work(work)) if work.is_recurrent => {
                Some(self.tell_work(wavefront, work, sizes))
            }
            (Stage::Loop { extent, body }, PlannedStage::Loop { body: planned, .. }) => {
                let inner =
                    body.iter().zip(planned).filter_map(|(it, planned)| self.tell(it, planned, sizes));
                let inner = inner.take(MOST_LOOPS).flat_map(|mut lines| {
                    lines[0].push('.');
                    lines
                });
                let (place, count) = (self.place(stage.members()), extent.get(sizes));
                let own = format!(
                    "A loop{place} runs its {count} iterations one after another, each as several stages"
                );
                Some([own].into_iter().chain(inner.map(|line| format!("  {line}"))).collect())
            }
            _ => None,
        }
    }

    /// Where the user computes what these nests carry, or else what they store.
    fn place<'a>(&self, members: impl IntoIterator<Item = &'a Member>) -> String {
        let nests = Vec::from_iter(members.into_iter().map(|member| &self.schedule.nests.nests[member.nest]));
        let carried = nests.iter().flat_map(|nest| nest.carries.iter().map(|carry| &nest.cell[carry.next]));
        let stored = nests.iter().flat_map(|nest| nest.writes.iter().map(|write| &nest.cell[write.value]));
        carried.chain(stored).map(|node| node.label.at()).find(|place| !place.is_empty()).unwrap_or_default()
    }

    fn tell_work(&self, wavefront: &Wavefront, work: &Work, sizes: &Sizes) -> Vec<String> {
        let place = self.place(&wavefront.members);
        let running = work.in_call(&Bindings::new(sizes));
        let mut lines = vec![format!("A loop{place} runs {}", running.manner)];
        if !std::ptr::eq(running, work) {
            lines.push(format!("  In longer calls it runs {}.", work.manner));
        }
        // A loop that is one launch already could gain only from weights on chip, or from chunks.
        let (nests, is_constant) = (&self.schedule.nests.nests, self.schedule.nests.constant_buffers());
        let has_weights = wavefront.members.iter().map(|member| &nests[member.nest]).any(|nest| {
            let matrices = nest.matmuls().filter_map(|(.., matrix)| nest.cell[matrix].source());
            matrices.flat_map(Source::accesses).any(|access| is_constant[access.buffer])
        });
        let refusals = work.faster_ways().filter(|rejection| match rejection.way {
            Rejection::IN_CHUNKS => true,
            Layout::RESIDENT => rejection.is_refusal && has_weights,
            _ => rejection.is_refusal && work.layout.generator == Layout::STEPPED,
        });
        lines.extend(refusals.map(|Rejection { way, reason, .. }| format!("  Not {way}, because {reason}.")));
        lines
    }
}

fn count(commands: &[Command]) -> usize {
    commands.iter().map(Command::launches).sum()
}

fn launches(count: usize) -> String {
    format!("{count} {}", if count == 1 { "launch" } else { "launches" })
}
