//! The invariants of a plan.

use wavefold_ir::{Verify, ensure};

use super::commands::Command;
use super::whole::Plan;
use crate::cuda::Parameter;

impl Verify for Plan {
    fn verify(&self) -> Result<(), String> {
        for kernel in self.kernels.values() {
            ensure!(kernel.blocks.threads <= 1024, "{} has too many threads", kernel.name);
            ensure!(
                kernel.blocks.shared_bytes <= self.request.target.shared_bytes,
                "{} has too much shared memory",
                kernel.name
            );
        }
        let smallest = self.sizes.map(|_| 1);
        for command in self.preparation(&smallest).into_iter().chain(self.commands(&smallest)) {
            let Command::Launch(launch) = command else { continue };
            let kernel = &self.kernels[launch.kernel];
            let integers =
                kernel.parameters().filter(|parameter| matches!(parameter, Parameter::Integer(_))).count();
            ensure!(
                integers == launch.integers.len(),
                "a launch of {} passes the wrong number of integers",
                kernel.name
            );
            ensure!(
                launch.blocks > 0 && launch.blocks % kernel.blocks.cluster == 0,
                "{} has a broken grid",
                kernel.name
            );
        }
        Ok(())
    }
}
