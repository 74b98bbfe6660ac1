//! Foreign calls on the CPU.

use std::collections::BTreeSet;
use std::slice;
use std::sync::Arc;

use wavefold_cpu::{Call, Saved, ThreadPool, Tuning, prefer_huge_pages, saved_words, zeros};
use wavefold_ir::Arena;
use wavefold_ir::nests::BufferKind;
use wavefold_ir::program::Program;
use wavefold_ir::schedule::Schedule;

use super::cpu_weights::ForeignWeights;
use super::transfer::{gather, held};
use super::{Lent, Pass, Piece, Signature, Transfer};
use crate::Result;

/// A model whose weights come with each call. It packs them again only if their bytes have changed.
pub struct CpuHost {
    program: Arc<Program>,
    schedule: Arc<Schedule>,
    pool: ThreadPool,
    weights: ForeignWeights,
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
    pub fn new(program: Arc<Program>, schedule: Arc<Schedule>, pool: ThreadPool) -> Self {
        let weights = ForeignWeights::new(program.clone(), schedule.clone(), pool.clone());
        Self { program, schedule, pool, weights, latest: Default::default() }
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
        let calls = self.latest.iter_mut().flatten().map(|(call, _)| call);
        // SAFETY: the caller vouches for the inputs.
        let executor = unsafe { self.weights.executor_for(signature, inputs, threads, calls) }?;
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
                _ => {
                    let array = staged.push_mut(zeros(length)?);
                    // SAFETY: as above.
                    unsafe { gather(signature, inputs, input, array) };
                    array.as_ptr() as u64
                }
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
        // SAFETY: each goes from a staged array to a different one of the caller's.
        let jobs = exports.iter().map(|export| || unsafe { export.run_on_host() });
        self.pool.copiers(threads).run(exports.iter().map(|export| export.layout.elements()).sum(), jobs)?;
        *latest = Some((call, threads));
        Ok(())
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
