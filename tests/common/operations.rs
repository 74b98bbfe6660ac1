//! Every operation of the IR in every dtype, many to a model so that a GPU compiles few kernels.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use strum::VariantArray;
use wavefold::{Array, Arrays, DType, IntTensor, Io, List, Model, Precision, Strategy, Tensor, dims};
use wavefold_dsl::raw::{self, apply, cast};
use wavefold_ir::{Binary, Layout, Number, Op, Reduction, Shape, Unary, ensure};

use super::gallery::noise;
use super::suites::rotate;
use super::trial::Trial;

const FLOATS: [DType; 2] = [DType::F32, DType::F64];

/// The dtypes that arithmetic is done in.
fn computed() -> impl Iterator<Item = DType> {
    DType::VARIANTS.iter().copied().filter(|dtype| dtype.computed_as() == *dtype)
}

/// Numbers at which some function or cast has an edge.
fn edges(dtype: DType) -> Array {
    if dtype.is_integer() {
        let (bits, mixed) = (8 * dtype.bytes() as i64, 0x5a3c_96e1_0f87_d2b4);
        let lowest = -1i64 << (bits - 1);
        let numbers = [0, 1, -1, 2, -2, 3, -7, 100, bits - 1, bits, lowest, !lowest, mixed, (1 << 24) + 1];
        return Array::from_slice([numbers.len()], &numbers).unwrap().cast(dtype);
    }
    let small = [0.0, -0.0, 1.0, -1.0, 0.5, -0.75, 1.5, 2.5, -2.5, 3.0, 1e-3, 1.0 + 1.0 / 4096.0, 41.0];
    let large = [-300.7, 7e4, 3e9, 1e19, -1e30, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];
    Array::from_slice([small.len() + large.len()], &[&small[..], &large].concat()).unwrap().cast(dtype)
}

fn integers(shape: &[usize], range: std::ops::Range<i64>) -> Array {
    let mut rng = SmallRng::seed_from_u64(range.end as u64);
    let numbers = Vec::from_iter((0..shape.iter().product()).map(|_: usize| rng.random_range(range.clone())));
    Array::from_slice(shape, &numbers).unwrap()
}

/// A list of tensors of any dtype.
fn list(io: &Io, name: &str, shape: &[usize], dtype: DType) -> List<Tensor> {
    let dims = Vec::from_iter(dims!["count"].into_iter().chain(shape.iter().map(|&length| length.into())));
    match dtype {
        DType::Bool => raw::as_list(raw::untyped(io.input::<List<wavefold::BoolTensor>>(name, dims))),
        _ if dtype.is_integer() => {
            raw::as_list(raw::untyped(io.input_as::<List<IntTensor>>(name, dims, dtype)))
        }
        _ => io.input_as(name, dims, dtype),
    }
}

fn output(io: &Io, name: impl AsRef<str>, values: List<Tensor>) {
    io.output(name.as_ref(), values);
}

fn constant(number: i64, dtype: DType) -> Tensor {
    apply(Op::Constant(Number::integer(number, dtype), Shape::default()), &[])
}

fn binary(op: Binary, a: Tensor, b: Tensor) -> Tensor {
    apply(Op::Binary(op), &[a, b])
}

fn trial(name: String, inputs: Arrays, define: impl FnOnce(&Io)) -> Trial {
    Trial::new(name, (Model::trace(define).unwrap(), inputs)).strategy(Strategy::Auto)
}

/// Each function and cast on each edge, or each pair of edges.
pub fn elementwise() -> impl Iterator<Item = Trial> {
    DType::VARIANTS.iter().map(|&dtype| {
        let edges = edges(dtype);
        let width = edges.shape()[0];
        trial(
            format!("functions of {dtype}"),
            Arrays::from([("column", reshaped(&edges, [width, 1]))]),
            |io| {
                let row: Tensor = match dtype.is_integer() {
                    true => raw::untyped(io.weight_as::<IntTensor>("row", &edges, dtype)),
                    false => io.weight_as("row", &edges, dtype.computed_as()),
                };
                let column = list(io, "column", &[1], dtype);
                for &to in DType::VARIANTS {
                    output(io, format!("to {to}"), column.map(|x| cast(x, to)));
                }
                if dtype.computed_as() != dtype {
                    return;
                }
                for &op in Unary::VARIANTS.iter().filter(|op| op.takes(dtype)) {
                    output(io, format!("{op:?}"), column.map(|x| apply(Op::Unary(op), &[x])));
                }
                for &op in Binary::VARIANTS.iter().filter(|op| op.takes(dtype)) {
                    output(io, format!("{op:?}"), column.map(|x| binary(op, x, row)));
                }
                let lowest = constant(i64::MIN, dtype);
                output(
                    io,
                    "select",
                    column.map(|x| apply(Op::Select, &[binary(Binary::Less, x, row), x, lowest])),
                );
                // Work on weights alone.
                output(io, "order", column.map(|_| apply(Op::ArgSort, &[row])));
            },
        )
    })
}

fn reshaped(array: &Array, shape: [usize; 2]) -> Array {
    let exact = match array.dtype() {
        DType::U64 => Array::from_slice(shape, &array.to_vec::<u64>().unwrap()),
        dtype if dtype.is_integer() => Array::from_slice(shape, &array.to_vec::<i64>().unwrap()),
        _ => Array::from_slice(shape, &array.cast(DType::F64).to_vec::<f64>().unwrap()),
    };
    exact.unwrap().cast(array.dtype())
}

/// The operations that mix columns. Rows have many ties, and some indices are repeated or out of range.
fn mixing(dtype: DType, width: usize) -> Trial {
    let inputs = Arrays::from([
        ("x", integers(&[3, 2, width], -90..90).cast(dtype)),
        ("matrix", integers(&[3, width, 5], -3..4).cast(dtype)),
        ("index", integers(&[3, width], -1..width as i64 / 2 + 2)),
    ]);
    trial(format!("rows of {width} {dtype}"), inputs, |io| {
        let (xs, indices) = (list(io, "x", &[2, width], dtype), list(io, "index", &[width], DType::I64));
        let [sum, max] = [Reduction::Sum, Reduction::Max];
        let windows =
            Layout { start: 0, dimensions: vec![(2, width), (width - width / 2, 1), (1 + width / 2, 1)] };
        let running = [false, true].map(|is_reversed| Op::RunningSum { is_reversed });
        for op in
            running.into_iter().chain([Op::Reduce(sum), Op::Reduce(max), Op::ArgSort, Op::Rearrange(windows)])
        {
            output(io, op.to_string(), xs.map(|x| apply(op, &[x])));
        }
        let scatters = [sum, max].map(|how| Op::Scatter { how, width: width.div_ceil(2) });
        for op in scatters.into_iter().chain([Op::Gather]) {
            let mixed =
                xs.zip(indices).map(|(x, index)| apply(op.clone(), &[binary(Binary::Add, x, x), index]));
            // A column that gets nothing is infinite, and its gradient would be NaN.
            output(io, op.to_string(), mixed.map(|x| binary(Binary::Max, x, constant(-500, dtype))));
        }
        let matrices = list(io, "matrix", &[width, 5], dtype);
        output(io, "matmul", xs.zip(matrices).map(|(x, matrix)| apply(Op::MatMul, &[x, matrix])));
        output(io, "concat", xs.map(|x| apply(running_sum(), &[apply(Op::Concat, &[x, x])])));
    })
}

fn running_sum() -> Op {
    Op::RunningSum { is_reversed: false }
}

pub fn rows() -> impl Iterator<Item = Trial> {
    computed().enumerate().map(|(turn, dtype)| mixing(dtype, rotate(&[33, 1, 150, 7, 64], turn + 3)))
}

/// Gradients of rows, of each smooth function, and each kind of list reduction in f64.
pub fn gradients() -> impl Iterator<Item = Trial> {
    let smooth = FLOATS.map(|dtype| {
        let inputs = Arrays::from([("x", Array::from_fn([3, 5], |at| 0.1 + at as f32 / 19.0).cast(dtype))]);
        trial(format!("slopes in {dtype}"), inputs, |io| {
            let xs = list(io, "x", &[5], dtype);
            for &op in Unary::VARIANTS.iter().filter(|&&op| op != Unary::Trigamma) {
                let shift = constant((op == Unary::Acosh).into(), dtype);
                output(
                    io,
                    format!("{op:?}"),
                    xs.map(|x| apply(Op::Unary(op), &[binary(Binary::Add, x, shift)])),
                );
            }
            for &op in Binary::VARIANTS.iter().filter(|op| op.takes(dtype) && !op.is_comparison()) {
                output(io, format!("{op:?}"), xs.map(|x| binary(op, x, apply(Op::Unary(Unary::Cos), &[x]))));
            }
        })
    });
    let sums = FLOATS.map(|dtype| embedding(dtype, dtype == DType::F64));
    let all = smooth.into_iter().chain(FLOATS.map(|dtype| mixing(dtype, 37))).chain(sums);
    all.map(|trial| trial.gradient_of_floats())
}

/// A table with more rows than a GPU has warps, some of which are looked up many times.
fn embedding(dtype: DType, multiplies: bool) -> Trial {
    const ROWS: usize = 5003;
    let symbols =
        Vec::from_iter((0..800).map(|at: i64| if at % 3 == 0 { at % 7 } else { at * at % ROWS as i64 }));
    let inputs = Arrays::from([("symbols", Array::from_slice([symbols.len()], &symbols).unwrap())]);
    trial(format!("embedding in {dtype}"), inputs, |io| {
        let table: List<Tensor> = io.weight_as("table", &noise("table", &[ROWS, 6]), dtype);
        let [heads, bias]: [Tensor; 2] = [("heads", vec![2, 3, 4]), ("bias", vec![8])]
            .map(|(name, shape)| io.weight_as(name, &noise(name, &shape), dtype));
        let rows = table.gather(io.input("symbols", dims!["count"]));
        io.output(
            "y",
            rows.map(|row| if multiplies { (row.matmul(heads) + bias).tanh() } else { row.tanh() }),
        );
    })
}

/// A recurrence with a check, an argmax, noise, and carries and inputs of other dtypes beside its state.
/// The check fails if an element of `x` is 1 or more.
pub fn side_computations() -> Trial {
    let (batch, length, hidden) = (11, 6, 20);
    let inputs = Arrays::from([
        ("x", noise("x", &[batch, length, hidden])),
        ("keys", integers(&[batch, length], i64::MIN..i64::MAX)),
        ("bytes", integers(&[batch, length, hidden], 0..256).cast(DType::U8)),
    ]);
    trial("side computations".into(), inputs, |io| {
        let xs: List<List<Tensor>> = io.input("x", dims!["batch", "length", hidden]);
        let keys: List<List<IntTensor>> = io.input("keys", dims!["batch", "length"]);
        let bytes: List<List<IntTensor>> = io.input_as("bytes", dims!["batch", "length", hidden], DType::U8);
        let u: Tensor = io.weight("u", &noise("u", &[hidden, hidden]));
        let zeros = |dtype| cast(Tensor::zeros([hidden]), dtype);
        let results = xs.zip(keys).zip(bytes).map(|((xs, keys), bytes)| {
            let initial = (zeros(DType::F32), zeros(DType::U8), zeros(DType::F64));
            let (last, best) =
                xs.zip(keys).zip(bytes).scan(initial, |(h, count, total), ((x, key), byte)| {
                    x.less(1.0).assert("`x` is too large");
                    let bits = binary(Binary::Hash, raw::untyped(key), apply(Op::Columns(hidden), &[]));
                    let count = binary(
                        Binary::Add,
                        count,
                        binary(Binary::Xor, raw::untyped(byte), cast(bits, DType::U8)),
                    );
                    let h =
                        (x + h.matmul(u) * 0.25 + apply(Op::Unary(Unary::Sin), &[cast(count, DType::F32)]))
                            .tanh();
                    let total = binary(Binary::Add, total, cast(count, DType::F64));
                    ((h, count, total), cast(count, DType::F32).argmax())
                });
            (last, best)
        });
        io.output("h", results.map(|((h, ..), _)| h));
        io.output("count", results.map(|((_, count, _), _)| count));
        io.output("total", results.map(|((.., total), _)| total));
        io.output("best", results.map(|(_, best)| best));
    })
}

/// That recurrence in each precision, resident and stepped.
pub fn recurrences() -> impl Iterator<Item = Trial> {
    let trial = side_computations();
    let ways =
        Precision::ALL.iter().flat_map(|&it| [Strategy::Resident, Strategy::Stepped].map(|way| (it, way)));
    ways.map(move |(precision, strategy)| trial.precision(precision).strategy(strategy))
}

/// Whole quotients, which a fast division would leave just short.
pub fn whole_quotients() -> Trial {
    let inputs = Arrays::from([("x", Array::from_fn([4, 64], |at| at as f32 + 1.0))]);
    trial("whole quotients".into(), inputs, |io| {
        let xs = list(io, "x", &[64], DType::F32);
        output(io, "y", xs.map(|x| cast((x * x) / x, DType::I32)));
    })
}

/// A cell with a loop unrolled in it, each of whose steps has a weight of its own and, if asked, needs a whole row.
pub fn unrolled(steps: usize, reduces: bool) -> Trial {
    let inputs = Arrays::from([("x", noise("x", &[3, 5]))]);
    trial(format!("{steps} unrolled steps"), inputs, |io| {
        let names = (0..steps).map(|step| format!("w{step}"));
        let weights: Vec<Tensor> = names.map(|name| io.weight(&name, &noise(&name, &[5]))).collect();
        let step =
            |h: Tensor, &w: &Tensor| h * 0.9 + (w + if reduces { h.row_mean() } else { h } * 0.05).tanh();
        output(io, "y", list(io, "x", &[5], DType::F32).map(|x| weights.iter().fold(x, step)));
    })
}

impl Trial {
    /// As [`gradient`](Self::gradient), for a model that also has integers.
    fn gradient_of_floats(&self) -> Self {
        let (exact, mut inputs) = (self.model.interpret(&self.inputs).unwrap(), self.inputs.clone());
        let floats = |arrays: &Arrays| {
            Vec::from_iter(
                arrays.iter().filter(|(_, it)| it.dtype().is_float()).map(|(name, _)| name.to_owned()),
            )
        };
        for name in floats(&exact) {
            inputs.insert(format!("{name}.grad"), noise(&name, exact[name.as_str()].shape()));
        }
        let gradient = wavefold::Gradient::of_outputs(floats(&exact)).inputs(floats(&self.inputs));
        let model = self.model.gradient(&gradient).unwrap();
        Self { name: format!("gradient of {}", self.name), model, inputs, ..self.clone() }
    }

    /// Fails unless each integer is the interpreter's, and each float is close to it or the same infinity or NaN.
    pub fn compare_each(&self, outputs: &Arrays) -> Result<(), String> {
        for (name, exact) in self.model.interpret(&self.inputs).unwrap().iter() {
            let (dtype, got) = (exact.dtype(), &outputs[name]);
            ensure!(got.dtype() == dtype, "`{name}` is {}, not {dtype}", got.dtype());
            let tolerance = match dtype {
                DType::F32 => self.precision.tolerance().max(1e-5),
                DType::F64 => 1e-11,
                _ => 0.0,
            };
            ensure!(dtype.is_float() || got == exact, "`{name}` is {got:?}, not {exact:?}");
            let [got, exact] = [got, exact].map(|array| array.cast(DType::F64).to_vec::<f64>().unwrap());
            for (at, (got, exact)) in got.into_iter().zip(exact).enumerate() {
                let is_close = exact.is_finite() && (got - exact).abs() <= tolerance * (1.0 + exact.abs());
                let is_same = got == exact || got.is_nan() && exact.is_nan();
                ensure!(is_close || is_same, "element {at} of `{name}` is {got}, not {exact}");
            }
        }
        Ok(())
    }
}
