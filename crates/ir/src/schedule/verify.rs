//! Checks, for all sizes at once, that every read comes after its write and before its ring slot is reused.

use super::storage::outermost;
use super::{Schedule, Stage};
use crate::nests::{Dependence, NestId};
use crate::{Affine, Verify, ensure};

impl Verify for Schedule {
    fn verify(&self) -> Result<(), String> {
        self.nests.verify()?;
        let stages: Vec<_> = self.prepare.iter().chain(&self.run).cloned().collect();
        let mut members: Vec<_> = stages.iter().flat_map(Stage::members).map(|member| member.nest).collect();
        members.sort();
        ensure!(members.into_iter().eq(self.nests.nests.ids()), "some nest does not run exactly once");
        for dependence in self.nests.dependences() {
            let Dependence { producer, consumer, buffer, .. } = dependence;
            ensure!(
                is_ordered(&stages, &dependence, 0),
                "{consumer} reads {buffer} before {producer} writes it"
            );
            if let Some(ring) = &self.rings[buffer] {
                let mut stage = position(&stages, producer).map(|at| &stages[at]);
                if ring.is_per_chunk {
                    let body = stage
                        .and_then(|stage| stage.chunk(&self.nests))
                        .filter(|_| dependence.point[0] == Affine::axis(0));
                    stage = body.and_then(|body| Some(&body[position(body, producer)?]));
                }
                let lag = stage.and_then(|stage| outermost(stage, ring.is_per_chunk.into()).lag(&dependence));
                ensure!(
                    lag.is_some_and(|lag| lag < ring.window as i64),
                    "{buffer} is overwritten before {consumer} reads it"
                );
            }
        }
        Ok(())
    }
}

fn position(stages: &[Stage], nest: NestId) -> Option<usize> {
    stages.iter().position(|stage| stage.members().iter().any(|member| member.nest == nest))
}

fn is_ordered(stages: &[Stage], dependence: &Dependence, depth: usize) -> bool {
    let (first, second) = (position(stages, dependence.producer), position(stages, dependence.consumer));
    let Some(stage) = first.filter(|_| first == second).map(|at| &stages[at]) else { return first < second };
    match stage {
        Stage::Wavefront(wavefront) => wavefront.lag(dependence) >= Some(1),
        Stage::Loop { body, .. } => {
            let members = stage.members();
            let axis = |nest| {
                members.iter().find(|member| member.nest == nest).map_or(0, |member| member.bound[depth])
            };
            let distance =
                Affine::axis(axis(dependence.consumer)) - dependence.point[axis(dependence.producer)].clone();
            match dependence.pinned(&distance).as_constant() {
                Some(0) => is_ordered(body, dependence, depth + 1),
                distance => distance > Some(0),
            }
        }
    }
}
