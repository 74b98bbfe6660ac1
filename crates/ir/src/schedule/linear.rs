//! Other orders for a wavefront: layer by layer, with each recurrence apart from the parallel work around it.

use super::{Member, Schedule, Stage, Wavefront, storage};
use crate::nests::{LinearScan, NestId, Nests, Piece};
use crate::{Extent, Verify};

/// A schedule in which one stage has been replaced. Nests and buffers keep their ids, and new ones follow them.
pub struct Separated {
    /// The whole schedule.
    pub schedule: Schedule,
    /// The stages of its `run` that are new.
    pub stages: std::ops::Range<usize>,
    /// Every linear scan in those. Each is the only member of a wavefront.
    pub scans: Vec<LinearScan>,
}

/// Splits a nest, given its axes of time and of layers.
type Split = fn(&mut Nests, NestId, usize, Option<usize>) -> Option<Vec<Piece>>;

impl Schedule {
    /// Takes this stage of `run` apart, if it has carries and all of them are linear.
    pub fn separate(&self, stage: usize) -> Option<Separated> {
        self.take_apart(stage, Nests::split_linear).filter(|separated| !separated.scans.is_empty())
    }

    /// Takes this stage of `run` apart so that each layer multiplies its inputs for all steps, runs its steps, and
    /// then multiplies its results.
    pub fn layer_by_layer(&self, stage: usize) -> Option<Separated> {
        self.take_apart(stage, Nests::split_parallel)
    }

    fn take_apart(&self, stage: usize, split: Split) -> Option<Separated> {
        let Stage::Wavefront(wavefront) = &self.run[stage] else { return None };
        wavefront.members[0].sweep?;
        let position = |nest: NestId| wavefront.members.iter().position(|member| member.nest == nest);
        let dependences = self.nests.dependences();
        let mut inside = dependences.iter().filter_map(|d| position(d.producer).zip(position(d.consumer)));
        inside.all(|(producer, consumer)| producer <= consumer).then_some(())?;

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
                        scans.push((nest, time));
                        (nest, Some(time))
                    }
                };
                let normal = (0..axes.len()).map(|axis| i64::from(Some(axis) == sweep)).collect();
                let member = Member { nest, bound: bound.clone(), normal, offset: 0, sweep };
                Stage::Wavefront(Wavefront { members: vec![member] })
            });
            match layer {
                Some(layer) => stages.push(Stage::Loop { extent: axes[layer].extent, body: body.collect() }),
                None => stages.extend(body),
            }
        }
        let run = [&self.run[..stage], &stages, &self.run[stage + 1..]].concat();
        let rings = storage::assign(&mut nests, self.prepare.iter().chain(&run));
        let scans = scans.into_iter().map(|(nest, time)| {
            let carries = nests.nests[nest].carries.iter().filter(|carry| carry.axis == time);
            LinearScan { nest, time, carries: carries.cloned().collect() }
        });
        let scans = scans.collect();
        let schedule = Self { nests, prepare: self.prepare.clone(), run, rings, alternatives: Vec::new() }
            .verified_after("separate");
        Some(Separated { schedule, stages: stage..stage + stages.len(), scans })
    }
}
