//! The CUDA layer against the real libraries. Run with `--ignored`, and `nvrtc_` or `gpu_` as a filter.

use std::time::{Duration, Instant};

use half::{bf16, f16};
use wavefold_runtime::Error;
use wavefold_runtime::cuda::{
    Blas, Event, Function, Gpu, Graph, HostFlag, LaunchShape, Matrix, Memory, Module, Operands, Product,
    compile, compile_cached, spilled_bytes,
};
use wavefold_runtime::cudnn::{
    Algorithm, Cell, Cudnn, Data, LayerWeights, Method, Mode, Outputs, Problem, Rnn, Uploaded,
};

const BUDGET: Duration = Duration::from_millis(10);
const ALL_OPERANDS: [Operands; 4] = [Operands::F32, Operands::Tf32, Operands::F16, Operands::Bf16];

const KERNELS: &str = r#"
extern "C" __global__ void add(float* values, long long count, long long amount) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  long long i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) values[i] += amount;
}
extern "C" __global__ void report_cluster(unsigned* flag) {
  unsigned blocks = 1;
#if __CUDA_ARCH__ >= 900
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
#endif
  *flag = blocks;
}
extern "C" __global__ void __launch_bounds__(1024, 2) crowded(volatile float* values) {
  float held[96];
#pragma unroll
  for (int i = 0; i < 96; i++) held[i] = values[i];
#pragma unroll
  for (int i = 0; i < 96; i++) values[i] = held[95 - i];
}
"#;

fn kernel(gpu: &Gpu, name: &str) -> Function {
    let (major, minor) = gpu.properties().compute_capability;
    let compiled = compile(KERNELS, &format!("sm_{major}{minor}")).unwrap();
    gpu.load(&compiled.code).unwrap().function(name).unwrap()
}

/// Repeatable values between `-scale` and `scale`.
fn noise(seed: usize, count: usize, scale: f32) -> Vec<f32> {
    let mut state = (seed as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        ((state >> 40) as f32 / (1 << 23) as f32 - 1.0) * scale
    };
    std::iter::repeat_with(next).take(count).collect()
}

fn assert_close(what: &str, actual: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    for (index, (a, e)) in actual.iter().zip(expected).enumerate() {
        assert!((a - e).abs() <= tolerance, "{what}: element {index} is {a}, not {e}");
    }
}

#[test]
fn handles_can_be_shared_between_threads() {
    fn shareable<T: Send + Sync>() {}
    shareable::<(Gpu, Memory, HostFlag, Module, Function, Graph, Event, Blas, Error)>();
}

#[test]
fn a_gpu_that_is_not_there_is_an_error() {
    assert!(Gpu::open(usize::MAX).is_err());
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_and_reports_spills_every_time() {
    for compiler in [compile, compile, compile_cached, compile_cached] {
        let compiled = compiler(KERNELS, "sm_90a").unwrap();
        assert!(compiled.code.starts_with(b"\x7fELF"));
        assert!(
            String::from_utf8(compiler(KERNELS, "compute_80").unwrap().code)
                .unwrap()
                .contains(".target sm_80")
        );
        assert_eq!(spilled_bytes(&compiled.log, "add"), Some(0), "{}", compiled.log);
        assert!(spilled_bytes(&compiled.log, "crowded") > Some(0), "{}", compiled.log);
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_explains_bad_input() {
    let error = compile("__global__ void f() { undeclared(); }", "sm_80").unwrap_err();
    assert!(matches!(&error, Error::Compile { log } if log.contains("undeclared")), "{error}");
    assert!(matches!(compile(KERNELS, "sm_1"), Err(Error::Compile { .. })));
    assert!(matches!(compile(KERNELS, "hopper"), Err(Error::InvalidArgument(_))));
    assert!(matches!(compile("\0", "sm_80"), Err(Error::InvalidArgument(_))));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_work_leaves_the_threads_context_as_it_was() {
    let current = || {
        let mut context = std::ptr::null_mut();
        // SAFETY: the driver has started, and the pointer is to a live variable.
        unsafe { cudarc::driver::sys::cuCtxGetCurrent(&mut context) }.result().unwrap();
        context
    };
    let gpu = Gpu::open(0).unwrap();
    assert!(current().is_null());
    let (memory, add) = (gpu.alloc(4).unwrap(), kernel(&gpu, "add"));
    gpu.upload(&memory, 0, &[1.0]).unwrap();
    // SAFETY: the kernel adds to one number, which is allocated.
    let graph =
        gpu.capture(|| unsafe { gpu.launch(&add, &LaunchShape::new([1; 3], 32), &[memory.address(), 1, 2]) });
    gpu.replay(&graph.unwrap()).unwrap();
    assert_eq!(gpu.download(&memory).unwrap(), [3.0]);
    drop((memory, add, gpu));
    assert!(current().is_null());
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_memory_on_the_host_serves_like_any() {
    let gpu = Gpu::open(0).unwrap();
    let (host, device, add) = (gpu.alloc_on_host(4).unwrap(), gpu.alloc(16).unwrap(), kernel(&gpu, "add"));
    assert!(host.is_on_host() && !device.is_on_host());
    gpu.upload(&host, 0, &[1.0, 2.0, 3.0, 4.0]).unwrap();
    gpu.fill_with(&host.part(4, 4).unwrap(), 7.0).unwrap();
    // SAFETY: the kernel adds to four numbers, which are allocated.
    unsafe { gpu.launch(&add, &LaunchShape::new([1; 3], 32), &[host.address(), 4, 2]) }.unwrap();
    assert_eq!(gpu.download(&host.part(4, 8).unwrap()).unwrap(), [9.0, 5.0]);
    gpu.copy(&device, &host).unwrap();
    gpu.fill(&host, 0).unwrap();
    gpu.copy(&host, &device.part(8, 8).unwrap()).unwrap();
    assert_eq!(gpu.download(&host).unwrap(), [5.0, 6.0, 0.0, 0.0]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_memory_is_bounds_checked() {
    let gpu = Gpu::open(0).unwrap();
    let memory = gpu.alloc(12).unwrap();
    gpu.fill(&memory, 0).unwrap();
    gpu.upload(&memory, 4, &[1.0, 2.0]).unwrap();
    assert!(gpu.upload(&memory, 8, &[1.0, 2.0]).is_err());
    assert!(gpu.upload(&memory, usize::MAX, &[1.0]).is_err());
    assert!(matches!(gpu.alloc(1 << 42), Err(Error::OutOfMemory { .. })));
    assert_eq!(gpu.download(&memory).unwrap(), [0.0, 1.0, 2.0]);
    assert!(gpu.download(&gpu.alloc(0).unwrap()).unwrap().is_empty());
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_launches_replays_and_times() {
    let gpu = Gpu::open(0).unwrap();
    let add = kernel(&gpu, "add");
    let values = gpu.alloc(4 * 1000).unwrap();
    let overlap_previous = gpu.properties().compute_capability.0 >= 9;
    let shape = LaunchShape { overlap_previous, ..LaunchShape::new([8, 1, 1], 128) };
    // SAFETY: the kernel takes these three arguments, and `values` holds 1000 numbers.
    let launch = |amount| unsafe { gpu.launch(&add, &shape, &[values.address(), 1000, amount]) };
    gpu.fill(&values, 0).unwrap();
    launch(1).unwrap();

    assert!(gpu.capture(|| launch(1000).and_then(|()| gpu.synchronize())).is_err());
    assert!(gpu.capture(|| gpu.capture(|| Ok(())).map(drop)).is_err());
    let graph = gpu.capture(|| {
        launch(10)?;
        std::thread::scope(|scope| scope.spawn(|| gpu.alloc(1 << 20).map(drop)).join().unwrap())?;
        drop(gpu.alloc(16)?);
        launch(100)
    });
    let graph = graph.unwrap();
    gpu.replay(&graph).unwrap();
    gpu.replay(&graph).unwrap();
    assert_eq!(gpu.download(&values).unwrap(), [221.0; 1000]);

    let ms = gpu.median_ms(BUDGET, || gpu.replay(&graph)).unwrap();
    println!("{:?}: two kernels take {ms:.4} ms", gpu.properties());
    assert!(ms > 0.0 && ms < 100.0);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_runs_the_largest_blocks_and_clusters() {
    let gpu = Gpu::open(0).unwrap().with_new_stream().unwrap();
    let report = kernel(&gpu, "report_cluster");
    let shared_bytes = gpu.properties().shared_bytes_per_block;
    report.allow_shared_bytes(shared_bytes).unwrap();
    assert_eq!(report.blocks_per_sm(64, shared_bytes).unwrap(), 1);
    assert!(report.resources().unwrap().registers > 0);
    let cluster = if gpu.properties().compute_capability.0 == 9 { 16 } else { 1 };
    if cluster > 1 {
        report.allow_large_clusters().unwrap();
        assert!(report.resident_clusters(cluster, 64, shared_bytes).unwrap() >= 1);
    }
    let flag = gpu.host_flag().unwrap();
    let shape =
        LaunchShape { shared_bytes, cluster, cooperative: true, ..LaunchShape::new([cluster, 1, 1], 64) };
    // SAFETY: the kernel takes one address, and writes one `u32` there.
    unsafe { gpu.launch(&report, &shape, &[flag.address()]) }.unwrap();
    gpu.synchronize().unwrap();
    assert_eq!(flag.get(), cluster);
}

fn upload_operand(gpu: &Gpu, operands: Operands, values: &[f32]) -> Memory {
    let paired = |bits: fn(f32) -> u16| -> Vec<f32> {
        let word =
            |pair: &[f32]| pair.iter().rev().fold(0, |word, &value| word << 16 | u32::from(bits(value)));
        values.chunks(2).map(|pair| f32::from_bits(word(pair))).collect()
    };
    let words = match operands {
        Operands::F32 | Operands::Tf32 => values.to_vec(),
        Operands::F16 => paired(|value| f16::from_f32(value).to_bits()),
        Operands::Bf16 => paired(|value| bf16::from_f32(value).to_bits()),
    };
    let memory = gpu.alloc(4 * words.len()).unwrap();
    gpu.upload(&memory, 0, &words).unwrap();
    memory
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_blas_matches_a_loop_inside_a_graph() {
    let gpu = Gpu::open(0).unwrap();
    let blas = Blas::new(&gpu).unwrap();
    let (batches, rows, columns, depth, left_stride) = (3, 5, 19, 37, 41);
    let (left, right) = (noise(1, batches * rows * left_stride, 1.0), noise(2, depth * columns, 1.0));
    let element = |i: usize| {
        (0..depth).map(|k| left[i / columns * left_stride + k] * right[k * columns + i % columns]).sum()
    };
    let expected: Vec<f32> = (0..batches * rows * columns).map(element).collect();

    for (operands, tolerance) in ALL_OPERANDS.into_iter().zip([1e-5, 1e-2, 1e-2, 5e-2]) {
        let (left, right) = (upload_operand(&gpu, operands, &left), upload_operand(&gpu, operands, &right));
        let result = gpu.alloc(4 * expected.len()).unwrap();
        gpu.fill(&result, 0xff).unwrap();
        let product = Product {
            operands,
            rows,
            columns,
            depth,
            batches,
            left: Matrix {
                address: left.address(),
                row_stride: left_stride,
                batch_stride: rows * left_stride,
            },
            right: Matrix { address: right.address(), row_stride: columns, batch_stride: 0 },
            result: Matrix { address: result.address(), row_stride: columns, batch_stride: rows * columns },
        };
        // SAFETY: the three allocations are distinct, have these shapes and outlive the replay.
        let graph = gpu.capture(|| unsafe { blas.product(&product) }).unwrap();
        gpu.replay(&graph).unwrap();
        assert_close(&format!("{operands:?}"), &gpu.download(&result).unwrap(), &expected, tolerance);
    }
}

/// One step of one row, in place. A GRU's `c` is empty.
fn plain_step(cell: Cell, layer: &LayerWeights, x: &[f32], h: &mut [f32], c: &mut [f32]) {
    let sigmoid = |x: f32| 1.0 / (1.0 + (-x).exp());
    let affine = |matrix: &[f32], bias: &[f32], vector: &[f32]| -> Vec<f32> {
        let dot = |row: &[f32]| row.iter().zip(vector).map(|(a, b)| a * b).sum::<f32>();
        matrix.chunks(vector.len()).zip(bias).map(|(row, bias)| dot(row) + bias).collect()
    };
    let (of_x, of_h) = (affine(layer.weight_ih, layer.bias_ih, x), affine(layer.weight_hh, layer.bias_hh, h));
    let hidden = h.len();
    for unit in 0..hidden {
        let gate = |index: usize| of_x[index * hidden + unit] + of_h[index * hidden + unit];
        h[unit] = match cell {
            Cell::Lstm => {
                c[unit] = sigmoid(gate(1)) * c[unit] + sigmoid(gate(0)) * gate(2).tanh();
                sigmoid(gate(3)) * c[unit].tanh()
            }
            Cell::Gru => {
                let candidate = (of_x[2 * hidden + unit] + sigmoid(gate(0)) * of_h[2 * hidden + unit]).tanh();
                candidate + sigmoid(gate(1)) * (h[unit] - candidate)
            }
        };
    }
}

fn plain_loop(problem: &Problem) -> Outputs {
    let (&Problem { batch, hidden, length, .. }, directions) = (problem, problem.directions());
    let (mut sequence, mut h_n, mut c_n) =
        (problem.input.to_vec(), problem.h_0.to_vec(), problem.c_0.to_vec());
    for (index, passes) in problem.layers.chunks(directions).enumerate() {
        let width = sequence.len() / (length * batch);
        let mut output = vec![0.0; length * batch * directions * hidden];
        for (direction, layer) in passes.iter().enumerate() {
            for row in 0..batch {
                let start = ((index * directions + direction) * batch + row) * hidden;
                let h = &mut h_n[start..start + hidden];
                let c = c_n.get_mut(start..start + hidden).unwrap_or_default();
                let steps = problem.lengths.map_or(length, |lengths| lengths[row]);
                for step in 0..steps {
                    let position = if direction == 0 { step } else { steps - 1 - step } * batch + row;
                    plain_step(problem.cell, layer, &sequence[position * width..][..width], h, c);
                    output[(position * directions + direction) * hidden..][..hidden].copy_from_slice(h);
                }
            }
        }
        sequence = output;
    }
    Outputs { output: sequence, h_n, c_n }
}

fn check_every_method(cudnn: &Cudnn, problem: &Problem, precision: Operands, tolerance: f32) {
    let (expected, mut uploaded) = (plain_loop(problem), Uploaded::default());
    for method in Method::all(precision) {
        let Problem { cell, depth, lengths, .. } = problem;
        let directions = problem.directions();
        let what = format!("{cell:?}, {precision:?}, depth {depth} x {directions}, {lengths:?}, {method}");
        let began = Instant::now();
        let rnn = cudnn.rnn(problem, method, &mut uploaded).unwrap();
        println!("{what}: set-up {:.3} s, accepted: {}", began.elapsed().as_secs_f64(), rnn.is_some());
        let Some(rnn) = rnn else {
            // Not every release of cuDNN has a bfloat16 network.
            assert!(
                method.algorithm != Algorithm::Standard || method.data == Data::Bf16,
                "{what} was refused"
            );
            continue;
        };
        for mode in [Mode::Eager, Mode::Graph] {
            println!("    {mode}: {:.4?} ms", Rnn::median_ms(&[&rnn], 1, mode, BUDGET).unwrap());
            let actual = rnn.outputs().unwrap();
            assert_close(&format!("{what}, {mode}, output"), &actual.output, &expected.output, tolerance);
            assert_close(&format!("{what}, {mode}, h_n"), &actual.h_n, &expected.h_n, tolerance);
            assert_close(&format!("{what}, {mode}, c_n"), &actual.c_n, &expected.c_n, tolerance);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_cudnn_matches_a_loop_in_every_accepted_method() {
    let cudnn = Cudnn::new(&Gpu::open(0).unwrap()).unwrap();
    println!("cuDNN {}", cudnn.version());
    let (batch, hidden, length, input_width) = (8, 64, 7, 32);
    let ragged = Some(&[3, 7, 1, 5, 7, 2, 6, 3][..]);
    // Each new kernel of the dynamic algorithm is slow to compile, so only the first is tried in every precision.
    // The second depth reuses that kernel.
    let networks = [
        (Cell::Lstm, 2, 1, None, &ALL_OPERANDS[..]),
        (Cell::Lstm, 3, 1, None, &ALL_OPERANDS[..]),
        (Cell::Lstm, 2, 1, ragged, &[Operands::F32, Operands::F16]),
        (Cell::Lstm, 2, 2, None, &[Operands::F16]),
        (Cell::Lstm, 2, 2, ragged, &[Operands::F16]),
        (Cell::Gru, 2, 1, None, &[Operands::F32]),
        (Cell::Gru, 2, 2, ragged, &[Operands::F32]),
    ];
    for (cell, depth, directions, lengths, precisions) in networks {
        let parameters = |pass: usize| {
            let widths = [if pass < directions { input_width } else { directions * hidden }, hidden, 1, 1];
            [0, 1, 2, 3].map(|part| noise(10 + 4 * pass + part, cell.gates() * hidden * widths[part], 0.3))
        };
        let parameters: Vec<_> = (0..depth * directions).map(parameters).collect();
        let layers: Vec<_> = parameters
            .iter()
            .map(|[weight_ih, weight_hh, bias_ih, bias_hh]| LayerWeights {
                weight_ih,
                weight_hh,
                bias_ih,
                bias_hh,
            })
            .collect();
        let (input, state) = (&noise(1, length * batch * input_width, 1.0), layers.len() * batch * hidden);
        let (h_0, c_0) = (&noise(2, state, 1.0), &noise(3, if cell == Cell::Lstm { state } else { 0 }, 1.0));
        for &precision in precisions {
            let problem = Problem {
                cell,
                is_bidirectional: directions == 2,
                batch,
                hidden,
                length,
                lengths,
                depth,
                input_width,
                layers: &layers,
                input,
                h_0,
                c_0,
                cotangents: None,
            };
            let tolerance = match precision {
                Operands::F32 => 5e-5,
                Operands::Tf32 | Operands::F16 => 1e-2,
                Operands::Bf16 => 6e-2,
            };
            check_every_method(&cudnn, &problem, precision, tolerance);
        }
    }
}
