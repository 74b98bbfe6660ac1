//! Where warpgroups find their operands pre-tiled, so that no launch has to gather them if it can be helped.
//!
//! What the wavefront computes is stored in a *pre-tiled copy* of its buffer as well, and what comes from outside is
//! converted before it begins. Any other operand is gathered at each hyperplane.

use std::collections::{BTreeMap, BTreeSet};

use wavefold_ir::Op;
use wavefold_ir::nests::{Access, BufferId, NestId, NodeId, Source};
use wavefold_ir::schedule::{Coordinate, Member, Schedule, Wavefront};

use super::tiling::Tiling;
use crate::cell::matmuls::packable;
use crate::cell::pre_tiled::{Conversion, PreTiledOperands};
use crate::context::Context;
use crate::cuda::Expr;
use crate::emit::{KernelBuilder, PlanBuilder};

#[derive(Default)]
pub(super) struct Operands {
    pre_tiled_copies: BTreeMap<BufferId, PreTiledOperands>,
    pub conversions: Vec<Conversion>,
    /// The reads that need no gathering.
    direct: BTreeSet<(NestId, NodeId)>,
}

impl Operands {
    pub fn new(plan: &mut PlanBuilder, wavefront: &Wavefront, tiling: Tiling) -> Self {
        let (mut operands, nests) = (Self::default(), &plan.context.schedule.nests);
        let writers = nests.writers();
        let writer = |access: &Access| {
            writers[access.buffer].and_then(|(nest, value)| Some((wavefront.member(nest)?, value)))
        };
        for member in wavefront.members.iter().filter(|member| member.sweep.is_some()) {
            let (nest, (rows, _)) = (&nests.nests[member.nest], member.rows_and_cells(nests));
            let packed =
                nest.matmuls().filter(|&(matmul, ..)| packable(plan.context, nest, matmul).is_some());
            for operand in packed.map(|(_, left, _)| left).collect::<BTreeSet<_>>() {
                let node = &nest.cell[operand];
                let Some(source) = node.source().filter(|_| node.shape.rows() == 1) else { continue };
                let form = tiling.form(plan.context, node.shape.width());
                let (inside, outside): (Vec<_>, Vec<_>) =
                    source.accesses().partition(|access| writer(access).is_some());
                let has_pre_tiled_copy = |access: &&Access| {
                    writer(access).is_some_and(|(producer, value)| {
                        let mut matmuls = nest.matmuls().filter(|&(_, left, _)| left == operand);
                        let fits = plan.context.ranges.is_bounded(producer.nest, value)
                            && matmuls.all(|(matmul, ..)| plan.context.ranges.meets_bias(nest, matmul));
                        (fits || !form.format.is_scaled())
                            && keeps_rows(&plan.context.schedule, producer, member, access)
                    })
                };
                let converted = match &inside[..] {
                    [] => vec![source.clone()],
                    _ if inside.iter().all(has_pre_tiled_copy)
                        && source.choosing_axes().iter().all(|axis| !rows.contains(axis)) =>
                    {
                        outside.into_iter().cloned().map(Source::At).collect()
                    }
                    _ => continue,
                };
                for access in inside {
                    operands.pre_tiled_copies.entry(access.buffer).or_insert_with(|| {
                        let points =
                            apart_from(&rows, &plan.context.schedule, access).map(|it| it.extent).collect();
                        let rows = rows.iter().map(|&axis| nest.axes[axis].extent).collect();
                        PreTiledOperands::new(plan, &nests.buffers[access.buffer].name, form, points, rows)
                    });
                }
                for source in converted {
                    if operands.conversion(member.nest, &source).is_none() {
                        operands.conversions.push(Conversion::new(plan, member, source, form));
                    }
                }
                operands.direct.insert((member.nest, operand));
            }
        }
        operands
    }

    fn conversion(&self, nest: NestId, source: &Source) -> Option<&Conversion> {
        self.conversions.iter().find(|conversion| (conversion.nest(), &conversion.source) == (nest, source))
    }

    pub fn is_direct(&self, nest: NestId, operand: NodeId) -> bool {
        self.direct.contains(&(nest, operand))
    }

    /// Whether a buffer has a pre-tiled copy, and nothing reads the buffer itself.
    pub fn replaces(&self, context: &Context, buffer: BufferId) -> bool {
        let reads_pre_tiled_copy = |id: NestId, read: NodeId| {
            let nest = &context.schedule.nests.nests[id];
            let mut users = nest.cell.iter().filter(|(_, user)| user.args().contains(&read));
            self.is_direct(id, read)
                && nest.writes.iter().all(|write| write.value != read)
                && users.all(|(user, node)| {
                    node.op() == Some(&Op::MatMul) && packable(context, nest, user).is_some()
                })
        };
        self.pre_tiled_copies.contains_key(&buffer)
            && context.schedule.nests.nests.iter().all(|(id, nest)| {
                nest.cell.iter().all(|(read, node)| {
                    node.memory().is_none_or(|source| source.accesses().all(|access| access.buffer != buffer))
                        || reads_pre_tiled_copy(id, read)
                })
            })
    }

    /// The pre-tiled form of what an access names, if its buffer has a pre-tiled copy. `rows` are the axes of its rows.
    pub fn pre_tiled_copy(
        &self,
        code: &mut KernelBuilder,
        access: &Access,
        rows: &[usize],
        point: &[Expr],
    ) -> Option<Expr> {
        let pre_tiled = self.pre_tiled_copies.get(&access.buffer)?;
        let position = code.position(apart_from(rows, &code.context.schedule, access), point);
        Some(pre_tiled.at(code, position))
    }

    /// The pre-tiled operand that a direct operand's source yields at a point.
    pub fn pre_tiled(
        &self,
        code: &mut KernelBuilder,
        nest: NestId,
        source: &Source,
        rows: &[usize],
        point: &[Expr],
    ) -> Expr {
        if let Some(whole) = self.conversion(nest, source) {
            return whole.at(code, point);
        }
        code.choose(source, point, &|code, access| match self.conversion(nest, &Source::At(access.clone())) {
            Some(conversion) => conversion.at(code, point),
            None => self
                .pre_tiled_copy(code, access, rows, point)
                .expect("each case is converted or has a pre-tiled copy"),
        })
    }
}

/// The coordinates of an access that do not follow the rows.
fn apart_from(rows: &[usize], schedule: &Schedule, access: &Access) -> impl Iterator<Item = Coordinate> {
    schedule.coordinates(access).into_iter().filter(|it| it.index.axes().all(|axis| !rows.contains(&axis)))
}

/// Whether each row of the reader reads the same row of the producer.
fn keeps_rows(schedule: &Schedule, producer: &Member, reader: &Member, access: &Access) -> bool {
    let nests = &schedule.nests;
    let [(written, _), (read, _)] = [producer, reader].map(|member| member.rows_and_cells(nests));
    let extent = |member: &Member, axis: usize| nests.nests[member.nest].axes[axis].extent;
    written.len() == read.len()
        && access.index.iter().enumerate().all(|(axis, index)| {
            match written.iter().position(|&row| row == axis) {
                Some(row) => {
                    index.as_axis() == Some(read[row]) && extent(producer, axis) == extent(reader, read[row])
                }
                None => index.axes().all(|axis| !read.contains(&axis)),
            }
        })
}
