//! Foreign calls on the CPU.

use std::slice;
use std::sync::Arc;

use wavefold_ir::nests::BufferKind;
use wavefold_ir::program::{InputId, Program};
use wavefold_ir::schedule::Schedule;
use wavefold_ir::{Arena, DType, Id};

use super::{Signature, Transfer};
use crate::Result;
use wavefold_cpu::{Call, Executor, Tuning, Vectors, zeros};

/// The dtype and bytes of a foreign weight.
type HeldWeight = (DType, Vec<u8>);

/// A model whose weights come with each call. It packs them again only if their bytes have changed.
pub struct CpuHost {
    program: Arc<Program>,
    schedule: Arc<Schedule>,
    /// With the weights that it was made from.
    executor: Option<(Executor, Vec<HeldWeight>)>,
    /// The code and memory of the latest call, with its threads.
    latest: Option<(Call, usize)>,
}

impl CpuHost {
    /// Nothing is done before the first call.
    pub fn new(program: Arc<Program>, schedule: Arc<Schedule>) -> Self {
        Self { program, schedule, executor: None, latest: None }
    }

    /// Computes the outputs. Those that are whole arrays as the model holds them are used where they lie, as are such inputs.
    ///
    /// # Safety
    ///
    /// Each address must be aligned host memory that holds its piece. Nothing else may use an output or write to an
    /// input meanwhile.
    pub unsafe fn run(
        &mut self,
        signature: &Signature,
        inputs: &[u64],
        outputs: &[u64],
        threads: usize,
    ) -> Result<()> {
        signature.check_addresses(inputs, outputs)?;
        // SAFETY: the caller vouches for the inputs.
        let executor = unsafe { self.executor_for(signature, inputs) }?;
        let known =
            self.latest.take().filter(|(call, had)| *call.sizes() == signature.sizes && *had == threads);
        let mut call = match known {
            Some((call, _)) => call.with_weights_of(&executor),
            None => executor.call(&signature.sizes, Tuning::new(threads))?,
        };
        let program = &self.program;
        let words = |value| program.ty(value).words(&signature.sizes);
        let (mut staged, mut sources) = (Vec::new(), program.inputs.map(|_| &[][..]));
        for buffer in self.schedule.nests.buffers.values() {
            let BufferKind::Input(input) = buffer.kind else { continue };
            let length = words(program.inputs[input].value);
            let address = match signature.of_input(input)[..] {
                [(index, piece)] if piece.is_all_of(length * size_of::<f32>()) => inputs[index],
                _ => {
                    // SAFETY: as above.
                    staged.push(unsafe { gather(signature, inputs, input, length) }?);
                    staged[staged.len() - 1].as_ptr() as u64
                }
            };
            // SAFETY: this is the caller's array, or a staged one that outlives the call.
            sources[input] = unsafe { slice::from_raw_parts(address as *const f32, length) };
        }
        let (mut exports, mut targets) = (Vec::new(), Arena::default());
        for (id, output) in program.outputs.iter() {
            let (length, pieces) = (words(output.value), signature.of_output(id));
            let address = match pieces[..] {
                [(index, piece)] if piece.is_all_of(length * size_of::<f32>()) => outputs[index],
                _ => {
                    let address = staged.push_mut(zeros(length)?).as_mut_ptr() as u64;
                    exports.extend(
                        pieces.iter().map(|(at, piece)| Transfer::exporting(piece, outputs[*at], address)),
                    );
                    address
                }
            };
            // SAFETY: as for the sources.
            targets.push(unsafe { slice::from_raw_parts_mut(address as *mut f32, length) });
        }
        call.run(&|input| sources[input], &mut targets)?;
        // SAFETY: each goes from a staged array to one of the caller's.
        exports.iter().for_each(|export| unsafe { export.run_on_host() });
        self.latest = Some((call, threads));
        Ok(())
    }

    /// The executor with the weights at these addresses.
    unsafe fn executor_for(&mut self, signature: &Signature, inputs: &[u64]) -> Result<Executor> {
        let given = signature.inputs.iter().zip(inputs).filter_map(|(piece, &address)| {
            let piece = piece.filter(|piece| self.program.inputs[piece.array].is_weight)?;
            let bytes = piece.elements() * piece.dtype.bytes();
            // SAFETY: as for `run`.
            Some((piece.dtype, unsafe { slice::from_raw_parts(address as *const u8, bytes) }))
        });
        if let Some((executor, held)) = &self.executor
            && given.clone().eq(held.iter().map(|(dtype, bytes)| (*dtype, &bytes[..])))
        {
            return Ok(executor.clone());
        }
        let weights = self.program.inputs.iter().map(|(id, input)| match input.is_weight {
            // SAFETY: as for `run`.
            true => unsafe {
                gather(signature, inputs, id, self.program.ty(input.value).words(&signature.sizes))
            },
            false => Ok(Vec::new()),
        });
        let weights = weights.collect::<Result<Vec<_>>>()?;
        let weight = |input: InputId| &weights[input.index()][..];
        let executor = match &self.executor {
            Some((executor, _)) => executor.with_weights(&weight)?,
            None => Executor::new(self.schedule.clone(), Vectors::chosen()?, &weight)?,
        };
        self.executor =
            Some((executor.clone(), given.map(|(dtype, bytes)| (dtype, bytes.to_vec())).collect()));
        Ok(executor)
    }
}

/// One of the model's arrays, from its pieces.
unsafe fn gather(signature: &Signature, inputs: &[u64], input: InputId, length: usize) -> Result<Vec<f32>> {
    let mut array = zeros(length)?;
    for (index, piece) in signature.of_input(input) {
        // SAFETY: the piece lies within the array, and the caller of `run` vouches for its address.
        unsafe { Transfer::importing(&piece, inputs[index], array.as_mut_ptr() as u64).run_on_host() };
    }
    Ok(array)
}
