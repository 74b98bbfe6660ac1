//! From a schedule and the sizes of a call to loaded kernels.

use std::sync::Arc;

use wavefold_codegen::{Command, Plan, Ranges, Request, Storage, plan, typical_sizes};
use wavefold_ir::Sizes;
use wavefold_ir::nests::BufferKind;
use wavefold_ir::schedule::Schedule;

use super::loaded::{Code, Loaded, launch_shape};
use super::parallel::in_parallel;
use super::probe::{Probe, architecture};
use crate::cuda::{Compiled, Gpu, LaunchShape, compile_cached};
use crate::{Error, Result};

/// Kernels count steps and rows in 32 bits, several to an element.
const LARGEST_SIZE: usize = 1 << 28;

/// Plans and compiles one model for one GPU.
pub(super) struct Compiler {
    pub gpu: Gpu,
    pub schedule: Arc<Schedule>,
    pub ranges: Ranges,
    pub request: Request,
    probe: Probe,
}

impl Compiler {
    pub fn new(gpu: &Gpu, schedule: Arc<Schedule>, ranges: Ranges, request: Request) -> Result<Self> {
        Ok(Self { gpu: gpu.clone(), probe: Probe::load(gpu, &request.target)?, schedule, ranges, request })
    }

    /// The sizes that the plan for such a call is made for.
    pub fn typical_sizes(&self, sizes: &Sizes) -> Result<Sizes> {
        if let Some((size, value)) = sizes.iter().find(|(_, value)| !(1..=LARGEST_SIZE).contains(*value)) {
            let name = &self.schedule.nests.sizes[size];
            return Err(Error::InvalidArgument(format!(
                "`{name}` is {value}, and a GPU takes 1 to {LARGEST_SIZE}"
            )));
        }
        Ok(typical_sizes(&self.schedule, sizes))
    }

    /// The plan of this rank. While the GPU refuses to run its blocks together, it plans for a smaller GPU.
    pub fn plan(&self, typical: &Sizes, rank: usize) -> Result<Plan> {
        self.plan_as(Request { rank, ..self.request.clone() }, typical)
    }

    pub fn plan_as(&self, mut request: Request, typical: &Sizes) -> Result<Plan> {
        while request.target.sm_count > 0 {
            let plan =
                plan(&self.schedule, &self.ranges, &request, typical).map_err(Error::InvalidArgument)?;
            let Some(refused) = self.refused_launch(&plan, typical)? else { return Ok(plan) };
            let (target, one_cluster) =
                (&mut request.target, LaunchShape { grid: [refused.cluster, 1, 1], ..refused });
            if refused.cluster > 1 && !self.probe.admits(&self.gpu, &one_cluster)? {
                target.resident_clusters[refused.cluster as usize] = 0;
            } else {
                let counts = target.resident_clusters.iter_mut().chain([&mut target.sm_count]);
                counts.for_each(|count| *count = *count * 3 / 4);
            }
        }
        Err(Error::LaunchRefused)
    }

    fn refused_launch(&self, plan: &Plan, typical: &Sizes) -> Result<Option<LaunchShape>> {
        let mut tried = Vec::new();
        // Only launches outside repeats have blocks that wait for each other.
        for command in plan.commands(typical) {
            let Command::Launch(launch) = command else { continue };
            let shape = launch_shape(plan, &launch)?;
            if (shape.cooperative || shape.cluster > 1) && !tried.contains(&shape) {
                if !self.probe.admits(&self.gpu, &shape)? {
                    return Ok(Some(shape));
                }
                tried.push(shape);
            }
        }
        Ok(None)
    }

    pub fn compile(&self, source: &str) -> Result<Compiled> {
        compile_cached(source, &architecture(&self.gpu, &self.request.target))
    }

    /// Many sizes come to the same kernels, which are then taken from a plan that is `known`.
    pub fn load<'k>(
        &self,
        plan: Plan,
        typical: Sizes,
        mut known: impl Iterator<Item = &'k Loaded>,
    ) -> Result<Loaded> {
        let source = plan.cuda();
        if let Some(other) = known.find(|other| other.kernels.source == source) {
            return Ok(other.with_plan(plan, typical));
        }
        let originals = plan.first_alike();
        let distinct = Vec::from_iter(originals.iter().filter(|(id, first)| id == *first).map(|(id, _)| id));
        let compiled = in_parallel(&distinct, |&id| Ok((id, self.compile(&plan.cuda_of(id))?)));
        let code = Code { originals, compiled: compiled.into_iter().collect::<Result<_>>()? };
        Loaded::new(&self.gpu, plan, typical, code, source)
    }

    /// What some memory is to the model, or None if a plan has added it.
    pub fn kind(&self, storage: Storage) -> Option<&BufferKind> {
        let Storage::Buffer(buffer) = storage else { return None };
        self.schedule.nests.buffers.get(buffer).map(|buffer| &buffer.kind)
    }
}
