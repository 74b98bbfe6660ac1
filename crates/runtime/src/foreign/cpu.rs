//! Foreign calls on the CPU.

use std::collections::BTreeSet;
use std::slice;
use std::sync::Arc;

use wavefold_cpu::{Call, Executor, Saved, Tuning, Vectors, prefer_huge_pages, saved_words, zeros};
use wavefold_ir::nests::BufferKind;
use wavefold_ir::program::{InputId, Program};
use wavefold_ir::schedule::Schedule;
use wavefold_ir::{Arena, DType, Id};

use super::{End, Lent, Pass, Piece, Signature, Transfer};
use crate::Result;

/// The dtype and bytes of a foreign weight.
type HeldWeight = (DType, Vec<u8>);

/// A model whose weights come with each call. It packs them again only if their bytes have changed.
pub struct CpuHost {
    program: Arc<Program>,
    schedule: Arc<Schedule>,
    /// With the weights that it was made from.
    executor: Option<(Executor, Vec<HeldWeight>)>,
    /// The code and memory of the latest call of each kind, with its threads.
    latest: [Option<(Call, usize)>; 3],
}

/// One pass of calls of one signature.
pub struct CpuCall {
    signature: Signature,
    threads: usize,
    work: Work,
    saved_words: usize,
    has_room: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Work {
    Whole,
    Forward,
    Backward,
}

impl CpuCall {
    /// What the forward pass saves, which is 0 if it has no room.
    pub fn saved_bytes(&self) -> usize {
        if self.has_room { self.saved_words * size_of::<f32>() } else { 0 }
    }
}

impl CpuHost {
    /// Nothing is done before the first call.
    pub fn new(program: Arc<Program>, schedule: Arc<Schedule>) -> Self {
        Self { program, schedule, executor: None, latest: Default::default() }
    }

    /// Decides what a pass runs.
    pub fn prepare(&self, signature: Signature, pass: Pass, threads: usize) -> CpuCall {
        let (Pass::Forward { room } | Pass::Backward { room }) = pass;
        let saved = saved_words(&self.schedule, &signature.sizes);
        let has_room = saved.is_some_and(|words| words <= room / size_of::<f32>());
        let (work, saved_words) = match (pass, saved) {
            (Pass::Forward { .. }, Some(words)) => (Work::Forward, words),
            (Pass::Backward { .. }, Some(words)) if has_room => (Work::Backward, words),
            _ => (Work::Whole, 0),
        };
        CpuCall { signature, threads, work, saved_words, has_room }
    }

    /// Computes the outputs. Those that are whole arrays as the model holds them are used where they lie, as are such inputs.
    ///
    /// # Safety
    ///
    /// Each address must be aligned host memory that holds its piece, with no gaps if that is a weight, or as many bytes
    /// as the call saves. Nothing else may use what is written, or write to what is read, meanwhile.
    pub unsafe fn run(&mut self, prepared: &CpuCall, lent: &Lent) -> Result<()> {
        let (&CpuCall { ref signature, threads, work, saved_words, has_room }, inputs) =
            (prepared, lent.inputs);
        signature.check_addresses(inputs, lent.outputs)?;
        // SAFETY: the caller vouches for the inputs.
        let executor = unsafe { self.executor_for(signature, inputs) }?;
        let (sizes, latest) = (&signature.sizes, &mut self.latest[work as usize]);
        let mut call =
            match (latest.take().filter(|(call, had)| call.sizes() == sizes && *had == threads), work) {
                (Some((call, _)), _) => call.with_weights_of(&executor),
                (None, Work::Whole) => executor.call(sizes, Tuning::new(threads))?,
                (None, Work::Forward) => executor.forward(sizes, Tuning::new(threads))?,
                (None, Work::Backward) => executor.backward(sizes, Tuning::new(threads))?,
            };
        let program = &self.program;
        let words = |value| program.ty(value).words(sizes);
        let (mut staged, mut sources, mut written) =
            (Vec::new(), program.inputs.map(|_| &[][..]), BTreeSet::new());
        for (_, buffer) in self.schedule.nests.buffers.iter().filter(|&(id, _)| call.needs(id)) {
            let input = match buffer.kind {
                BufferKind::Input(input) => input,
                BufferKind::Output(output) => {
                    written.insert(output);
                    continue;
                }
                _ => continue,
            };
            let length = words(program.inputs[input].value);
            let address = match signature.of_input(input)[..] {
                [(index, piece)] if is_in_place(&piece, length) => inputs[index],
                // SAFETY: as above.
                _ => staged.push_mut(unsafe { gather(signature, inputs, input, length) }?).as_ptr() as u64,
            };
            // SAFETY: this is the caller's array, or a staged one that outlives the call.
            sources[input] = unsafe { words_at(address, length) };
        }
        let (mut exports, mut targets) = (Vec::new(), Arena::default());
        for (id, output) in program.outputs.iter() {
            let length = if written.contains(&id) { words(output.value) } else { 0 };
            let address = match signature.of_output(id)[..] {
                [(index, piece)] if is_in_place(&piece, length) => lent.outputs[index],
                ref pieces => {
                    let address = staged.push_mut(zeros(length)?).as_mut_ptr() as u64;
                    let export = |(at, piece): &(usize, _)| {
                        Transfer::exporting(piece, lent.outputs[*at], held(piece, address))
                    };
                    exports.extend(pieces.iter().filter(|_| length > 0).map(export));
                    address
                }
            };
            // SAFETY: as for the sources.
            targets.push(unsafe { words_at_mut(address, length) });
        }
        let address =
            if has_room { lent.saved } else { staged.push_mut(zeros(saved_words)?).as_mut_ptr() as u64 };
        // SAFETY: as for the sources.
        let saved = unsafe {
            match work {
                Work::Backward => Saved::Read(words_at(address, saved_words)),
                _ => Saved::Written(words_at_mut(address, saved_words)),
            }
        };
        call.run_pass(&|input| sources[input], &mut targets, saved)?;
        // SAFETY: each goes from a staged array to one of the caller's.
        exports.iter().for_each(|export| unsafe { export.run_on_host() });
        *latest = Some((call, threads));
        Ok(())
    }

    /// The executor with the weights at these addresses.
    unsafe fn executor_for(&mut self, signature: &Signature, inputs: &[u64]) -> Result<Executor> {
        let given = signature.inputs.iter().zip(inputs).filter_map(|(piece, &address)| {
            let piece =
                piece.filter(|piece| self.program.inputs[piece.array].is_weight && piece.elements() > 0)?;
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

/// An empty array may have any address. Any other must be aligned memory that is not written meanwhile.
unsafe fn words_at<'a>(address: u64, length: usize) -> &'a [f32] {
    // SAFETY: the caller vouches for it.
    if length == 0 { &[] } else { unsafe { slice::from_raw_parts(address as *const f32, length) } }
}

/// The same for memory that is about to be written, and that nothing else uses meanwhile.
unsafe fn words_at_mut<'a>(address: u64, length: usize) -> &'a mut [f32] {
    prefer_huge_pages(address as usize, length * size_of::<f32>());
    // SAFETY: the caller vouches for it.
    if length == 0 { &mut [] } else { unsafe { slice::from_raw_parts_mut(address as *mut f32, length) } }
}

fn is_in_place<Id>(piece: &Piece<Id>, words: usize) -> bool {
    piece.is_all_of(words * size_of::<f32>(), piece.model_dtype.held_as())
}

/// The model's array that has a piece.
fn held<Id>(piece: &Piece<Id>, address: u64) -> End {
    End { address, dtype: piece.model_dtype.held_as() }
}

/// One of the model's arrays, from its pieces.
unsafe fn gather(signature: &Signature, inputs: &[u64], input: InputId, length: usize) -> Result<Vec<f32>> {
    let mut array = zeros(length)?;
    for (index, piece) in signature.of_input(input) {
        // SAFETY: the piece lies within the array, and the caller of `run` vouches for its address.
        unsafe {
            Transfer::importing(&piece, inputs[index], held(&piece, array.as_mut_ptr() as u64)).run_on_host()
        };
    }
    Ok(array)
}
