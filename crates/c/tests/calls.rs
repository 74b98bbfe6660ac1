//! The exported functions, called as C would: their results, their refusals, and that a step never allocates.

#[path = "../../../tests/common/allocator.rs"]
mod allocator;

use std::ffi::CStr;
use std::ptr::{null, null_mut};

use allocator::allocator_calls;
use wavefold::models::{Kind, Stack};
use wavefold::{Arrays, Device};
use wavefold_c::*;

const F32: u32 = Dtype::F32 as u32;
const STEPS: usize = 6;
const WIDTH: usize = 4;

/// A GRU loaded from bytes, with one sequence and what Rust's runner makes of it.
struct Fixture {
    model: *mut Model,
    inputs: Arrays,
    wanted: Arrays,
}

impl Fixture {
    fn new() -> Self {
        let stack = Stack::new(Kind::Gru, WIDTH, 2);
        let own = stack.model(&stack.random_weights(1).unwrap()).unwrap();
        let inputs = Arrays::from([("input", stack.random_inputs(1, STEPS, 2).unwrap()["input"].clone())]);
        let wanted = own.load(&Device::cpu(), &wavefold::Options::new()).unwrap().run(&inputs).unwrap();

        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("gru.safetensors");
        wavefold::write_arrays(&path, &own.state_dict().unwrap()).unwrap();
        let (bytes, mut model) = (std::fs::read(path).unwrap(), null_mut());
        // SAFETY: the pointers are valid.
        succeed(unsafe { wavefold_model_from_bytes(bytes.as_ptr().cast(), bytes.len(), null(), &mut model) });
        Self { model, inputs, wanted }
    }

    fn input(&self, shape: &[usize; 3]) -> Tensor {
        let data = self.inputs["input"].data().as_ptr().cast();
        Tensor { name: c"input".as_ptr(), dtype: F32, rank: 3, shape: shape.as_ptr(), data }
    }

    fn stream(&self) -> *mut Stream {
        let (carry, mut stream) = (Carry { input: c"h_0".as_ptr(), output: c"h_n".as_ptr() }, null_mut());
        let frame = self.input(&[1, 1, WIDTH]);
        // SAFETY: the pointers are valid.
        succeed(unsafe { wavefold_stream_new(self.model, &frame, 1, &carry, 1, &mut stream) });
        stream
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        // SAFETY: it is used no more.
        unsafe { wavefold_model_free(self.model) }
    }
}

fn message() -> String {
    // SAFETY: it is always text.
    unsafe { CStr::from_ptr(wavefold_last_error()) }.to_str().unwrap().into()
}

#[track_caller]
fn succeed(status: Status) {
    assert_eq!(status, Status::Ok, "{}", message());
}

#[track_caller]
fn fail(status: Status, wanted: Status, cause: &str) {
    assert!(status == wanted && message().contains(cause), "{status:?}: {}", message());
}

#[test]
fn a_model_describes_itself_and_gives_the_runners_results() {
    let fixture = Fixture::new();
    let (mut ports, mut count, mut outputs) = (null(), 0, null_mut());
    let mut tensor = fixture.input(&[STEPS, 1, WIDTH]);
    // SAFETY: the pointers are valid, and what they lead to is read while its owner lives.
    unsafe {
        succeed(wavefold_model_inputs(fixture.model, &mut ports, &mut count));
        let [input, state] = std::slice::from_raw_parts(ports, count) else { panic!("{count} inputs") };
        assert_eq!((CStr::from_ptr(state.name), state.is_optional, input.is_optional), (c"h_0", true, false));
        let dimensions = std::slice::from_raw_parts(input.dimensions, input.rank);
        assert_eq!(CStr::from_ptr(dimensions[0].name), c"length");
        assert_eq!((dimensions[2].name, dimensions[2].length), (null(), WIDTH));

        succeed(wavefold_model_run(fixture.model, &tensor, 1, &mut outputs));
        succeed(wavefold_outputs_get(outputs, c"output".as_ptr(), &mut tensor));
        assert_eq!(std::slice::from_raw_parts(tensor.shape, tensor.rank), [STEPS, 1, WIDTH]);
        let numbers = std::slice::from_raw_parts(tensor.data.cast::<f32>(), STEPS * WIDTH);
        assert_eq!(numbers, fixture.wanted["output"].data());
        fail(wavefold_outputs_get(outputs, c"y".as_ptr(), &mut tensor), Status::Argument, "no output `y`");
        wavefold_outputs_free(outputs);
    }
}

#[test]
fn a_stream_outlives_its_model_and_never_allocates() {
    let fixture = Fixture::new();
    let (stream, inputs, wanted) = (fixture.stream(), fixture.inputs.clone(), fixture.wanted.clone());
    drop(fixture);
    let (input, output) = (c"input".as_ptr(), c"output".as_ptr());
    // SAFETY: the pointers are valid.
    let twice = || unsafe {
        for _ in 0..2 {
            let frames = inputs["input"].data().chunks(WIDTH);
            for (frame, wanted) in frames.zip(wanted["output"].data().chunks(WIDTH)) {
                let (mut numbers, mut count) = ([0_f64; WIDTH], 0);
                succeed(wavefold_stream_write(stream, input, F32, frame.as_ptr().cast(), WIDTH));
                succeed(wavefold_stream_step(stream));
                succeed(wavefold_stream_count(stream, output, &mut count));
                succeed(wavefold_stream_read(
                    stream,
                    output,
                    Dtype::F64 as u32,
                    numbers.as_mut_ptr().cast(),
                    count,
                ));
                assert_eq!(numbers.map(|number| number as f32), wanted);
            }
            succeed(wavefold_stream_reset(stream));
        }
    };
    assert_eq!(allocator_calls(twice), 0);
    // SAFETY: it is used no more.
    unsafe { wavefold_stream_free(stream) };
}

#[test]
fn a_bad_file_or_option_names_its_cause_and_leaves_no_model() {
    let mut model = std::ptr::dangling_mut();
    let missing = c"no such file.onnx".as_ptr();
    // SAFETY: the pointers are NULL or valid.
    unsafe {
        fail(
            wavefold_model_open(missing, null(), &mut model),
            Status::File,
            "no such file.onnx: cannot read",
        );
        assert!(model.is_null());
        fail(wavefold_model_open(null(), null(), &mut model), Status::Argument, "`path` is NULL");
        fail(wavefold_model_open(missing, null(), null_mut()), Status::Argument, "`model` is NULL");
        fail(wavefold_model_from_bytes(null(), 0, null(), &mut model), Status::File, "empty");
        for (options, cause) in [
            (Options { device: c"gpu".as_ptr(), ..Options::default() }, "unknown device `gpu`"),
            (Options { module: c"\xff".as_ptr(), ..Options::default() }, "`module` is not UTF-8"),
            (Options { order: 7, ..Options::default() }, "7 is no WavefoldOrder"),
        ] {
            fail(wavefold_model_open(missing, &options, &mut model), Status::Argument, cause);
        }
        wavefold_model_free(model);
    }
}

#[test]
fn a_bad_tensor_names_its_cause() {
    let fixture = Fixture::new();
    let (good, stream) = (fixture.input(&[1, 1, WIDTH]), fixture.stream());
    // SAFETY: the pointers are NULL or valid, but for one whose size is refused before it is read.
    unsafe {
        let run = |inputs: &[Tensor]| {
            wavefold_model_run(fixture.model, inputs.as_ptr(), inputs.len(), &mut null_mut())
        };
        fail(run(&[]), Status::Input, "`input`");
        fail(run(&[fixture.input(&[1, 1, 3])]), Status::Input, "`input`");
        fail(run(&[good, good]), Status::Argument, "`input` is given twice");
        fail(run(&[Tensor { dtype: 99, ..good }]), Status::Argument, "99 is no WavefoldDtype");
        fail(run(&[Tensor { data: null(), ..good }]), Status::Argument, "`input.data` is NULL");
        fail(run(&[fixture.input(&[usize::MAX, 2, WIDTH])]), Status::Argument, "larger than any memory");

        let write = |dtype, count| wavefold_stream_write(stream, good.name, dtype, good.data, count);
        fail(write(F32, 3), Status::Argument, "has 4 numbers");
        fail(write(Dtype::F16 as u32, WIDTH), Status::Argument, "use f32");
        fail(wavefold_stream_step(null_mut()), Status::Argument, "`stream` is NULL");
        wavefold_stream_free(stream);
    }
}
