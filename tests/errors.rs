//! The text of each error, and the line it points at.

use wavefold::models::{Kind, Stack};
use wavefold::{Array, Arrays, DType, Error, IntTensor, Io, List, Model, Precision, Tensor, Window, dims};

type Seq = List<Tensor>;

fn seq(io: &Io) -> Seq {
    io.input("xs", dims!["length", 4])
}

/// Checks the problem that tracing reports, and that the code it blames starts with `code`.
/// A mistake in the model as a whole is blamed on the call of this function.
#[track_caller]
fn refused(define: impl FnOnce(&Io), code: &str, wanted: &str) {
    let Err(Error::Trace { problem, location, .. }) = Model::trace(define) else { panic!("not refused") };
    assert_eq!(problem, wanted);
    assert_eq!(location.file(), file!());
    let line = include_str!("errors.rs").lines().nth(location.line() as usize - 1).unwrap();
    let blamed = &line[location.column() as usize - 1..];
    assert!(blamed.starts_with(code), "blamed `{blamed}`");
}

#[test]
fn the_first_mistake_is_reported_with_rule_types_line_and_remedy() {
    let line = line!() + 2;
    let model = Model::trace(|io| {
        let y = Tensor::zeros([4]).matmul(Tensor::zeros([8, 4]));
        io.output("y", y.slice(9..10));
    });
    let wanted = format!(
        "`matmul` needs as many columns on its left as its matrix has rows, but got Tensor[4] and Tensor[8, 4]
  at {}:{line}:36
  help: a matrix is [inputs, outputs]; transpose one that is stored the other way, as PyTorch's are",
        file!()
    );
    assert_eq!(model.unwrap_err().to_string(), wanted);
}

#[test]
fn tensor_operations_check_shapes() {
    refused(
        |io| io.output("y", seq(io).map(|x| x + Tensor::zeros([3]))),
        "x + ",
        "`add` needs equal widths, or a width of 1, and leading dimensions that end alike, \
         but got Tensor[4] and Tensor[3]",
    );
    let uneven = "`split` needs a width that is a multiple of 3, but got Tensor[4]";
    refused(|_| _ = Tensor::zeros([4]).split::<3>(), "split", uneven);
    refused(|_| _ = Tensor::zeros([4]).split::<0>(), "split", &uneven.replace('3', "0"));
    let outside = "a slice must lie within the row, but got Tensor[4]";
    refused(|_| _ = Tensor::zeros([4]).slice(2..usize::MAX), "slice", outside);
    refused(|_| _ = Tensor::zeros([2, 0]), "Tensor::zeros", "Tensor[2, 0] holds no numbers");
}

#[test]
fn operations_made_of_others_blame_their_caller() {
    let (x, index) = (|| Tensor::zeros([2, 3]), || IntTensor::full([3, 3], 0));
    let got = |rule: &str| format!("{rule}, but got Tensor[2, 3]");
    refused(|_| _ = x().sum([0, 2]), "sum", &got("`sum` needs dimension 2"));
    refused(|_| _ = x().amax([1, -1]), "amax", &got("`amax` needs dimension 1 only once"));
    refused(|_| _ = x().cumsum(-3), "cumsum", &got("`cumsum` needs dimension -3"));
    refused(|_| _ = index().flip(2), "flip", "`flip` needs dimension 2, but got Tensor<i64>[3, 3]");
    refused(|_| _ = x().at(1, 3), "at", &got("`at` needs the index 3 in dimension 1"));
    refused(|_| _ = x().squeeze(0), "squeeze", &got("`squeeze` needs a length of 1 in dimension 0"));
    refused(|_| _ = x().permute([1]), "permute", &got("`permute` needs every dimension"));
    refused(|_| _ = x().det(), "det", &got("`det` needs square matrices"));
    refused(|_| _ = x().cast(DType::I8), "cast", "a `Tensor` holds floats, not i8");
    let count = "`top_k` needs a count from 1 to the length of its dimension, not 3";
    refused(|_| _ = x().top_k(0, 3), "top_k", &got(count));
    let rank = "`einsum` needs \"ijk\" to name each dimension of its operand";
    refused(|_| _ = Tensor::einsum("ijk", [x()]), "Tensor::einsum", &got(rank));
    let lengths = "`einsum` needs equal lengths, or 1, in dimensions that belong together";
    refused(|_| _ = Tensor::einsum("ii", [x()]), "Tensor::einsum", &got(lengths));
    let longer = got("`gather` needs an index of the same rank, which is longer only in dimension 1");
    refused(|_| _ = x().gather(1, index()), "gather", &format!("{longer} and Tensor<i64>[3, 3]"));
    let room = got("`conv` needs room for a window that spans 4");
    refused(|_| _ = x().conv(Tensor::zeros([1, 2, 4]), &Window::new()), "conv", &room);
    let limit = "`inverse` has a limit of 64 rows, but got Tensor[65, 65]";
    refused(|_| _ = Tensor::eye(65).inverse(), "inverse", limit);
    let unlike = "a gradient needs the shape of its input, but got Tensor[3, 2] and Tensor[2, 3]";
    refused(|_| _ = Tensor::with_gradient(x(), |x| x, |_, _, d| d.t()), "Tensor::with_gradient", unlike);
    let several = "`scan_until` needs one boolean for each element, but got Tensor<bool>[4]";
    refused(|io| _ = seq(io).scan_until((), |(), x| ((), x, x.less(0.0))), "scan_until", several);
}

#[test]
fn no_number_makes_an_operation_panic() {
    let operations: [fn(Tensor, usize) -> Tensor; 12] = [
        |x, n| x.pad(0, n, n, 0.0),
        |x, n| x.step_by(1, n),
        |x, n| x.unfold(0, n, n).unfold(1, 1, n),
        |x, n| x.diagonal(n as isize) + x.tril(n as isize).roll(0, n as isize).sum(0..n),
        |x, n| x.at(n, n),
        |x, n| x.top_k(0, n).0,
        |x, n| x.conv(x, &Window::new().groups(n)),
        |x, n| x.conv_transpose(x, &Window::new().groups(n)),
        |x, n| x.conv_transpose(x, &Window::new().stride([n]).dilation([n]).padding([n])),
        |x, n| x.max_pool([n, n], &Window::new().padding([n])),
        |x, n| x.broadcast_to([n, n, 2, 2, 2]).solve(x).cholesky().det(),
        |x, n| Tensor::eye(n) * x.argmax().one_hot(n).to_float(),
    ];
    for operation in operations {
        for number in [0, 1, 1 << 24, 1 << 40, 1 << 63, usize::MAX] {
            let traced = Model::trace(|io| io.output("y", operation(Tensor::zeros([2, 2, 2]), number)));
            assert!(matches!(traced, Ok(_) | Err(Error::Trace { .. })));
        }
    }
}

#[test]
fn a_carry_keeps_its_type() {
    refused(
        |io| _ = seq(io).fold((Tensor::zeros([4]), Tensor::zeros([1])), |(a, b), x| (a, b + x)),
        "fold",
        "a carry must keep its type, but part 2 of 2 starts as Tensor[1] and comes back as Tensor[4]",
    );
    refused(
        |io| _ = seq(io).fold(vec![], |_, x| vec![x, x]),
        "fold",
        "a carry must keep its type, but its 0 parts come back as 2",
    );
}

#[test]
fn list_operations_check_lengths() {
    refused(
        |io| _ = seq(io).zip(io.input::<Seq>("ys", dims![3, 4])),
        "zip",
        "`zip` needs lists of the same length, but got List<length, Tensor[4]> and List<3, Tensor[4]>",
    );
    let unknown = "`at(0)` needs a list whose fixed length is above 0, but got List<length, Tensor[4]>";
    refused(|io| _ = seq(io).at(0), "at", unknown);
    let rule = "a list needs at least one element, and all of one type, but got";
    refused(|_| _ = Seq::stack([]), "Seq::stack", &format!("{rule} nothing"));
    let mixed = format!("{rule} Tensor[1] and Tensor[2]");
    refused(|_| _ = List::stack([1, 1, 2].map(|width| Tensor::zeros([width]))), "List::stack", &mixed);
    refused(|io| seq(io).map(|_| ()).fold((), |_, _| ()), "fold", "a loop needs a list that holds a tensor");
}

#[test]
fn access_operators_check_their_numbers_and_lengths() {
    let three = |io: &Io| io.input::<Seq>("ys", dims![3, 4]);
    let got = "but got List<3, Tensor[4]>";
    refused(
        |io| _ = three(io).chunks(2),
        "chunks",
        &format!("`chunks` needs a length that is a multiple of 2, {got}"),
    );
    refused(
        |io| _ = three(io).slice(1..4),
        "slice",
        &format!("`slice` needs a length that is at least 4, {got}"),
    );
    refused(
        |io| _ = three(io).windows(4),
        "windows",
        &format!("`windows` must leave at least one element, {got}"),
    );
    let zero = "the stride of `step_by` must be from 1 to 16777216, but is 0";
    refused(|io| _ = seq(io).step_by(0), "step_by", zero);
    refused(
        |io| _ = seq(io).zip(io.input::<Seq>("ys", dims!["length", 4]).slice(1..)),
        "zip",
        "`zip` needs lists of the same length, but got List<length, Tensor[4]> and List<length - 1, Tensor[4]>",
    );
    let unlike =
        "joined lists need elements of one type, but got List<length, Tensor[4]> and List<1, Tensor[]>";
    refused(|io| _ = seq(io).pad(0, 1, 0.0.into()), "pad", unlike);
    let marks = "`filter` needs one boolean for each element, but got Tensor<bool>[4]";
    refused(|io| _ = seq(io).filter(|x| x.greater(0.0)), "filter", marks);
    let several = "an index or a length must be one integer, but got Tensor<i64>[2]";
    refused(|io| _ = seq(io).take(Tensor::zeros([2]).to_int()), "take", several);
    refused(
        |io| _ = seq(io).take(1.into()).fold(Tensor::zeros([4]), |_, x| x.row_sum()),
        "fold",
        "a carry must keep its type, but it starts as Tensor[4] and comes back as Tensor[1]",
    );
}

#[test]
fn rearrangements_check_shapes() {
    let x = || Tensor::zeros([2, 3]);
    let got = "but got Tensor[2, 3]";
    refused(|_| _ = x().reshape([4]), "reshape", &format!("`reshape` to [4] needs as many elements, {got}"));
    refused(
        |_| _ = x().transpose(0, 2),
        "transpose",
        &format!("`transpose` needs dimensions 0 and 2, {got}"),
    );
    refused(
        |_| _ = x().narrow(0, 1..3),
        "narrow",
        &format!("`narrow` needs the indices 1..3 in dimension 0, {got}"),
    );
    let rule = "`concat` needs at least one tensor, and equal leading dimensions";
    refused(|_| _ = Tensor::concat([]), "Tensor::concat", &format!("{rule}, but got nothing"));
}

#[test]
fn a_function_passed_by_path_is_blamed_on_its_combinator() {
    let scalar = "`row_sum` needs a row, not a scalar, but got Tensor[]";
    refused(|io| _ = io.input::<Seq>("xs", dims!["length"]).map(Tensor::row_sum), "map", scalar);
}

#[test]
fn a_handle_stays_in_its_loop() {
    let line = line!() + 3;
    let define = |io: &Io| {
        let mut escaped = None;
        _ = seq(io).map(|x| escaped = Some(x));
        _ = escaped.unwrap().tanh();
    };
    let wanted = format!("a value made in the body of the loop at {}:{line}:21 is used outside it", file!());
    refused(define, "tanh", &wanted);
}

#[test]
fn a_handle_stays_in_its_trace() {
    let foreign = "a tensor or list is used outside the trace that made it";
    let mut kept = None;
    Model::trace(|io| io.output("y", *kept.insert(seq(io)))).unwrap();
    refused(|_| _ = kept.unwrap().map(|x| x), "map", foreign);
    let untraced = Tensor::zeros([1]).exp();
    refused(|io| io.output("y", untraced), "output", foreign);
    let outer = Model::trace(|outer| {
        refused(|_| _ = outer.input::<Tensor>("x", dims![1]), "input", "this `io` belongs to another trace");
        outer.output("y", seq(outer));
    });
    assert!(outer.is_ok());
}

#[test]
fn declarations_are_checked() {
    refused(|_| {}, "refused", "the model has no outputs");
    let twice = "two inputs or weights are named `xs`";
    refused(|io| _ = (seq(io), io.weight::<Tensor>("xs", &Array::zeros([1]))), "weight", twice);
    refused(|io| _ = [seq(io); 2].map(|xs| io.output("y", xs)), "output", "two outputs are named `y`");
    refused(|io| _ = seq(io).map(|x| io.output("y", x)), "output", "output `y` is declared inside a loop");
    let dynamic = "a tensor's shape is static, but `x` has the run-time size `batch` in it";
    refused(|io| _ = io.input::<Seq>("x", dims!["length", "batch", 4]), "input", dynamic);
    let shallow = "`x` is used as 2 levels of lists, but has rank 1";
    refused(|io| _ = io.input::<List<Seq>>("x", dims![4]), "input", shallow);
    refused(|io| _ = io.input::<Seq>("x", dims![0, 4]), "input", "`x` has a dimension of 0");
    let unbound = "only optional inputs have the size `n`, so a call may leave it unknown";
    refused(|io| io.output("y", io.optional_input::<Seq>("x", dims!["n"])), "refused", unbound);
}

#[test]
fn limits_are_enforced() {
    fn nest(xs: Seq, levels: usize) -> Tensor {
        xs.fold(Tensor::zeros([4]), |_, x| if levels > 1 { nest(xs, levels - 1) } else { x })
    }
    assert!(Model::trace(|io| io.output("y", nest(seq(io), 8))).is_ok());
    refused(|io| _ = nest(seq(io), 9), "fold", "loops are nested beyond the limit of 8 levels");
    let long = "the model is beyond the limit of 100000 operations";
    refused(|_| _ = (0..1_000_000).fold(Tensor::zeros([1]), |x, _| x.tanh()), "tanh", long);
    let large = "Tensor[4000000000, 4000000000, 2] is beyond the limit of 2^28 numbers in a tensor";
    refused(|_| _ = Tensor::zeros([4_000_000_000, 4_000_000_000, 2]), "Tensor::zeros", large);
}

#[test]
fn inputs_are_checked_by_name_and_shape() {
    let stack = Stack::new(Kind::Lstm, 4, 2);
    let model = stack.model(&stack.random_weights(0).unwrap()).unwrap();
    let problem = |given: &[(&str, &[usize])]| {
        let inputs = given.iter().map(|&(name, shape)| (name, Array::zeros(shape))).collect();
        model.interpret(&inputs).unwrap_err().to_string()
    };
    assert_eq!(problem(&[]), "missing input `input` of shape [length, batch, 4]");
    assert_eq!(problem(&[("x", &[1])]), "unknown input `x`; the model takes `input`, `h_0`, `c_0`");
    for shape in [&[5, 3, 7][..], &[5, 4]] {
        let wanted = format!("input `input` has shape {shape:?}, but the model takes [length, batch, 4]");
        assert_eq!(problem(&[("input", shape)]), wanted);
    }
    assert_eq!(
        problem(&[("input", &[5, 3, 4]), ("c_0", &[2, 1, 4])]),
        "input `c_0` has shape [2, 1, 4], but the model takes [2, batch, 4], and `input` has batch = 3"
    );
    assert_eq!(
        problem(&[("input", &[0, 1_000_000_000, 4])]),
        "these inputs need an array of shape [0, 1000000000, 4], beyond the limit of 2^30 numbers"
    );
}

#[test]
fn a_stack_checks_its_sizes_and_weights() {
    let problem = |stack: Stack| stack.random_weights(0).unwrap_err().to_string();
    assert_eq!(problem(Stack::new(Kind::Gru, 4, 0)), "the depth must be from 1 to 1024, but is 0");
    assert_eq!(problem(Stack::new(Kind::Gru, 4, 1).projection(2)), "gru has no projection");
    assert_eq!(problem(Stack::new(Kind::Gru, 4, 1).heads(2)), "gru has no heads");
    assert_eq!(problem(Stack::new(Kind::Slstm, 4, 1).heads(0)), "0 heads do not divide the hidden size 4");
    let huge = "these sizes need more than the limit of 2^31 random numbers";
    assert_eq!(problem(Stack::new(Kind::Lstm, 100_000, 1)), huge);

    let weights = Stack::new(Kind::Gru, 4, 2).random_weights(0).unwrap();
    let problem = |kind, depth| Stack::new(kind, 4, depth).model(&weights).unwrap_err().to_string();
    assert_eq!(problem(Kind::Gru, 3), "missing weight `weight_ih_l2` of shape [12, 4]");
    assert_eq!(problem(Kind::Gru, 1), "`weight_ih_l1` is not a weight of gru with depth 1");
    assert_eq!(problem(Kind::Lstm, 2), "weight `weight_ih_l0` has shape [12, 4], but must be [16, 4]");
}

#[test]
fn names_and_arrays_are_checked() {
    let unknown = "unknown precision `f8`; choose from f32, tf32, f16, bf16";
    assert_eq!("f8".parse::<Precision>().unwrap_err().to_string(), unknown);
    let short = "shape [2, 3] holds 6 numbers, but 5 were given";
    assert_eq!(Array::new([2, 3], [0.0; 5]).unwrap_err().to_string(), short);
}

#[test]
fn a_mismatch_never_passes_for_a_small_error() {
    let reference = Arrays::from([("y", Array::zeros([2]))]);
    assert_eq!(reference.relative_error(&reference), 0.0);
    for wrong in
        [("y", Array::from_fn([2], |_| f32::NAN)), ("y", Array::zeros([1, 2])), ("z", Array::zeros([2]))]
    {
        assert_eq!(Arrays::from([wrong]).relative_error(&reference), f64::INFINITY);
    }
}
