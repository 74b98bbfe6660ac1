//! Every operation in every dtype on the CPU, against the interpreter: on awkward numbers, shapes and addresses.

use std::sync::Arc;

use strum::VariantArray;
use wavefold_cpu::{Executor, Tuning, Vectors};
use wavefold_dsl::{Dim, Source, Tensor, Trace, raw};
use wavefold_ir::nests::lower;
use wavefold_ir::program::{Derivative, InputId, OutputId, Program, differentiate, interpret};
use wavefold_ir::schedule::schedule;
use wavefold_ir::{Arena, Binary, DType, Data, Layout, Number, Op, Reduction, Scalar, Shape, Sizes, Unary};

/// One of each way to compute, and each end of the integers.
const DTYPES: [DType; 7] =
    [DType::F32, DType::F64, DType::I64, DType::U64, DType::I32, DType::U16, DType::I8];
const FLOATS: [f64; 23] = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -1.5,
    2.5,
    0.1,
    -0.7,
    3.0,
    7.25,
    -20.0,
    255.5,
    1e-30,
    1e-41,
    1e8,
    -3e9,
    1e19,
    -1e30,
    65_519.0,
    f64::INFINITY,
    f64::NEG_INFINITY,
    f64::NAN,
];
/// One has a signalling NaN in each word, and the small ones have a subnormal.
const INTEGERS: [i64; 23] = [
    0,
    1,
    -1,
    2,
    -2,
    3,
    7,
    8,
    16,
    31,
    32,
    63,
    64,
    -128,
    127,
    255,
    5003,
    (1 << 24) + 1,
    -(1 << 31),
    (1 << 53) + 1,
    0x7fa0_0001_7fa0_0001,
    i64::MIN,
    i64::MAX,
];
/// Small tiles, blocks and strips on several threads.
const FINE: Tuning = Tuning {
    threads: 3,
    thread_work: 1,
    handover_work: 1,
    tile_rows: 2,
    tile_elements: 1,
    thin_rows: 3,
    block_points: 6,
};

/// A number that is hard to get right.
fn awkward(dtype: DType, index: usize) -> Scalar {
    match dtype.is_integer() {
        true => Number::integer(INTEGERS[index % INTEGERS.len()], dtype).scalar,
        false => Number::of(FLOATS[index % FLOATS.len()], dtype).scalar,
    }
}

/// Sums of these floats are exact in any order.
fn tame(dtype: DType, index: usize) -> Scalar {
    if dtype.is_integer() {
        awkward(dtype, index * 5)
    } else {
        Number::of((index * 7 % 13) as f64 / 4.0 - 1.5, dtype).scalar
    }
}

/// An input whose first `levels` dimensions are lists. It is a weight if its name starts with `w`.
fn input(trace: &Trace, name: &str, dims: &[usize], levels: usize, dtype: DType) -> Tensor {
    raw::input(trace, name, &Vec::from_iter(dims.iter().copied().map(Dim::Fixed)), levels, dtype).unwrap()
}

fn binary(op: Binary, a: Tensor, b: Tensor) -> Tensor {
    raw::apply(Op::Binary(op), &[a, b])
}

fn constant(value: f64, dtype: DType) -> Tensor {
    raw::apply(Op::Constant(Number::of(value, dtype), Shape::default()), &[])
}

/// Outputs each operation of the tensors in some lists.
fn output_each(
    trace: &Trace,
    prefix: &str,
    lists: &[Tensor],
    ops: impl Fn(&[Tensor]) -> Vec<(Op, Vec<Tensor>)>,
) {
    let (levels, mut names) = (raw::ty(lists[0]).unwrap().lists.len(), Vec::new());
    let results = raw::map(levels, lists, &mut |items| {
        let ops = ops(items);
        names.extend(ops.iter().enumerate().map(|(at, (op, _))| format!("{prefix} {at}: {op}")));
        Ok(ops.into_iter().map(|(op, args)| raw::apply(op, &args)).collect())
    });
    names.iter().zip(results.unwrap()).for_each(|(name, result)| trace.output(name, result));
}

struct Probe {
    program: Program,
    inputs: Arena<InputId, Data>,
}

impl Probe {
    fn new(program: Program, fill: impl Fn(&str, DType, usize) -> Scalar) -> Self {
        let inputs = program.inputs.map(|input| {
            let ty = program.ty(input.value);
            let scalars = (0..ty.elements(&Sizes::default())).map(|at| fill(&input.name, ty.dtype, at));
            Data::from_scalars(ty.dtype, scalars)
        });
        Self { program, inputs }
    }

    /// The outputs and the bytes that the call held. No input lies on a multiple of 8 bytes.
    fn run(
        &self,
        executor: &Executor,
        tuning: Tuning,
    ) -> wavefold_cpu::Result<(Arena<OutputId, Vec<f32>>, usize)> {
        let shifted = self.inputs.map(|data| [&[0.0], data.words()].concat());
        let mut call = executor.call(&Sizes::default(), tuning)?;
        let mut outputs = call.outputs()?;
        let profile = call.profile(&|id| &shifted[id][1..], &mut outputs)?;
        Ok((outputs, profile.activation_bytes))
    }

    fn executors(&self) -> impl Iterator<Item = (Vectors, Executor)> {
        let schedule = Arc::new(schedule(lower(&self.program)));
        Vectors::all().into_iter().map(move |vectors| {
            (vectors, Executor::new(schedule.clone(), vectors, &|id| self.inputs[id].words()).unwrap())
        })
    }

    /// Integers must be equal, and floats within so many roundings of their own size or of `floor`.
    fn check(&self, roundings: f64, floor: f64) {
        let inputs = self.inputs.map(|data| data.scalars().collect());
        let expected = interpret(&self.program, &Sizes::default(), &inputs, None).unwrap();
        for (vectors, executor) in self.executors() {
            for tuning in [Tuning::new(1), FINE] {
                for (id, words) in self.run(&executor, tuning).unwrap().0.iter() {
                    let output = &self.program.outputs[id];
                    let dtype = self.program.ty(output.value).dtype;
                    let unit = if dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
                    let found = Data::from_words(dtype, words.clone());
                    assert_eq!(found.len(), expected[id].len());
                    for (at, (found, &exact)) in found.scalars().zip(&expected[id]).enumerate() {
                        let (a, b) = (found.float(), exact.float());
                        let is_near = (a - b).abs() <= roundings * unit * b.abs().max(floor) && b.is_finite();
                        let is_right =
                            is_near || a == dtype.computed_as().round(b) || a.is_nan() && b.is_nan();
                        let [shown, wanted] = [found, exact].map(|scalar| Number { scalar, dtype });
                        assert!(
                            if dtype.is_integer() { found == exact } else { is_right },
                            "number {at} of `{}` is {shown}, not {wanted}, with {vectors:?} and {tuning:?}",
                            output.name
                        );
                    }
                }
            }
        }
    }
}

fn traced(define: impl FnOnce(&Trace)) -> Program {
    let mut recording = wavefold_dsl::trace(|trace| define(&trace)).unwrap();
    assert!(recording.sources.values().all(|source| matches!(source, Source::Required)));
    recording.program.inputs.values_mut().for_each(|input| input.is_weight = input.name.starts_with('w'));
    recording.program
}

fn elementwise(dtype: DType, a: Tensor, b: Tensor) -> Vec<(Op, Vec<Tensor>)> {
    let unary = Unary::VARIANTS.iter().filter(|op| op.takes(dtype)).map(|&op| (Op::Unary(op), vec![a]));
    let casts = DType::VARIANTS.iter().map(|&to| (Op::Cast(to), vec![a]));
    let binaries =
        Binary::VARIANTS.iter().filter(|op| op.takes(dtype)).map(|&op| (Op::Binary(op), vec![a, b]));
    let select = (Op::Select, vec![binary(Binary::Less, a, b), a, b]);
    unary.chain(casts).chain(binaries).chain([select]).collect()
}

#[test]
fn elementwise_operations_match_their_definitions_on_every_pair_of_awkward_numbers() {
    let count = FLOATS.len();
    // Wide rows, a number that repeats on either side, narrow rows, scalars, and work on weights.
    let layouts: [(&str, &[usize], &[usize], usize); 6] = [
        ("a", &[count, count], &[count, count], 1),
        ("b", &[count, count], &[count, 1], 1),
        ("c", &[count, 1], &[count, count], 1),
        ("d", &[count, count, 1], &[count, 1], 1),
        ("e", &[count * count], &[count * count], 1),
        ("w", &[count, count], &[count, count], 0),
    ];
    for dtype in DTYPES {
        for (name, left, right, levels) in layouts {
            let program = traced(|trace| {
                let a = input(trace, &format!("{name} left"), left, levels, dtype);
                let b = input(trace, &format!("{name} right"), right, levels, dtype);
                output_each(trace, &format!("{dtype} {name}"), &[a, b], |items| {
                    elementwise(dtype, items[0], items[1])
                });
            });
            let fill = |name: &str, dtype, at| {
                awkward(dtype, if name.ends_with("left") { at } else { at + at / count })
            };
            Probe::new(program, fill).check(2.0, f32::MIN_POSITIVE.into());
        }
    }
}

#[test]
fn functions_of_f32_are_within_one_rounding_at_any_size() {
    const COUNT: usize = 20_011;
    let program = traced(|trace| {
        let [a, b] = ["any", "turns"].map(|name| input(trace, name, &[COUNT], 0, DType::F32));
        for (name, x) in [("any", a), ("turns", b)] {
            for op in [Unary::Sin, Unary::Cos, Unary::Round, Unary::Log, Unary::Log1p] {
                trace.output(&format!("{op:?} of {name}"), raw::apply(Op::Unary(op), &[x]));
            }
        }
    });
    let any = |at: usize| f64::from(f32::from_bits((at as u32).wrapping_mul(0x9e37_79b9)));
    let near_a_zero = |at: usize| (at * at / 400) as f64 * std::f64::consts::FRAC_PI_2;
    Probe::new(program, |name, _, at| if name == "any" { any(at) } else { near_a_zero(at) }.into())
        .check(1.0, 0.0);

    let program = traced(|trace| {
        let [any, small] = ["any", "small"].map(|name| input(trace, name, &[COUNT], 0, DType::F32));
        for (name, x) in [("any", any), ("small", small)] {
            for op in [Unary::Erf, Unary::Erfinv, Unary::Expm1] {
                trace.output(&format!("{op:?} of {name}"), raw::apply(Op::Unary(op), &[x]));
            }
        }
        trace.output("power", binary(Binary::Pow, any, small));
        trace.output("exponential", binary(Binary::Pow, small, any));
    });
    let small = |at: usize| (at as f64 - 10_000.0) / 2000.0;
    Probe::new(program, |name, _, at| if name == "any" { any(at) } else { small(at) }.into()).check(1.0, 0.0);

    let program = traced(|trace| {
        let [a, b] = ["any", "near"].map(|name| input(trace, name, &[COUNT], 0, DType::F32));
        trace.output("fmod", binary(Binary::Fmod, a, b));
    });
    let divisor = |at: usize| any(at) / 1.003_f64.powi(at as i32 / 2);
    Probe::new(program, |name, _, at| if name == "any" { any(at) } else { divisor(at) }.into())
        .check(0.0, 0.0);
}

#[test]
fn casts_to_halves_round_every_tie_to_the_even_neighbour() {
    let program = traced(|trace| {
        let x = input(trace, "x", &[1 << 16], 0, DType::F32);
        for half in [DType::F16, DType::Bf16] {
            trace.output(&half.to_string(), raw::cast(x, half));
        }
    });
    // Each sign, exponent and last kept bit, with what is cut off at a half, or just beside one.
    let fractions = [0x1000, 0x3000, 0x7f_f000, 0x8000, 0x1_8000, 0x7f_8000, 0x20_0000, 0x40_0000];
    let number = |at: u32| {
        let fraction: u32 = fractions[at as usize >> 9 & 7] + (at >> 12 & 3) - 1;
        f32::from_bits(at << 23 | fraction >> (at >> 14))
    };
    Probe::new(program, |_, _, at| f64::from(number(at as u32)).into()).check(0.0, 0.0);
}

#[test]
fn operations_on_rows_match_their_definitions_at_every_width() {
    for dtype in DTYPES {
        for (rows, width) in [(1, 1), (37, 1), (9, 2), (3, 7), (2, 16), (1, 19), (3, 41)] {
            let program = traced(|trace| {
                let xs = input(trace, "xs", &[5, rows, width], 1, dtype);
                let indices = input(trace, "indices", &[5, width], 1, DType::I64);
                let matrices = input(trace, "matrices", &[5, width, 3], 1, dtype);
                let (weight, blocks) = (
                    input(trace, "w", &[width, 11], 0, dtype),
                    input(trace, "w blocks", &[width, 1, 2], 0, dtype),
                );
                let prefix = format!("{dtype} [{rows}, {width}]");
                output_each(trace, &prefix, &[xs, indices], |items| {
                    let (x, index) = (items[0], items[1]);
                    let alone = [
                        Op::Reduce(Reduction::Sum),
                        Op::Reduce(Reduction::Max),
                        Op::RunningSum { is_reversed: false },
                        Op::RunningSum { is_reversed: true },
                        Op::ArgSort,
                        Op::Slice { start: width / 2, width: width.div_ceil(2) },
                    ];
                    let indexed = [Reduction::Sum, Reduction::Max].map(|how| Op::Scatter { how, width: 4 });
                    let mut ops = Vec::from_iter(alone.map(|op| (op, vec![x])));
                    ops.extend(indexed.into_iter().chain([Op::Gather]).map(|op| (op, vec![x, index])));
                    let twice = binary(Binary::Add, x, x);
                    ops.extend([weight, blocks].map(|matrix| (Op::MatMul, vec![twice, matrix])));
                    ops.push((Op::Concat, vec![x, twice, x]));
                    ops.push((Op::Binary(Binary::Equal), vec![index, raw::apply(Op::Columns(width), &[])]));
                    ops
                });
                output_each(trace, &format!("{prefix} by data"), &[xs, matrices], |items| {
                    vec![(Op::Binary(Binary::Add), vec![raw::apply(Op::MatMul, items), constant(1.0, dtype)])]
                });
            });
            let fill = |name: &str, dtype, at: usize| match name {
                "indices" => ((at * 3 % (width + 3)) as i64 - 1).into(),
                _ => tame(dtype, at),
            };
            Probe::new(program, fill).check(0.0, 0.0);
        }
    }
}

#[test]
fn sorts_and_maxima_put_nan_last_and_keep_ties_in_order() {
    for dtype in [DType::F32, DType::F64] {
        let program = traced(|trace| {
            for width in [3, 10, 50] {
                let xs = input(trace, &format!("xs {width}"), &[9, width], 1, dtype);
                let ops = [Op::ArgSort, Op::Reduce(Reduction::Max)];
                output_each(trace, &width.to_string(), &[xs], |items| {
                    ops.clone().map(|op| (op, items.into())).into()
                });
            }
        });
        Probe::new(program, |_, dtype, at| awkward(dtype, at)).check(0.0, 0.0);
    }
}

#[test]
fn rearrangements_of_any_rank_move_every_bit() {
    let shapes: [&[usize]; 4] = [&[2, 1, 3, 2, 2, 1, 3, 2], &[6, 17], &[2, 9, 16], &[12, 1]];
    for (dtype, dims) in
        [DType::F32, DType::I64].into_iter().flat_map(|dtype| shapes.map(|dims| (dtype, dims)))
    {
        let (dense, elements) = (Layout::dense(&Shape(dims.into())), dims.iter().product::<usize>());
        let mut layouts = Vec::from_iter((1..dims.len()).map(|by| {
            let mut rotated = dense.clone();
            rotated.dimensions.rotate_left(by);
            rotated
        }));
        let others: [&[(usize, usize)]; 5] = [
            &[(elements, 1)],
            &[(elements / 2, 2), (2, 1)],
            &[(elements - 2, 1), (3, 1)],
            &[(3, 0), (elements / 3, 3), (20, 0)],
            &[],
        ];
        layouts.extend(others.map(|dimensions| Layout { start: 0, dimensions: dimensions.into() }));
        layouts.push(Layout { start: 3, dimensions: vec![(elements / 5, 5)] });
        layouts.retain(|layout| layout.position(layout.shape().elements() - 1) < elements);
        let program = traced(|trace| {
            let xs = input(trace, "xs", &[&[5], dims].concat(), 1, dtype);
            output_each(trace, &format!("{dtype} {dims:?}"), &[xs], |items| {
                // One lies in the input, one in scratch, and one in some columns of wider rows.
                let negated = raw::apply(Op::Unary(Unary::Neg), items);
                let both = raw::apply(Op::Concat, &[items[0], negated]);
                let part = raw::apply(Op::Slice { start: 1, width: dims[dims.len() - 1] }, &[both]);
                let sources = [items[0], negated, part];
                layouts.iter().flat_map(|it| sources.map(|x| (Op::Rearrange(it.clone()), vec![x]))).collect()
            });
        });
        let fill = |_: &str, dtype: DType, at: usize| match dtype {
            DType::I64 => (0x7fa0_0001_7fa0_0001 + at as i64).into(),
            _ => (at as f64).into(),
        };
        Probe::new(program, fill).check(0.0, 0.0);
    }
}

#[test]
fn carried_integers_and_tiny_f64_are_not_flushed() {
    let program = traced(|trace| {
        let xs = input(trace, "xs", &[5, 20, 3], 2, DType::F32);
        let starts = [DType::I64, DType::F64, DType::F32]
            .map(|dtype| input(trace, &dtype.to_string(), &[3], 0, dtype));
        let weight = input(trace, "w", &[3, 3], 0, DType::F32);
        let results = raw::map(1, &[xs], &mut |row| {
            let (last, all) = raw::scan(row, starts.into(), |state, x| {
                let count = binary(Binary::Add, state[0], raw::cast(x[0], DType::I64));
                let tiny = binary(Binary::Mul, state[1], constant(0.5, DType::F64));
                let next = vec![count, tiny, (x[0].matmul(weight) + state[2]).tanh()];
                Ok((next.clone(), next))
            })?;
            Ok([last, all].concat())
        });
        results
            .unwrap()
            .into_iter()
            .enumerate()
            .for_each(|(at, result)| trace.output(&at.to_string(), result));
    });
    let fill = |_: &str, dtype, at| if dtype == DType::F64 { 1e-305.into() } else { tame(dtype, at) };
    let probe = Probe::new(program, fill);
    probe.check(50.0, 1.0);
    for (_, executor) in probe.executors() {
        let outputs = probe.run(&executor, Tuning::new(1)).unwrap().0;
        let tiny = Data::from_words(DType::F64, outputs.values().nth(1).unwrap().clone());
        assert!(tiny.scalars().all(|number| number.float().is_subnormal()));
    }
}

#[test]
fn gradients_of_matrices_biases_and_tables_keep_their_precision() {
    for dtype in [DType::F32, DType::F64] {
        let program = traced(|trace| {
            let tokens = input(trace, "tokens", &[4, 9], 2, DType::I64);
            let table = input(trace, "w table", &[6, 5], 1, dtype);
            let (matrix, bias) =
                (input(trace, "w matrix", &[5, 5], 0, dtype), input(trace, "w bias", &[5], 0, dtype));
            let ys = raw::map_to_one(1, &[tokens], |row| {
                let (_, all) = raw::scan(row, vec![bias], |h, token| {
                    let x = raw::look_up(table, token[0], "no such token");
                    let h = (h[0].matmul(matrix) * 0.25 + x + bias).tanh();
                    Ok((vec![h], vec![h]))
                })?;
                Ok(all[0])
            });
            trace.output("ys", ys.unwrap());
        });
        let wanted =
            program.inputs.iter().skip(1).map(|(id, input)| (id, format!("gradient of {}", input.name)));
        let seeds = program.outputs.ids().map(|id| (id, None)).collect();
        let gradient =
            differentiate(&program, &Derivative { seeds, wanted: wanted.collect(), checkpoint: None });
        let fill = |name: &str, dtype, at| {
            if name == "tokens" { (at as i64 * 5 % 6).into() } else { tame(dtype, at) }
        };
        Probe::new(gradient.unwrap(), fill).check(100.0, 1.0);
    }
}

#[test]
fn rows_with_small_matrices_of_their_own_share_tiles() {
    for (dtype, size) in [(DType::F32, 1), (DType::F32, 3), (DType::F32, 16), (DType::F64, 2)] {
        let program = traced(|trace| {
            let xs = input(trace, "xs", &[53, 4, size, size], 2, dtype);
            let own = input(trace, "w own", &[53, size, size], 1, dtype);
            let common = input(trace, "w common", &[size, size], 0, dtype);
            let ys = raw::map_to_one(1, &[xs, own], |row| {
                let (_, all) = raw::scan(&row[..1], vec![common], |p, x| {
                    let sum = common.matmul(p[0]) + x[0].matmul(row[1]) + p[0].matmul(common);
                    let next = (sum * 0.03).tanh();
                    Ok((vec![next], vec![next.matmul(x[0])]))
                })?;
                Ok(all[0])
            });
            trace.output("ys", ys.unwrap());
        });
        Probe::new(program, |_, dtype, at| tame(dtype, at)).check(50.0, 1.0);
    }
}

#[test]
fn a_failed_check_or_look_up_reports_its_fault_from_any_row() {
    let program = traced(|trace| {
        let (xs, tokens) = (
            input(trace, "xs", &[5, 7, 2, 3], 2, DType::F32),
            input(trace, "tokens", &[5, 7], 2, DType::I64),
        );
        let table = input(trace, "table", &[4, 3], 1, DType::F32);
        let ys = raw::map_to_one(1, &[xs, tokens], |row| {
            let (last, _) = raw::scan(row, vec![Tensor::zeros([2, 3])], |h, items| {
                raw::as_mask(binary(Binary::Less, items[0], constant(9.0, DType::F32))).assert("too large");
                Ok((vec![h[0] + items[0] * raw::look_up(table, items[1], "no such token")], Vec::new()))
            })?;
            Ok(last[0])
        });
        trace.output("ys", ys.unwrap());
    });
    let probe = |wrong: (&str, usize), value: Scalar| {
        Probe::new(program.clone(), |name, dtype, at| match name {
            _ if (name, at) == wrong => value,
            "tokens" => (at as i64 % 4).into(),
            _ => tame(dtype, at),
        })
    };
    probe(("xs", 0), 8.0.into()).check(0.0, 0.0);
    let cases: [(_, Scalar, _); 5] = [
        (("xs", 0), 9.0.into(), "too large"),
        (("xs", 209), f64::NAN.into(), "too large"),
        (("tokens", 34), 4_i64.into(), "no such token"),
        (("tokens", 3), (-1_i64).into(), "no such token"),
        (("tokens", 11), (1_i64 << 32).into(), "no such token"),
    ];
    for (wrong, value, fault) in cases {
        let probe = probe(wrong, value);
        for ((_, executor), tuning) in probe.executors().zip([Tuning::new(1), FINE].into_iter().cycle()) {
            let error = probe.run(&executor, tuning).unwrap_err().to_string();
            assert!(error.contains(fault), "{error} for {wrong:?}");
        }
    }
}

#[test]
fn a_long_cell_of_narrow_rows_holds_only_a_few_of_its_values() {
    const ROWS: usize = 500;
    let program = traced(|trace| {
        let (xs, matrix) =
            (input(trace, "xs", &[2, ROWS, 1], 1, DType::F32), input(trace, "w", &[1, 1], 0, DType::F32));
        let (last, _) = raw::scan(&[xs], vec![Tensor::zeros([ROWS, 1])], |h, x| {
            let substep =
                |h: Tensor, at: usize| if at % 10 == 9 { h.matmul(matrix) } else { (h + x[0]).abs() * 0.5 };
            Ok((vec![(0..300).fold(h[0], substep)], Vec::new()))
        })
        .unwrap();
        trace.output("h", last[0]);
    });
    let probe = Probe::new(program, |_, dtype, at| tame(dtype, at));
    probe.check(50.0, 1.0);
    for (_, executor) in probe.executors() {
        let tensors = probe.run(&executor, Tuning::new(1)).unwrap().1 / (ROWS * size_of::<f32>());
        assert!(tensors < 16, "it holds as much as {tensors} tensors");
    }
}
