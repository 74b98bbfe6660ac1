//! A resident kernel whose blocks cannot hear each other.

use std::collections::HashMap;

use wavefold::models::Kind;
use wavefold_codegen::{Command, Parameter};
use wavefold_runtime::cuda::{Gpu, LaunchShape, compile};

use super::harness::{check_on_gpu, target};
use crate::common::trial::Trial;

/// Garbage in its workspace gives each block another epoch, so that no tag is ever the one expected.
#[test]
#[ignore = "needs a GPU"]
fn gpu_a_wait_that_cannot_end_gives_up_and_raises_the_error_flag() {
    check_on_gpu([Trial { clusters: false, ..Trial::of_kind(Kind::Lstm, [8, 16, 40, 3]) }], |trial| {
        let (gpu, target) = (Gpu::open(0)?, target());
        let (plan, sizes) = (trial.plan(&target)?, wavefold::internal::bind(&trial.model, &trial.inputs)?);
        let [Command::Launch(launch)] = &plan.commands(&sizes)[..] else {
            return Err("not one launch".into());
        };
        let (kernel, error_flag, mut memory) =
            (&plan.kernels[launch.kernel], gpu.host_flag()?, HashMap::new());
        for storage in plan.storage() {
            // The first word stays zero: the flag that releases every wait is no longer than that.
            let garbage = Vec::from_iter((0..plan.bytes(storage, &sizes) / 4).map(|word| word as f32));
            let held = gpu.alloc(size_of_val(&garbage[..]))?;
            gpu.upload(&held, 0, &garbage)?;
            memory.insert(storage, held);
        }
        let args = kernel.parameters().map(|parameter| match parameter {
            Parameter::Storage(storage) => memory[&storage].address(),
            Parameter::Size(size) => sizes[size] as u64,
            Parameter::Integer(position) => launch.integers[position] as u64,
            Parameter::ErrorFlag => error_flag.address(),
        });
        let shape = LaunchShape {
            shared_bytes: kernel.blocks.shared_bytes as u32,
            cooperative: true,
            ..LaunchShape::new([launch.blocks as u32, 1, 1], kernel.blocks.threads as u32)
        };
        let function = gpu.load(&compile(&plan.cuda(), &target.arch)?.code)?.function(&kernel.name)?;
        // SAFETY: the plan sized the memory, and nothing that the kernel reads from it becomes an address.
        unsafe { gpu.launch(&function, &shape, &Vec::from_iter(args)) }?;
        gpu.synchronize()?;
        if error_flag.get() == 0 { Err("the error flag was not raised".into()) } else { Ok(()) }
    });
}
