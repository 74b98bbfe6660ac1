//! Keeps an executor for the CPU up to date with weights that another framework owns, and may change at any time.

use std::slice;
use std::sync::Arc;

use wavefold_cpu::{Call, Executor, Loader, ThreadPool, Vectors};
use wavefold_ir::DType;
use wavefold_ir::program::{InputId, Program};
use wavefold_ir::schedule::Schedule;

use super::Signature;
use super::transfer::gather;
use crate::Result;

pub(super) struct ForeignWeights {
    program: Arc<Program>,
    schedule: Arc<Schedule>,
    pool: ThreadPool,
    loader: Option<Loader>,
    executor: Option<Executor>,
    /// The dtype and bytes of each weight that the executor was made from.
    copies: Vec<(DType, Vec<u8>)>,
}

impl ForeignWeights {
    pub fn new(program: Arc<Program>, schedule: Arc<Schedule>, pool: ThreadPool) -> Self {
        Self { program, schedule, pool, loader: None, executor: None, copies: Vec::new() }
    }

    /// The executor with the weights at these addresses. If their bytes have changed, the `calls` lose the old ones.
    ///
    /// # Safety
    ///
    /// Each address must be aligned host memory that holds its piece, with no gaps if that is a weight, and that nothing
    /// writes meanwhile.
    pub unsafe fn executor_for<'a>(
        &mut self,
        signature: &Signature,
        inputs: &[u64],
        threads: usize,
        calls: impl Iterator<Item = &'a mut Call>,
    ) -> Result<Executor> {
        let given = Vec::from_iter(signature.inputs.iter().zip(inputs).filter_map(|(piece, &address)| {
            let piece =
                piece.filter(|piece| self.program.inputs[piece.array].is_weight && piece.elements() > 0)?;
            let bytes = piece.elements() * piece.dtype.bytes();
            // SAFETY: the caller vouches for it.
            Some((piece.dtype, unsafe { slice::from_raw_parts(address as *const u8, bytes) }))
        }));
        if let Some(executor) = &self.executor
            && given.iter().copied().eq(self.copies.iter().map(|(dtype, bytes)| (*dtype, &bytes[..])))
        {
            return Ok(executor.clone());
        }

        let loader = match &mut self.loader {
            Some(loader) => loader.with_threads(threads)?,
            none => none.insert(Loader::new(&self.schedule, Vectors::chosen()?, self.pool.clone(), threads)?),
        };
        if let Some(outdated) = self.executor.take() {
            calls.for_each(Call::release_weights);
            loader.recycle(outdated);
        }
        let executor = loader.load(&|input, array| {
            if !covers(signature, input, array) {
                array.fill(0.0);
            }
            // SAFETY: the loader's array has the weight's size, and the caller vouches for the addresses.
            unsafe { gather(signature, inputs, input, array) }
        })?;

        let words = given.iter().map(|(_, bytes)| bytes.len() / size_of::<f32>()).sum();
        self.copies.resize(given.len(), (DType::F32, Vec::new()));
        let jobs = given.iter().zip(&mut self.copies).map(|(&(dtype, bytes), copy)| {
            move || {
                copy.0 = dtype;
                bytes.clone_into(&mut copy.1);
            }
        });
        self.pool.copiers(threads).run(words, jobs)?;
        Ok(self.executor.insert(executor).clone())
    }
}

/// Whether the pieces of an input leave nothing of its array out, as an absent bias would.
fn covers(signature: &Signature, input: InputId, array: &[f32]) -> bool {
    let pieces = signature.of_input(input).into_iter();
    let bytes = pieces.map(|(_, piece)| piece.elements() * piece.model_dtype.held_as().bytes());
    bytes.sum::<usize>() == size_of_val(array)
}
