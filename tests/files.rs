//! Arrays in files: every way that NumPy stores them, the limits, and seeded damage to them and to state dicts.

#[path = "common/allocator.rs"]
mod allocator;

use std::fs;
use std::io::{Cursor, Write};

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use tempfile::{NamedTempFile, tempdir};
use wavefold::internal::read_one;
use wavefold::models::{Direction, Kind, Stack};
use wavefold::{
    Array, Arrays, DType, Device, Dim, Import, Options, Result, read_array, read_arrays, write_arrays,
};
use zip::write::SimpleFileOptions;

/// Opens a file of these bytes, and checks that no large allocation is even tried.
fn open<T>(bytes: &[u8], read: impl FnOnce(&NamedTempFile) -> Result<T>) -> Result<T, String> {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    let (outcome, largest) = allocator::watched(|| read(&file).map_err(|error| error.to_string()));
    assert!(largest < 8 << 20, "{largest} for {}", bytes.escape_ascii());
    outcome
}

#[track_caller]
fn assert_refused(bytes: &[u8], cause: &str) {
    let problem = open(bytes, |file| read_arrays(file)).unwrap_err();
    assert!(problem.contains(cause), "{problem}");
}

fn npy(descr: &str, fortran_order: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': {descr}, 'fortran_order': {fortran_order}, 'shape': ({shape}), }}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

fn compressed(members: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in members {
        archive.start_file(*name, SimpleFileOptions::default()).unwrap();
        archive.write_all(bytes).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

fn written(name: &str, arrays: &Arrays) -> Vec<u8> {
    let folder = tempdir().unwrap();
    write_arrays(folder.path().join(name), arrays).unwrap();
    fs::read(folder.path().join(name)).unwrap()
}

#[test]
fn every_number_type_reads_in_either_byte_order() {
    let numbers: [(_, &[u8], _); 9] = [
        ("f2", &half::f16::from_f32(-1.5).to_le_bytes(), -1.5),
        ("f4", &0.1_f32.to_le_bytes(), 0.1),
        ("f8", &0.1_f64.to_le_bytes(), 0.1),
        ("b1", &[1], 1.0),
        ("i1", &[0xfe], -2.0),
        ("u1", &[0xfe], 254.0),
        ("u2", &40_000_u16.to_le_bytes(), 40_000.0),
        ("i4", &(-7_i32).to_le_bytes(), -7.0),
        ("i8", &(1_i64 << 24).to_le_bytes(), 16_777_216.0),
    ];
    for (code, little, wanted) in numbers {
        for (order, bytes) in [('<', little.to_vec()), ('>', little.iter().rev().copied().collect())] {
            let file = npy(&format!("'{order}{code}'"), "False", "2,", &bytes.repeat(2));
            assert_eq!(open(&file, |file| read_array(file)).unwrap().data(), [wanted; 2], "{order}{code}");
        }
    }
}

#[test]
fn fortran_order_reads_as_the_same_array() {
    let stored = [0, 6, 2, 8, 4, 10, 1, 7, 3, 9, 5, 11];
    let array = open(&npy("'|u1'", "True", "2, 3, 2", &stored), |file| read_array(file));
    assert_eq!(array.unwrap(), Array::from_fn([2, 3, 2], |at| at as f32));
}

#[test]
fn each_format_reads_back_what_it_wrote_whatever_the_file_is_called() {
    let matrix = Array::from_fn([2, 3], |at| at as f32 / 7.0);
    let arrays =
        Arrays::from([("a/b é", matrix.clone()), ("empty", Array::zeros([0, 2])), ("one", Array::zeros([]))]);
    for (name, start) in [("x.NPZ", &b"PK"[..]), ("x.safetensors", b"")] {
        let bytes = written(name, &arrays);
        assert!(bytes.starts_with(start));
        assert_eq!(open(&bytes, |file| read_arrays(file)).unwrap(), arrays);
        assert!(open(&bytes, |file| read_array(file)).unwrap_err().contains("expected one array"));
    }
    let single = written("x.npy", &Arrays::from([("y", matrix.clone())]));
    assert_eq!(open(&single, |file| read_array(file)).unwrap(), matrix);
    let archive = compressed(&[("y.npy", &single), ("__MACOSX/._y.npy", b"")]);
    assert_eq!(open(&archive, |file| read_arrays(file)).unwrap(), Arrays::from([("y", matrix)]));
    assert!(write_arrays(tempdir().unwrap().path().join("x.npy"), &arrays).is_err());
}

#[test]
fn writing_copies_no_array() {
    let (folder, arrays) =
        (tempdir().unwrap(), Arrays::from([("y", Array::from_fn([3, 700_001], |at| at as f32))]));
    for path in ["y.npy", "y.npz", "y.safetensors"].map(|name| folder.path().join(name)) {
        let ((), largest) = allocator::watched(|| write_arrays(&path, &arrays).unwrap());
        assert!(largest < 1 << 20, "{largest} for {path:?}");
        assert_eq!(read_arrays(&path).unwrap(), arrays);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_process_that_dies_while_it_writes_leaves_nothing() {
    let folder = tempdir().unwrap();
    let arrays = Arrays::from([("y", Array::zeros([3]))]);
    // A signal runs no destructor either.
    std::mem::forget(wavefold::internal::stage_arrays(&folder.path().join("y.npy"), &arrays).unwrap());
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

#[test]
fn only_the_array_that_is_named_is_decoded() {
    let (one, time) = (1_f32.to_le_bytes(), 1_800_000_000_i64.to_le_bytes());
    let archive = compressed(&[
        ("time.npy", &npy("'<i8'", "False", "", &time)),
        ("day.npy", &npy("'<M8[s]'", "False", "", &time)),
        ("x.npy", &npy("'<f4'", "False", "", &one)),
    ]);
    let view = |dtype, bytes| safetensors::tensor::TensorView::new(dtype, vec![], bytes).unwrap();
    let tensors = [
        ("time", view(safetensors::Dtype::I64, &time)),
        ("wave", view(safetensors::Dtype::C64, &time)),
        ("x", view(safetensors::Dtype::F32, &one)),
    ];
    for bytes in [archive, safetensors::serialize(tensors, None).unwrap()] {
        let read = |name| open(&bytes, |file| read_one(file.path(), Some(name)));
        assert_eq!(read("x").unwrap().data(), [1.0]);
        assert_eq!(read("time").unwrap().to_vec::<i64>().unwrap(), [1_800_000_000]);
        assert!(open(&bytes, |file| read_arrays(file)).unwrap_err().contains("is stored as"));
        assert!(read("y").unwrap_err().contains("or one named `y`, but it holds `time`, "));
    }
}

#[test]
fn what_cannot_be_read_without_loss_is_refused() {
    assert_refused(&npy("'<c8'", "False", "", &[0; 8]), "stored as `<c8`");
    assert_refused(&npy("'|O'", "False", "", b"\x80"), "pickled");
    assert_refused(&npy("[('a', '<f4')]", "False", "", &[0; 4]), "structured");
    assert_refused(&npy("'<f4'", "False", "2,", &[0; 7]), "truncated");
    assert_refused(&npy("'<f4'", "False", "2,", &[0; 9]), "more data than shape [2]");

    let mut archive =
        written("x.npz", &Arrays::from([("y", Array::from_fn([1], |_| f32::from_le_bytes(*b"abcd")))]));
    let number = archive.windows(4).position(|bytes| bytes == b"abcd").unwrap();
    archive[number] ^= 1;
    assert_refused(&archive, "array `y`: the NumPy array is corrupt");
}

#[test]
fn sizes_beyond_the_limits_are_refused_before_allocating() {
    assert_refused(&npy("'<f4'", "False", "4294967296, 4294967296", &[]), "limit of 16 GiB");
    assert_refused(&npy("'<f4'", "False", "1000000000,", &[]), "truncated");
    assert_refused(&npy("'<f4'", "False", &"1,".repeat(33), &[0; 4]), "limit of 32");
    assert_refused(b"\x93NUMPY\x02\x00\xff\xff\xff\x7f{", "limit of 10000");
    assert_refused(b"\xff\xff\xff\x7f\0\0\0\0{}", "limit of 16 MiB");

    // An archive's directory may overstate or understate what it unpacks to.
    let mut bomb = compressed(&[("zeros.npy", &npy("'|u1'", "False", "10000000,", &vec![0; 10_000_000]))]);
    let directory = bomb.windows(4).rposition(|bytes| bytes == b"PK\x01\x02").unwrap();
    for (size, cause) in [(300_000_000_u32, "would unpack to 300000000 bytes"), (1000, "array `zeros`")] {
        bomb[directory + 24..][..4].copy_from_slice(&size.to_le_bytes());
        assert_refused(&bomb, cause);
    }

    let huge = open(&npy("'<f4'", "False", "1,", &[]), |file| {
        file.as_file().set_len(17 << 30).unwrap();
        read_arrays(file)
    });
    assert!(huge.unwrap_err().contains("limit of 16 GiB"));
}

#[test]
fn every_dtype_is_written_and_read_unchanged() {
    use DType::*;
    let integers = Array::from_slice([2, 2], &[i64::MIN, -1, 0, 0x0123_4567_89ab_cdef]).unwrap();
    let floats = Array::from_slice([3], &[0.1, -1e300, 1e-300]).unwrap();
    let of =
        |dtype: DType| (dtype.to_string(), if dtype.is_float() { &floats } else { &integers }.cast(dtype));
    let arrays = Arrays::from([Bool, U8, I8, U16, I16, U32, I32, U64, I64, F16, Bf16, F32, F64].map(of));
    for file in ["x.npz", "x.safetensors"] {
        let read = open(&written(file, &arrays), |file| read_arrays(file)).unwrap();
        assert_eq!(read, arrays);
        for (name, array) in read.iter() {
            assert_eq!(
                array.dtype().to_string(),
                if (file, name) == ("x.npz", "bf16") { "f32" } else { name }
            );
        }
    }
    let (_, header) = safetensors::SafeTensors::read_metadata(&written("x", &arrays)).unwrap();
    for (name, tensor) in header.tensors() {
        assert_eq!(tensor.dtype.to_string(), name.to_uppercase());
        assert!(tensor.data_offsets.0.is_multiple_of(arrays[&*name].dtype().bytes()), "{name}");
    }
    let largest = open(&npy("'>u8'", "False", "", &(u64::MAX - 1).to_be_bytes()), |file| read_array(file));
    assert_eq!(largest.unwrap().to_vec::<u64>().unwrap(), [u64::MAX - 1]);
}

/// A few changes, most of them to the `header` bytes at the start, where they do more than alter a number.
fn mutate(original: &[u8], header: usize, rng: &mut SmallRng) -> Vec<u8> {
    let mut bytes = original.to_vec();
    for _ in 0..rng.random_range(1..=2) {
        let Some(last) = bytes.len().checked_sub(1) else { break };
        let last = if rng.random_bool(0.8) { header.min(last) } else { last };
        let at = rng.random_range(0..=last);
        let digit = bytes[at..].iter().position(u8::is_ascii_digit).map_or(at, |offset| at + offset);
        match rng.random_range(0..7) {
            0 => bytes[at] ^= 1 << rng.random_range(0..8),
            1 => bytes.truncate(at),
            2 => bytes[at..].iter_mut().take(4).for_each(|byte| *byte = 0xff),
            3 => _ = bytes.splice(digit..digit, vec![b'9'; rng.random_range(1..20)]),
            4 => _ = bytes.remove(at),
            _ => bytes[digit] = rng.random_range(b'0'..=b'9'),
        }
    }
    bytes
}

#[test]
fn a_damaged_array_file_gives_an_error_or_arrays() {
    let single = npy("'>f8'", "True", "2, 3", &[0; 48]);
    let arrays = Arrays::from([("a", Array::zeros([2, 3])), ("b", Array::zeros([0, 5]))]);
    let originals = [
        compressed(&[("a.npy", &single)]),
        single,
        written("x.npz", &arrays),
        written("x.safetensors", &arrays),
    ];
    let mut rng = SmallRng::seed_from_u64(1);
    for original in originals {
        let is_read =
            |_: &_| open(&mutate(&original, original.len(), &mut rng), |file| read_arrays(file)).is_ok();
        assert!((1..1500).contains(&(0..1500).filter(is_read).count()));
    }
}

/// Drops, renames or reshapes a tensor, which leaves the file valid and so reaches the importer itself.
fn mutate_tensors(mut weights: Arrays, rng: &mut SmallRng) -> Arrays {
    let name = weights.iter().nth(rng.random_range(0..weights.len())).unwrap().0.to_owned();
    let array = weights.remove(&name).unwrap();
    let endings =
        ["", "_l0", "_l1", "_l2", "_l1023", "_l99999999999999999999", "_l0_reverse", "_l", "_l00", "_l0_g"];
    let shape: Vec<_> =
        (0..rng.random_range(0..4)).map(|_| *[0, 1, 2, 3, 4, 12, 16].choose(rng).unwrap()).collect();
    match rng.random_range(0..4) {
        0 => None,
        1 => weights.insert(name, Array::zeros(shape)),
        2 => weights.insert(name, Array::zeros([1 << 40, 0])),
        _ => {
            weights.insert(name.split("_l").next().unwrap().to_owned() + endings.choose(rng).unwrap(), array)
        }
    };
    weights
}

#[test]
fn a_damaged_state_dict_gives_an_error_or_a_model_that_runs() {
    let run = |file: &NamedTempFile| {
        let model = Import::new().batch_first(false).open(file)?;
        let size = |dim: &Dim| if let Dim::Fixed(size) = *dim { size } else { 2 };
        let input = Array::zeros(model.inputs()[0].dims.iter().map(size).collect::<Vec<_>>());
        let mut runner = model.load(&Device::cpu(), &Options::new().threads(1))?;
        Ok(runner.run(&Arrays::from([("input", input)])).unwrap())
    };
    let (mut rng, mut accepted) = (SmallRng::seed_from_u64(2), 0);
    for stack in [
        Stack::new(Kind::LstmProjected, 4, 2).direction(Direction::Bidirectional),
        Stack::new(Kind::Gru, 4, 2).input_width(3),
        Stack::new(Kind::RnnTanh, 1, 1),
    ] {
        let weights = stack.random_weights(1).unwrap();
        let original = written("model", &weights);
        for _ in 0..300 {
            let bytes = mutate(&original, 70 * (weights.len() + 1), &mut rng);
            let tensors =
                safetensors::serialize(views(&mutate_tensors(weights.clone(), &mut rng)), None).unwrap();
            accepted += [bytes, tensors].iter().filter(|bytes| open(bytes, run).is_ok()).count();
        }
    }
    assert!((1..1800).contains(&accepted));
}

/// Tensors of these names and shapes, all zeros. Unlike `written`, it does not wait for the disk.
fn views(arrays: &Arrays) -> Vec<(&str, safetensors::tensor::TensorView<'static>)> {
    static ZEROS: [u8; 1 << 14] = [0; 1 << 14];
    let view = |array: &Array| {
        let bytes = &ZEROS[..size_of_val(array.data())];
        safetensors::tensor::TensorView::new(safetensors::Dtype::F32, array.shape().into(), bytes).unwrap()
    };
    arrays.iter().map(|(name, array)| (name, view(array))).collect()
}
