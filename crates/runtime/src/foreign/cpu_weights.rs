//! Keeps an executor for the CPU up to date with weights that another framework owns, and may change at any time.

use std::slice;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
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
    /// What the executor was made from.
    copies: Vec<Snapshot>,
}

/// A copy of one foreign weight, aligned for any dtype.
#[derive(Clone, Default)]
struct Snapshot {
    dtype: Option<DType>,
    length: usize,
    memory: Vec<u64>,
}

impl Snapshot {
    fn equals(&self, dtype: DType, bytes: &[u8]) -> bool {
        self.dtype == Some(dtype) && cast_slice::<_, u8>(&self.memory)[..self.length] == *bytes
    }

    fn take(&mut self, dtype: DType, bytes: &[u8]) {
        (self.dtype, self.length) = (Some(dtype), bytes.len());
        self.memory.resize(bytes.len().div_ceil(size_of::<u64>()), 0);
        cast_slice_mut(&mut self.memory)[..bytes.len()].copy_from_slice(bytes);
    }
}

impl ForeignWeights {
    pub fn new(program: Arc<Program>, schedule: Arc<Schedule>, pool: ThreadPool) -> Self {
        Self { program, schedule, pool, loader: None, executor: None, copies: Vec::new() }
    }

    /// The executor with the weights at these addresses. If their bytes have changed, the `calls` lose the old ones.
    ///
    /// # Safety
    ///
    /// Each address must be aligned host memory that holds its piece, with no gaps if that is a weight.
    pub unsafe fn executor_for<'a>(
        &mut self,
        signature: &Signature,
        inputs: &[u64],
        threads: usize,
        calls: impl Iterator<Item = &'a mut Call>,
    ) -> Result<Executor> {
        let given = Vec::from_iter(signature.inputs.iter().enumerate().filter_map(|(at, piece)| {
            let piece =
                piece.filter(|piece| self.program.inputs[piece.array].is_weight && piece.elements() > 0)?;
            let bytes = piece.elements() * piece.dtype.bytes();
            // SAFETY: the caller vouches for it.
            Some((at, piece.dtype, unsafe { slice::from_raw_parts(inputs[at] as *const u8, bytes) }))
        }));
        if let Some(executor) = &self.executor
            && given.len() == self.copies.len()
            && given.iter().zip(&self.copies).all(|(&(_, dtype, bytes), copy)| copy.equals(dtype, bytes))
        {
            return Ok(executor.clone());
        }

        let loader = match &mut self.loader {
            Some(loader) => loader,
            none => none.insert(Loader::new(&self.schedule, Vectors::chosen()?, self.pool.clone(), threads)?),
        };
        loader.set_threads(threads)?;
        if let Some(outdated) = self.executor.take() {
            calls.for_each(Call::release_weights);
            loader.recycle(outdated);
        }

        // The executor is made from the copies. Otherwise, if another process wrote a weight meanwhile, as in Hogwild
        // training, the copy could be up to date and the executor not.
        self.copies.resize(given.len(), Snapshot::default());
        let words = given.iter().map(|(.., bytes)| bytes.len() / size_of::<f32>()).sum();
        let pairs = given.iter().zip(&mut self.copies);
        self.pool
            .copiers(threads)
            .run(words, pairs.map(|(&(_, dtype, bytes), copy)| move || copy.take(dtype, bytes)))?;
        let mut addresses = inputs.to_vec();
        for (&(at, ..), copy) in given.iter().zip(&self.copies) {
            addresses[at] = copy.memory.as_ptr() as u64;
        }
        let executor = loader.load(&|input, array| {
            if !covers(signature, input, array) {
                array.fill(0.0);
            }
            // SAFETY: the loader's array has the weight's size, and each piece that has numbers has a copy.
            unsafe { gather(signature, &addresses, input, array) }
        })?;
        Ok(self.executor.insert(executor).clone())
    }
}

/// Whether the pieces of an input leave nothing of its array out, as an absent bias would.
fn covers(signature: &Signature, input: InputId, array: &[f32]) -> bool {
    let pieces = signature.of_input(input).into_iter();
    let bytes = pieces.map(|(_, piece)| piece.elements() * piece.model_dtype.held_as().bytes());
    bytes.sum::<usize>() == size_of_val(array)
}
