//! Roughly how long a wavefront takes through its index maps.

use wavefold_ir::schedule::Wavefront;

use super::Division;
use super::pieces::{loaded, totals};
use super::tasks::{Cell, Kind, Task};
use crate::context::Context;
use crate::hardware::costs::mapped::{BYTES_PER_US_AND_SM, LAUNCH_US, TERMS_PER_US_AND_SM, TURN_US};

impl Division {
    pub fn estimate_us(&self, context: &Context, wavefront: &Wavefront) -> f64 {
        let launches = self.launches().into_iter().map(|tasks| {
            let multiplying = tasks.iter().map(|(_, task)| match &task.kind {
                Kind::Products(products) => products.shape().us / tasks.len() as f64,
                _ => 0.0,
            });
            let turns = tasks
                .iter()
                .map(|(_, task)| if let Kind::Teams(teams) = task.kind { teams.turns() } else { 0 });
            let busy: f64 = tasks.iter().map(|(cell, task)| busy_us(context, cell, task)).sum();
            LAUNCH_US + multiplying.sum::<f64>() + busy.max(turns.max().unwrap_or(0) as f64 * TURN_US)
        });
        wavefront.steps(&context.schedule.nests, &context.sizes) as f64 * launches.sum::<f64>()
    }
}

/// That of the whole GPU, apart from matmuls.
fn busy_us(context: &Context, cell: &Cell, task: &Task) -> f64 {
    let values = || task.outputs.iter().map(|output| output.value);
    let summands = if let Kind::Teams(teams) = task.kind {
        teams.terms * totals(&task.terms, &task.outputs).len()
    } else {
        0
    };
    let stores: usize = task.outputs.iter().map(|output| output.piece.targets.len()).sum();
    let bytes = (loaded(&task.terms, values()).len() + stores + summands) * size_of::<f32>();
    let terms = task.terms.users(values()).len() + 2 * summands;
    let elements: f64 =
        cell.points(context).into_iter().chain([task.elements()]).map(|count| count as f64).product();
    elements * (bytes as f64 / BYTES_PER_US_AND_SM).max(terms as f64 / TERMS_PER_US_AND_SM)
        / context.request.target.sm_count as f64
}
