//! The last pass: has each chosen candidate emit its kernels and launches, and collects them into the plan.

use std::collections::BTreeSet;

use super::ranking::{Entry, GENERATORS};
use super::select::{Choice, Selected, ShortWay};
use crate::context::Context;
use crate::emit::{Emitted, PlanBuilder};
use crate::generator::is_recurrent;
use crate::plan::{BufferUse, Formula, Layout, Plan, PlannedStage, ShortCalls, Work};

/// `prepare` is the work on weights, and `run` that of a call.
pub(super) fn emit(context: &Context, prepare: &[Selected], run: &[Selected]) -> Plan {
    let mut emitter = Emitter::default();
    let prepare = emitter.stages(&context.for_weights(), prepare, &[]);
    let run = emitter.stages(context, run, &[]);

    let Emitted { kernels, scratch, packing, mut prelude, .. } = emitter.emitted;
    let used = GENERATORS.iter().filter(|generator| emitter.generators.contains(generator.name()));
    prelude.files.extend(used.flat_map(|generator| generator.prelude()));
    let buffers = context.constant.iter().map(|(buffer, &holds_weights)| BufferUse {
        element_bytes: context.buffers.element_bytes(&context.schedule.nests, buffer),
        holds_weights,
    });
    Plan {
        schedule: context.schedule.clone(),
        request: context.request.clone(),
        sizes: context.sizes.clone(),
        kernels,
        prelude,
        buffers: buffers.collect(),
        scratch,
        prepare,
        packing,
        run,
    }
}

#[derive(Default)]
struct Emitter {
    emitted: Emitted,
    /// The names of those that have emitted something.
    generators: BTreeSet<&'static str>,
}

impl Emitter {
    /// `loops` has the indices of the loops around the stages.
    fn stages(&mut self, context: &Context, stages: &[Selected], loops: &[Formula]) -> Vec<PlannedStage> {
        let each = stages.iter().map(|stage| match stage {
            Selected::Chosen(choice) => PlannedStage::Work(self.choice(context, choice, loops).into()),
            Selected::Enclosed => PlannedStage::Enclosed,
            Selected::Loop { extent, body } => {
                let index = self.emitted.variables.push(());
                let body = self.stages(context, body, &[loops, &[Formula::Variable(index)]].concat());
                PlannedStage::Loop { index, extent: *extent, body }
            }
        });
        each.collect()
    }

    fn choice(&mut self, context: &Context, choice: &Choice, loops: &[Formula]) -> Work {
        let mut work = |Entry { generator, candidate, .. }: &Entry| {
            self.generators.insert(generator.name());
            let mut plan = PlanBuilder::new(context, &mut self.emitted, loops);
            candidate.emit(&mut plan);
            let layout = Layout { is_rewritten: choice.is_rewritten, ..candidate.layout() };
            let is_recurrent = is_recurrent(&choice.wavefront);
            Work { layout, is_recurrent, manner: generator.manner(), ..plan.finish() }
        };
        let usual = work(&choice.entry);
        let short_calls = choice.for_short_calls.as_ref().map(|&ShortWay { ref entry, length, longest }| {
            ShortCalls { length, longest, work: work(entry) }.into()
        });
        Work { rejections: choice.rejections.clone(), short_calls, ..usual }
    }
}
