//! Every element type keeps its own arithmetic, whether a node is computed at import or in a call.

use wavefold::{Array, Arrays, DType, Device, Element, Options};

use super::writer::*;

fn vector<T: Element>(numbers: &[T]) -> Array {
    Array::from_slice([numbers.len()], numbers).unwrap()
}

/// The output `y`, on which the interpreter and the CPU must agree.
#[track_caller]
fn run(graph: &[Bytes], inputs: &Arrays) -> Array {
    let model = open(&[graph, &[output("y")]].concat()).unwrap();
    let exact = model.interpret(inputs).unwrap().remove("y").unwrap();
    let computed = &model.load(&Device::cpu(), &Options::new()).unwrap().run(inputs).unwrap()["y"];
    let is_near = exact.dtype() == DType::F32 && computed.relative_error(&exact) < 1e-6;
    assert!(*computed == exact || is_near, "the CPU gives {computed:?}, not {exact:?}");
    exact
}

/// Checks what some nodes make of `a`, `b` and `c`: as constants, as inputs, and with `a` alone as an input, whose
/// first dimension is then a run-time size.
#[track_caller]
fn assert_gives(nodes: &[Bytes], operands: &[Array], wanted: Array) {
    for given in [0, operands.len(), usize::MAX] {
        let (mut graph, mut inputs) = (nodes.to_vec(), Arrays::new());
        for (at, (name, array)) in ["a", "b", "c"].into_iter().zip(operands).enumerate() {
            let mut dims = Vec::from_iter(array.shape().iter().map(usize::to_string));
            if given == 0 || given == usize::MAX && at > 0 {
                graph.push(constant(name, array));
                continue;
            }
            if given == usize::MAX {
                dims[0] = "n".into();
            }
            graph.push(typed_input(name, element(array.dtype()), &dims.join(" ")));
            inputs.insert(name, array.clone());
        }
        let got = run(&graph, &inputs);
        assert_eq!((got.dtype(), &got), (wanted.dtype(), &wanted), "with {} inputs", inputs.len());
    }
}

/// The same for one node without attributes.
#[track_caller]
fn assert_operator(operator: &str, operands: &[Array], wanted: Array) {
    let names = ["a", "b", "c"][..operands.len()].join(" ");
    assert_gives(&[node(&format!("y = {operator} {names}"), &[])], operands, wanted);
}

fn cast(line: &str, dtype: DType) -> Bytes {
    node(line, &[int("to", element(dtype))])
}

#[test]
fn integers_are_exact_to_64_bits() {
    let nodes = [integers("seven", &[7]), node("p = Mul a b", &[]), node("s = Add p seven", &[])];
    let operands = [12345_i64, 20000, 5003].map(|number| vector(&[number]));
    assert_gives(&[nodes.concat(), node("y = Mod s c", &[])], &operands, vector(&[1957_i64]));

    let odd = (1_i64 << 53) + 1;
    assert_operator("Add", &[vector(&[odd, -odd]), vector(&[2_i64])], vector(&[odd + 2, 2 - odd]));
    assert_operator("Equal", &[vector(&[odd, odd - 1]), vector(&[odd])], vector(&[true, false]));
    assert_operator("Div", &[vector(&[-odd, 7]), vector(&[1_i64, -2])], vector(&[-odd, -3]));
    assert_operator("Div", &[vector(&[u64::MAX, 1]), vector(&[2_u64])], vector(&[u64::MAX / 2, 0]));
    assert_operator("Less", &[vector(&[u64::MAX, 0]), vector(&[1_u64])], vector(&[false, true]));
    assert_operator("Mod", &[vector(&[-7_i32, 7, -6]), vector(&[3_i32, -3, -3])], vector(&[2_i32, -2, 0]));
    assert_operator("Clip", &[vector(&[odd, -odd]), vector(&[1 - odd])], vector(&[odd, 1 - odd]));
    let sums = [integers("axis", &[0]), node("y = CumSum a axis", &[int("exclusive", 1)])];
    assert_gives(&sums, &[vector(&[odd, 2, 5])], vector(&[0, odd, odd + 2]));
    let (row, column) = (Array::from_slice([1, 2], &[odd, 1]).unwrap(), vector(&[3_i64, 1]));
    assert_operator("MatMul", &[row, column], vector(&[3 * odd + 1]));
}

#[test]
fn integers_wrap_to_their_own_width() {
    assert_operator("Sub", &[vector(&[0_u8, 20]), vector(&[10_u8])], vector(&[246_u8, 10]));
    assert_operator("Mul", &[vector(&[200_i16, -2]), vector(&[200_i16])], vector(&[-25536_i16, -400]));
    assert_operator("Abs", &[vector(&[i8::MIN, -3])], vector(&[i8::MIN, 3]));
    assert_operator("ReduceSum", &[vector(&[i32::MAX, 1])], vector(&[i32::MIN]));
    assert_operator("BitwiseNot", &[vector(&[0_u16, 5])], vector(&[u16::MAX, 65530]));
    assert_operator("BitwiseOr", &[vector(&[-8_i8, 1]), vector(&[3_i8])], vector(&[-5_i8, 3]));
    let shift = node("y = BitShift a b", &[text("direction", "LEFT")]);
    assert_gives(&[shift], &[vector(&[129_u8, 1]), vector(&[1_u8, 7])], vector(&[2_u8, 128]));
}

#[test]
fn a_power_rounds_neither_side_to_suit_the_other() {
    assert_operator(
        "Pow",
        &[vector(&[251_i64, -3]), vector(&[3_i64, 39])],
        vector(&[15_813_251, -3_i64.pow(39)]),
    );
    assert_operator("Pow", &[vector(&[251_i32, 10]), vector(&[3.0_f32, 0.5])], vector(&[15_813_251_i32, 3]));
    assert_operator(
        "Pow",
        &[vector(&[-1.0_f32, 1.0]), vector(&[(1_i64 << 24) + 1])],
        vector(&[-1.0_f32, 1.0]),
    );
}

#[test]
fn a_remainder_of_floats_is_exact() {
    let operands = [vector(&[1.0_f32, 1e8, -5.5]), vector(&[0.1_f32, 3.0, f32::INFINITY])];
    assert_gives(&[node("y = Mod a b", &[int("fmod", 1)])], &operands, vector(&[1.0_f32 % 0.1, 1.0, -5.5]));
}

#[test]
fn hyperbolic_functions_overflow_only_where_their_results_do() {
    let large = f64::from(89.2_f32).cosh() as f32;
    assert_operator("Sinh", &[vector(&[89.2_f32, -89.2])], vector(&[large, -large]));
    assert_operator("Cosh", &[vector(&[89.2_f32, -89.2])], vector(&[large, large]));
}

#[test]
fn the_logarithm_of_a_chance_near_1_is_not_0() {
    let (graph, x) = ([input("x", "3"), node("y = LogSoftmax x", &[])], vector(&[-18.0_f32, 0.0, -18.0]));
    let got = run(&graph, &Arrays::from_iter([("x", x)])).data()[1];
    assert!((got / (-2.0 * (-18.0_f32).exp()) - 1.0).abs() < 1e-6, "{got}");
}

#[test]
fn a_missing_bound_clips_to_the_finite_numbers() {
    assert_operator("Clip", &[vector(&[f64::INFINITY, -1.0]), vector(&[0.0_f64])], vector(&[f64::MAX, 0.0]));
}

#[test]
fn orders_hold_at_the_ends_of_a_dtype_and_give_int64_positions() {
    let signed = || vector(&[0, i64::MAX - 1, i64::MIN, i64::MAX]);
    assert_operator("ArgMax", &[signed()], vector(&[3_i64]));
    assert_operator("ArgMin", &[signed()], vector(&[2_i64]));
    assert_operator("ReduceMin", &[signed()], vector(&[i64::MIN]));
    assert_operator("ReduceMin", &[vector(&[u64::MAX; 20])], vector(&[u64::MAX]));
    assert_operator("ReduceMax", &[vector(&[i8::MIN; 20])], vector(&[i8::MIN]));
    let least = [integers("k", &[3]), node("_ y = TopK a k", &[int("largest", 0)])];
    assert_gives(&least, &[signed()], vector(&[2_i64, 0, 1]));
    assert_gives(&least, &[vector(&[7_u8, 0, 255, 0])], vector(&[1_i64, 3, 0]));
}

#[test]
fn a_cast_rounds() {
    let there_and_back = |dtype| [cast("t = Cast a", dtype), cast("y = Cast t", DType::F64)];
    let fine = 1.0 + 2.0_f64.powi(-9) + 2.0_f64.powi(-20) + 2.0_f64.powi(-40);
    for (dtype, wanted) in [
        (DType::F32, [f64::from(fine as f32), -300.75]),
        (DType::F16, [1.0 + 2.0_f64.powi(-9), -300.75]),
        (DType::Bf16, [1.0, -300.0]),
        (DType::I32, [1.0, -300.0]),
        (DType::Bool, [1.0, 1.0]),
    ] {
        assert_gives(&there_and_back(dtype), &[vector(&[fine, -300.75])], vector(&wanted));
    }
    let wide = [vector(&[(1_i64 << 32) + 5, -1])];
    assert_gives(&[cast("y = Cast a", DType::I32)], &wide, vector(&[5_i32, -1]));
    assert_gives(&[cast("y = Cast a", DType::U64)], &wide, vector(&[(1 << 32) + 5, u64::MAX]));
}

#[test]
fn halves_are_computed_in_f32_and_doubles_in_f64() {
    let nodes = [node("s = Add a b", &[]), node("y = Sub s a", &[])];
    for (dtype, large) in [(DType::F16, 4096.0), (DType::Bf16, 4096.0), (DType::F64, 1e15)] {
        let [large, small] = [[large, -large], [0.5, 0.25]].map(|numbers| vector(&numbers).cast(dtype));
        assert_gives(&nodes, &[large, small.clone()], small);
    }
}

#[test]
fn tests_give_booleans() {
    let odd = || vector(&[f32::INFINITY, f32::NEG_INFINITY, f32::NAN, f32::MAX]);
    assert_operator("IsInf", &[odd()], vector(&[true, true, false, false]));
    assert_operator("IsNaN", &[odd()], vector(&[false, false, true, false]));
    let positive = node("y = IsInf a", &[int("detect_negative", 0)]);
    assert_gives(&[positive], &[odd()], vector(&[true, false, false, false]));
    assert_operator("Or", &[vector(&[true, false]), vector(&[false])], vector(&[true, false]));
}

#[test]
fn arithmetic_on_shapes_wraps_as_it_does_on_inputs() {
    let inputs = Arrays::from_iter([("x", Array::zeros([300]))]);
    let of_shape =
        |rest: &[Bytes]| run(&[&[input("x", "n"), node("n = Shape x", &[])], rest].concat(), &inputs);
    assert_eq!(of_shape(&[cast("y = Cast n", DType::U8)]), vector(&[44_u8]));
    for factor in [1_000_001, i64::MAX / 7] {
        let product = of_shape(&[integers("factor", &[factor]), node("y = Mul n factor", &[])]);
        assert_eq!(product, vector(&[factor.wrapping_mul(300)]));
    }
}

#[test]
fn a_range_of_large_integers_is_exact() {
    let start = (1 << 60) + 1;
    let bounds = [("a", start), ("b", start + 7), ("c", 3)].map(|(name, bound)| integers(name, &[bound]));
    let range = run(&[bounds.concat(), node("y = Range a b c", &[])], &Arrays::new());
    assert_eq!(range, vector(&[start, start + 3, start + 6]));
}

#[test]
fn weights_keep_their_element_type() {
    for dtype in [DType::F16, DType::Bf16, DType::F64] {
        let w = vector(&[0.1_f64, 0.2]).cast(dtype);
        let graph =
            [typed_input("x", element(dtype), "2"), constant("w", &w), node("y = Mul x w", &[]), output("y")];
        let weights = open(&graph).unwrap().weights();
        assert_eq!((weights["w"].dtype(), &weights["w"]), (dtype, &w));
    }
}
