//! Streams: calls of one fixed size, for threads with a deadline.

use std::ffi::{c_char, c_void};

use wavefold::internal::bad_argument;
use wavefold::{DType, Result};

use crate::model::Model;
use crate::pointers::{create, destroy, exclusive, reference, slice, store, text, zeroed_slice};
use crate::status::{Status, guarded};
use crate::tensors::{Dtype, Tensor, arrays};

/// The inputs, outputs and state of one sequence, on the CPU. It is for one thread at a time.
///
/// Between making and freeing it, its functions allocate nothing, take no lock and make no system call, unless they fail.
pub struct Stream(wavefold::Stream);

/// A piece of a stream's state.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Carry {
    /// The input that holds it.
    pub input: *const c_char,
    /// The output whose value that takes after each step.
    pub output: *const c_char,
}

/// Evaluates `$body` with `$number` as the Rust type of a `WavefoldDtype`. A C `bool` is read as the byte that it is.
macro_rules! with_number {
    ($code:expr, $number:ident => $body:expr) => {
        with_number!($code, $number => $body;
            F32 f32, F64 f64, Bool u8, I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64)
    };
    ($code:expr, $number:ident => $body:expr; $($dtype:ident $ty:ty),+) => {
        match Dtype::of_code($code)? {
            $(DType::$dtype => {
                type $number = $ty;
                $body
            })+
            half => Err(bad_argument(format!("a stream's numbers cannot be copied as {half}; use f32"))),
        }
    };
}

/// Makes a stream whose inputs have the shapes of these, and at first their values. An optional input may be left out.
///
/// It sets `*stream`, to NULL if it fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wavefold_stream_new(
    model: *const Model,
    inputs: *const Tensor,
    input_count: usize,
    carries: *const Carry,
    carry_count: usize,
    stream: *mut *mut Stream,
) -> Status {
    // SAFETY: the header's rule for pointers.
    let names = |carry: &Carry| unsafe { Ok((text(carry.input, "input")?, text(carry.output, "output")?)) };
    let make = || {
        // SAFETY: the same.
        let (model, inputs, carries) = unsafe {
            let inputs = arrays(inputs, input_count, "inputs")?;
            (reference(model, "model")?, inputs, slice(carries, carry_count, "carries")?)
        };
        let carries = carries.iter().map(names).collect::<Result<Vec<_>>>()?;
        model.runner.stream(&inputs, &carries).map(Stream)
    };
    // SAFETY: the same.
    unsafe { create(stream, "stream", make) }
}

/// Frees a stream, which may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wavefold_stream_free(stream: *mut Stream) {
    // SAFETY: the header's rule for pointers.
    unsafe { destroy(stream) }
}

/// Sets all `count` numbers of an input from `data`, which holds them as `dtype`. That must not be a 16-bit float.
///
/// An input keeps its numbers until it is written again or carried.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wavefold_stream_write(
    stream: *mut Stream,
    name: *const c_char,
    dtype: u32,
    data: *const c_void,
    count: usize,
) -> Status {
    guarded(|| {
        // SAFETY: the header's rule for pointers.
        let (stream, name) = unsafe { (exclusive(stream, "stream")?, text(name, "name")?) };
        with_number!(dtype, Number => {
            // SAFETY: the same.
            let numbers = unsafe { slice(data.cast::<Number>(), count, "data") }?;
            stream.0.set_input(name, numbers)
        })
    })
}

/// Makes one call on this thread, and carries the state. If it fails, nothing is carried.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wavefold_stream_step(stream: *mut Stream) -> Status {
    // SAFETY: the header's rule for pointers.
    guarded(|| unsafe { exclusive(stream, "stream") }?.0.step())
}

/// Sets `*count` to how many numbers an output has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wavefold_stream_count(
    stream: *const Stream,
    name: *const c_char,
    count: *mut usize,
) -> Status {
    // SAFETY: the header's rule for pointers.
    guarded(|| unsafe {
        store(count, "count", reference(stream, "stream")?.0.output(text(name, "name")?)?.len())
    })
}

/// Copies all `count` numbers of an output of the latest step to `data`, as `dtype`. That must not be a 16-bit float.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wavefold_stream_read(
    stream: *const Stream,
    name: *const c_char,
    dtype: u32,
    data: *mut c_void,
    count: usize,
) -> Status {
    guarded(|| {
        // SAFETY: the header's rule for pointers.
        let (stream, name) = unsafe { (reference(stream, "stream")?, text(name, "name")?) };
        if Dtype::of_code(dtype)? == DType::Bool {
            // SAFETY: the same.
            let numbers = unsafe { zeroed_slice(data.cast::<bool>(), count, "data") }?;
            return stream.0.read_output(name, numbers);
        }
        with_number!(dtype, Number => {
            // SAFETY: the same.
            let numbers = unsafe { zeroed_slice(data.cast::<Number>(), count, "data") }?;
            stream.0.read_output(name, numbers)
        })
    })
}

/// Starts a new sequence: each carried input gets the value that the stream was made with.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wavefold_stream_reset(stream: *mut Stream) -> Status {
    guarded(|| {
        // SAFETY: the header's rule for pointers.
        unsafe { exclusive(stream, "stream") }?.0.reset();
        Ok(())
    })
}
