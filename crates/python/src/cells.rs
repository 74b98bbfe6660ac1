//! Stacks of traced cells, each given as a list of operations on one row of the batch.
//!
//! The program takes the sequences, then each layer's carries, rows and weights as its operations name them, and
//! last a seed if it has dropout. It returns each layer's carries, and then the top layer's sequences.

use wavefold::internal::{Interface, Part, bad_argument};
use wavefold::{Array, Dim, IntTensor, Io, List, Model, Result, Seed, Tensor, dims};

/// A name, the positions of earlier operations, some sizes and a number.
type Operation = (String, Vec<usize>, Vec<usize>, f32);
/// The operations, and which of them give the next carries and the step's results.
type Layer = (Vec<Operation>, Vec<usize>, Vec<usize>);

type Tensors = Vec<Tensor>;

/// What a layer reads of one row, beside its sequences: its carries and its other values.
type Given = (Tensors, Tensors);

pub fn interface(layers: &[Layer]) -> Result<Interface> {
    if layers.is_empty() || !layers.iter().all(refers_backwards) {
        return Err(bad_argument("a program's description is damaged".into()));
    }
    let (mut inputs, mut outputs, mut unknown) = (Vec::new(), Vec::new(), None);
    let model = Model::trace(|io| {
        let mut tracer = Tracer { io, inputs: &mut inputs, outputs: &mut outputs, unknown: &mut unknown };
        tracer.define(layers);
    });
    match unknown {
        Some(name) => Err(bad_argument(format!("unknown operation `{name}`"))),
        None => Interface::new(model?.with_name("scan"), inputs, outputs),
    }
}

/// Whether each position is that of an earlier operation.
fn refers_backwards((operations, carries, results): &Layer) -> bool {
    let are_below = |positions: &[usize], end| positions.iter().all(|&at| at < end);
    operations.iter().enumerate().all(|(at, (_, args, ..))| are_below(args, at))
        && [carries, results].iter().all(|positions| are_below(positions, operations.len()))
}

struct Tracer<'a> {
    io: &'a Io,
    inputs: &'a mut Vec<Part>,
    outputs: &'a mut Vec<Part>,
    unknown: &'a mut Option<String>,
}

/// The arrays of a run of equal layers. Each is a list of layers, within a list of rows unless it is a weight.
struct Arrays {
    carries: Vec<List<List<Tensor>>>,
    rows: Vec<List<List<Tensor>>>,
    weights: Vec<List<Tensor>>,
}

impl Tracer<'_> {
    fn define(&mut self, layers: &[Layer]) {
        let sequences = shapes(&layers[0], "x").enumerate().map(|(index, shape)| {
            let name = format!("xs {index}");
            self.inputs.push(Part::whole(&name));
            self.io.input::<List<List<Tensor>>>(&name, followed(&dims!["length", "batch"], shape)).transpose()
        });
        let batch = List::zip_all(Vec::from_iter(sequences));
        // Equal layers make one loop, which is quicker to compile.
        let depth = if layers.iter().all(|layer| *layer == layers[0]) { layers.len() } else { 1 };
        let arrays =
            Vec::from_iter((0..layers.len()).step_by(depth).map(|at| self.declare(&layers[at], at, depth)));
        let has_dropout = layers.iter().flat_map(|layer| &layer.0).any(|(name, ..)| name == "dropout");
        self.inputs.extend(has_dropout.then(|| Part::whole("seed")));
        let seeds = Vec::from_iter(arrays.iter().map(|_| has_dropout.then(|| self.io.seed())));
        let io = self.io;
        let given = List::zip_all(
            arrays.iter().map(|it| List::zip_all(it.carries.clone()).zip(List::zip_all(it.rows.clone()))),
        );
        let rows = List::zip_all(has_dropout.then(|| positions(&batch)));
        let results = batch.zip(given).zip(rows).map(|((xs, given), row)| {
            let (mut xs, mut ends) = (List::zip_all(xs), Vec::new());
            for (at, (carries, rows)) in given.into_iter().enumerate() {
                let (layer, weights) = (&layers[at], &arrays[at].weights);
                let seed = seeds[at].map(|seed| seed.at(row[0]));
                let (end, ys) = self.run_layers(layer, depth, xs, [&carries, &rows, weights], seed);
                xs = ys;
                ends.push(end);
            }
            (ends, xs.unzip_all())
        });
        let (ends, sequences) = results.unzip();
        for (at, carries) in ends.unzip_all().into_iter().enumerate() {
            let names = carries.unzip_all().into_iter().enumerate().map(|(index, carry)| {
                let name = format!("last {at}.{index}");
                io.output(&name, carry.transpose());
                (name, false)
            });
            self.outputs.extend(by_layer(&names.collect::<Vec<_>>(), depth));
        }
        for (index, ys) in sequences.unzip_all().into_iter().enumerate() {
            let name = format!("ys {index}");
            io.output(&name, ys.transpose());
            self.outputs.push(Part::whole(&name));
        }
    }

    fn declare(&mut self, layer: &Layer, at: usize, depth: usize) -> Arrays {
        let (mut arrays, mut names) =
            (Arrays { carries: Vec::new(), rows: Vec::new(), weights: Vec::new() }, Vec::new());
        for (index, (kind, _, shape, _)) in layer.0.iter().enumerate() {
            let name = format!("{kind} {at}.{index}");
            let per_row = || {
                self.io
                    .input::<List<List<Tensor>>>(&name, followed(&dims![depth, "batch"], shape))
                    .transpose()
            };
            match &**kind {
                "carry" => arrays.carries.push(per_row()),
                "row" => arrays.rows.push(per_row()),
                "weight" | "transposed" => {
                    arrays
                        .weights
                        .push(self.io.weight(&name, &Array::zeros([&[depth], &shape[..]].concat())));
                }
                _ => continue,
            }
            names.push((name, kind == "transposed"));
        }
        self.inputs.extend(by_layer(&names, depth));
        arrays
    }

    /// The last carries of each of `depth` equal layers, and the top one's results, for one row.
    fn run_layers(
        &mut self,
        layer: &Layer,
        depth: usize,
        xs: List<Tensors>,
        [carries, rows, weights]: [&Vec<List<Tensor>>; 3],
        seed: Option<Seed>,
    ) -> (Vec<List<Tensor>>, List<Tensors>) {
        if depth == 1 {
            let [carries, rows, weights] =
                [carries, rows, weights].map(|lists| lists.iter().map(|it| it.at(0)).collect::<Tensors>());
            let (ys, end) = self.run(layer, xs, (carries, rows), &weights, seed);
            return (end.into_iter().map(|carry| List::stack([carry])).collect(), ys);
        }
        let [carries, rows, weights] = [carries, rows, weights].map(|lists| List::zip_all(lists.clone()));
        let numbers = positions(&List::repeat(Tensor::from(0.0), depth));
        let (ys, ends) =
            carries.zip(rows).zip(weights).zip(numbers).scan(xs, |xs, ((given, weights), number)| {
                self.run(layer, xs, given, &weights, seed.map(|seed| seed.at(number)))
            });
        (ends.unzip_all(), ys)
    }

    fn run(
        &mut self,
        (operations, carries, results): &Layer,
        xs: List<Tensors>,
        (start, rows): Given,
        weights: &[Tensor],
        seed: Option<Seed>,
    ) -> (List<Tensors>, Tensors) {
        let steps = List::zip_all(seed.map(|_| positions(&xs)));
        let (end, ys) = xs.zip(steps).scan(start, |carry, (x, step)| {
            let mut leaves = [&x, &carry, &rows, weights].map(|tensors| tensors.iter().copied());
            let mut values = Tensors::new();
            for operation @ (name, args, _, number) in operations {
                let value = match &**name {
                    "x" => leaves[0].next(),
                    "carry" => leaves[1].next(),
                    "row" => leaves[2].next(),
                    "weight" | "transposed" => leaves[3].next(),
                    "dropout" => seed.zip(args.first()).map(|(seed, &arg)| {
                        values[arg].dropout(*number, seed.at(step[0]).at(values.len() as i32))
                    }),
                    _ => apply(operation, &values),
                };
                values.push(value.unwrap_or_else(|| {
                    self.unknown.get_or_insert_with(|| name.clone());
                    Tensor::from(0.0)
                }));
            }
            let chosen = |positions: &[usize]| positions.iter().map(|&at| values[at]).collect::<Tensors>();
            (chosen(carries), chosen(results))
        });
        (ys, end)
    }
}

/// Booleans are 0 or 1.
fn apply((name, args, sizes, number): &Operation, values: &[Tensor]) -> Option<Tensor> {
    let args = Tensors::from_iter(args.iter().map(|&at| values[at]));
    Some(match (&**name, &args[..], &sizes[..]) {
        ("constant", [], _) => Tensor::full(sizes.clone(), *number),
        ("neg", &[x], []) => -x,
        ("abs", [x], []) => x.abs(),
        ("sigmoid", [x], []) => x.sigmoid(),
        ("tanh", [x], []) => x.tanh(),
        ("exp", [x], []) => x.exp(),
        ("expm1", [x], []) => x.expm1(),
        ("log", [x], []) => x.log(),
        ("log1p", [x], []) => x.log1p(),
        ("sqrt", [x], []) => x.sqrt(),
        ("rsqrt", [x], []) => x.rsqrt(),
        ("erf", [x], []) => x.erf(),
        ("floor", [x], []) => x.floor(),
        ("detach", [x], []) => x.detach(),
        ("sum", [x], []) => x.row_sum(),
        ("mean", [x], []) => x.row_mean(),
        ("amax", [x], []) => x.row_max(),
        ("softmax", [x], []) => x.softmax(),
        ("log_softmax", [x], []) => x.log_softmax(),
        ("layer_norm", [x], []) => layer_norm(*x, *number),
        ("rms_norm", [x], []) => x.rms_norm(*number),
        ("add", &[a, b], []) => a + b,
        ("sub", &[a, b], []) => a - b,
        ("mul", &[a, b], []) => a * b,
        ("div", &[a, b], []) => a / b,
        ("pow", &[a, b], []) => a.pow(b),
        ("max", &[a, b], []) => a.max(b),
        ("min", &[a, b], []) => a.min(b),
        ("less", &[a, b], []) => a.less(b).to_float(),
        ("equal", &[a, b], []) => a.equals(b).to_float(),
        ("where", &[mask, yes, no], []) => mask.equals(0.0).select(no, yes),
        ("matmul", &[x, matrix], []) => x.matmul(matrix),
        ("concat", _, []) => Tensor::concat(args.clone()),
        ("slice", [x], &[start, end]) => x.slice(start..end),
        ("narrow", [x], &[dimension, start, end]) => x.narrow(dimension, start..end),
        ("transpose", [x], &[a, b]) => x.transpose(a, b),
        ("reshape", [x], _) => x.reshape(sizes.clone()),
        ("broadcast", [x], _) => x.broadcast_to(sizes.clone()),
        _ => return None,
    })
}

/// As in PyTorch, a row whose variance overflows becomes NaN, and not zeros that look like a result.
fn layer_norm(x: Tensor, epsilon: f32) -> Tensor {
    let centred = x - x.row_mean();
    let variance = (centred * centred).row_mean() + epsilon;
    let nan_if_infinite = variance.detach() * 0.0;
    centred * (variance.rsqrt() + nan_if_infinite)
}

fn shapes<'a>(layer: &'a Layer, kind: &'a str) -> impl Iterator<Item = &'a [usize]> {
    layer.0.iter().filter(move |(name, ..)| name == kind).map(|(_, _, shape, _)| &shape[..])
}

fn followed(lists: &[Dim], shape: &[usize]) -> Vec<Dim> {
    lists.iter().cloned().chain(shape.iter().copied().map(Dim::from)).collect()
}

fn positions<T: wavefold::Value + Clone>(list: &List<T>) -> List<IntTensor> {
    list.clone().enumerate().unzip().0
}

/// The parts of arrays that hold `depth` layers, each with whether it is transposed, layer by layer.
fn by_layer(arrays: &[(String, bool)], depth: usize) -> impl Iterator<Item = Part> {
    (0..depth).flat_map(move |layer| {
        arrays.iter().map(move |(array, is_transposed)| Part {
            array: array.clone(),
            layer: Some(layer),
            is_transposed: *is_transposed,
            dtype: None,
        })
    })
}
