//! Other orders for a wavefront: layer by layer, with each recurrence apart from the parallel work around it.

use super::{Member, Schedule, Stage, Wavefront, storage};
use crate::nests::{Leaving, NestId, Nests, Piece};
use crate::{Extent, Verify};

/// A schedule in which one stage has been replaced. Nests and buffers keep their ids, and new ones follow them.
pub struct Separated {
    /// The whole schedule.
    pub schedule: Schedule,
    /// The stages of its `run` that are new.
    pub stages: std::ops::Range<usize>,
    /// Every linear scan in those. Each is the only member of a wavefront.
    pub scans: Vec<NestId>,
}

impl Schedule {
    /// Takes this stage of `run` apart, if it has carries and all of them are linear.
    ///
    /// No sum of a carry may have more than `most_coupled` terms.
    pub fn separate(&self, stage: usize, most_coupled: usize) -> Option<Separated> {
        self.take_apart(stage, |nests, nest, time, layer| nests.split_linear(nest, time, layer, most_coupled))
            .filter(|separated| !separated.scans.is_empty())
    }

    /// Takes this stage of `run` apart so that each layer multiplies its inputs for all steps, runs its steps, and
    /// then multiplies its results.
    pub fn layer_by_layer(&self, stage: usize) -> Option<Separated> {
        self.take_apart(stage, |nests, nest, time, layer| {
            nests.split_parallel(nest, time, layer, Leaving::AllThatMixes)
        })
    }

    /// The same for large states: each layer projects its inputs for all steps, and does all else in its steps.
    pub fn projections_first(&self, stage: usize) -> Option<Separated> {
        self.take_apart(stage, |nests, nest, time, layer| {
            nests.split_parallel(nest, time, layer, Leaving::Projections)
        })
    }

    /// `split` is given each nest, with its axes of time and of layers.
    fn take_apart(
        &self,
        stage: usize,
        split: impl Fn(&mut Nests, NestId, usize, Option<usize>) -> Option<Vec<Piece>>,
    ) -> Option<Separated> {
        let Stage::Wavefront(wavefront) = &self.run[stage] else { return None };
        wavefront.members[0].sweep?;
        let position = |nest: NestId| wavefront.members.iter().position(|member| member.nest == nest);
        let dependences = self.nests.dependences();
        let mut inside = dependences.iter().filter_map(|d| position(d.producer).zip(position(d.consumer)));
        // Nests that need each other are the parts of one layer, and so share its loop.
        let shares_loop = inside.any(|(producer, consumer)| producer > consumer);

        let (mut nests, mut stages, mut scans) = (self.nests.clone(), Vec::new(), Vec::new());
        for member in &wavefront.members {
            let (time, axes) = (member.sweep?, &self.nests.nests[member.nest].axes);
            let bound: Vec<_> = member.free_axes().filter(|&axis| member.normal[axis] != 0).collect();
            let layer = match bound[..] {
                [] => None,
                [layer] if matches!(axes[layer].extent, Extent::Fixed(_)) => Some(layer),
                _ => return None,
            };
            let body = split(&mut nests, member.nest, time, layer)?.into_iter().map(|piece| {
                let (nest, sweep) = match piece {
                    Piece::Parallel(nest) => (nest, None),
                    Piece::Recurrence(nest) => (nest, Some(time)),
                    Piece::Scan(nest) => {
                        scans.push(nest);
                        (nest, Some(time))
                    }
                };
                let normal = (0..axes.len()).map(|axis| i64::from(Some(axis) == sweep)).collect();
                let member = Member { nest, bound: bound.clone(), normal, offset: 0, sweep };
                Stage::Wavefront(Wavefront { members: vec![member] })
            });
            match (layer, stages.last_mut()) {
                (Some(layer), Some(Stage::Loop { extent, body: earlier }))
                    if shares_loop && *extent == axes[layer].extent =>
                {
                    earlier.extend(body)
                }
                (Some(layer), _) => {
                    stages.push(Stage::Loop { extent: axes[layer].extent, body: body.collect() })
                }
                (None, _) => stages.extend(body),
            }
        }
        (!shares_loop || matches!(stages[..], [Stage::Loop { .. }])).then_some(())?;
        let run = [&self.run[..stage], &stages, &self.run[stage + 1..]].concat();
        let rings = storage::assign(&mut nests, self.prepare.iter().chain(&run));
        let schedule = Self { nests, prepare: self.prepare.clone(), run, rings, alternatives: Vec::new() };
        // They may need each other in a way that no order within a layer serves.
        let schedule = if shares_loop {
            schedule.verify().ok().map(|()| schedule)?
        } else {
            schedule.verified_after("separate")
        };
        Some(Separated { schedule, stages: stage..stage + stages.len(), scans })
    }
}
