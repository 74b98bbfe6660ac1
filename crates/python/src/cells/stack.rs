//! The loops around the cells: over rows, layers and steps.

use std::cell::OnceCell;

use wavefold::internal::{Interface, Part, bad_argument, raw};
use wavefold::{Array, BoolTensor, DType, Dim, IntTensor, Io, List, Model, Result, Seed, Tensor, dims};

use super::description::{Description, Layer, Operation};

type Tensors = Vec<Tensor>;

/// Gives the value of each of a layer's operations, or the name of one that it does not know.
pub type Evaluate = fn(&Layer, &Step) -> std::result::Result<Vec<Option<Tensor>>, String>;

/// What a cell can read in one step of one row. The numbers are there only if some operation needs them.
pub struct Step<'a> {
    pub xs: &'a [Tensor],
    pub carries: &'a [Tensor],
    pub rows: &'a [Tensor],
    pub weights: &'a [Tensor],
    /// That of its `x` in the sequence, whichever way the scan runs.
    pub position: Option<IntTensor>,
    pub length: Option<IntTensor>,
    pub row: Option<IntTensor>,
    /// The layer's own.
    pub seed: Option<Seed>,
}

impl Step<'_> {
    /// The value of each operation that is one of the step's tensors.
    pub fn leaves(&self, layer: &Layer) -> Vec<Option<Tensor>> {
        let [mut xs, mut carries, mut rows, mut weights] =
            [self.xs, self.carries, self.rows, self.weights].map(|tensors| tensors.iter().copied());
        let leaf = |operation: &Operation| match &*operation.op {
            "x" | "shared_x" => xs.next(),
            "carry" => carries.next(),
            "row_input" => rows.next(),
            "weight" | "transposed" | "table" => weights.next(),
            _ => None,
        };
        layer.operations.iter().map(leaf).collect()
    }
}

pub fn interface(description: &Description, evaluate: Evaluate) -> Result<Interface> {
    if !description.is_whole() {
        return Err(bad_argument("a program's description is damaged".into()));
    }
    let (mut parts, unknown) = (Default::default(), OnceCell::new());
    let model = Model::trace(|io| parts = Tracer { io, description, evaluate, unknown: &unknown }.define());
    let (inputs, outputs) = parts;
    match unknown.get() {
        Some(name) => Err(bad_argument(format!("unknown or damaged operation `{name}`"))),
        None => Interface::new(model?.with_name("scan"), inputs, outputs),
    }
}

struct Tracer<'a> {
    io: &'a Io,
    description: &'a Description,
    evaluate: Evaluate,
    unknown: &'a OnceCell<String>,
}

/// The arrays of a run of equal layers. Each is a list of layers, within a list of rows unless it is a weight.
#[derive(Default)]
struct Arrays {
    carries: Vec<List<List<Tensor>>>,
    rows: Vec<List<List<Tensor>>>,
    weights: Vec<List<Tensor>>,
}

/// What all layers of one row share.
struct Row {
    /// In the order in which the steps run.
    positions: Option<List<IntTensor>>,
    length: Option<IntTensor>,
    number: Option<IntTensor>,
}

impl Tracer<'_> {
    /// Returns the caller's inputs and outputs.
    fn define(&self) -> (Vec<Part>, Vec<Part>) {
        let (Description { layers, .. }, mut inputs) = (self.description, Vec::new());
        let (own, shared) = self.sequences(&mut inputs);
        // Equal layers make one loop, which is quicker to compile.
        let depth = if layers.iter().all(|layer| layer.is_like(&layers[0])) { layers.len() } else { 1 };
        let starts = (0..layers.len()).step_by(depth);
        let arrays = Vec::from_iter(starts.map(|at| self.declare(at, depth, &mut inputs)));
        let is_random = self.description.uses("random");
        inputs.extend(is_random.then(|| Part::whole("seed")));
        let seeds = Vec::from_iter(arrays.iter().map(|_| is_random.then(|| self.io.seed())));
        let given = List::zip_all(
            arrays.iter().map(|it| List::zip_all(it.carries.clone()).zip(List::zip_all(it.rows.clone()))),
        );
        let numbers = List::zip_all((is_random || self.description.uses("row")).then(|| positions(&own)));
        let results = own.zip(given).zip(numbers).map(|((own, given), number)| {
            let (xs, mut ends) = (self.in_order(own, &shared), Vec::new());
            let row = Row {
                positions: (is_random || self.description.uses("step"))
                    .then(|| self.directed(positions(&xs))),
                length: self.description.uses("length").then(|| xs.length()),
                number: number.first().copied(),
            };
            let mut xs = self.directed(xs);
            for (at, (carries, rows)) in given.into_iter().enumerate() {
                let lists = [&carries, &rows, &arrays[at].weights];
                let (end, ys) = self.run_layers(&layers[at], depth, xs, lists, &row, seeds[at]);
                xs = ys;
                ends.push(end);
            }
            (ends, Vec::from_iter(xs.unzip_all().into_iter().map(|ys| self.directed(ys))))
        });
        let (ends, sequences) = results.unzip();
        (inputs, self.outputs(ends.unzip_all(), sequences.unzip_all(), depth))
    }

    /// Those that each row has, and those that the rows share.
    fn sequences(&self, inputs: &mut Vec<Part>) -> (List<Vec<List<Tensor>>>, Vec<List<Tensor>>) {
        let (mut own, mut shared) = (Vec::new(), Vec::new());
        for operation in &self.description.layers[0].operations {
            let name = format!("xs {}", inputs.len());
            match &*operation.op {
                "x" if self.description.is_batch_first => {
                    own.push(self.input(&name, dims!["batch", "length"], operation));
                }
                "x" => own.push(self.input(&name, dims!["length", "batch"], operation).transpose()),
                "shared_x" => shared.push(self.input(&name, dims![1, "length"], operation).at(0)),
                _ => continue,
            }
            inputs.push(Part { layer: (operation.op == "shared_x").then_some(0), ..Part::whole(&name) });
        }
        (List::zip_all(own), shared)
    }

    /// The sequences of one row, as the bottom layer names them.
    fn in_order(&self, own: Vec<List<Tensor>>, shared: &[List<Tensor>]) -> List<Tensors> {
        let (mut own, mut shared) = (own.into_iter(), shared.iter().copied());
        let sequence = |operation: &Operation| match &*operation.op {
            "x" => own.next(),
            "shared_x" => shared.next(),
            _ => None,
        };
        List::zip_all(Vec::from_iter(self.description.layers[0].operations.iter().filter_map(sequence)))
    }

    fn directed<T: wavefold::Value>(&self, steps: List<T>) -> List<T> {
        if self.description.is_reversed { steps.reverse() } else { steps }
    }

    fn input(&self, name: &str, lists: [Dim; 2], leaf: &Operation) -> List<List<Tensor>> {
        let dims = Vec::from_iter(lists.into_iter().chain(leaf.shape.iter().copied().map(Dim::from)));
        let (io, dtype) = (self.io, leaf.dtype);
        let untyped = match dtype {
            DType::Bool => raw::untyped(io.input_as::<List<List<BoolTensor>>>(name, dims, dtype)),
            _ if dtype.is_integer() => raw::untyped(io.input_as::<List<List<IntTensor>>>(name, dims, dtype)),
            _ => raw::untyped(io.input_as::<List<List<Tensor>>>(name, dims, dtype)),
        };
        raw::as_lists(untyped)
    }

    /// A list of layers. Each element of a table's is itself a list.
    fn weight(&self, name: &str, depth: usize, leaf: &Operation) -> List<Tensor> {
        fn declared<T: wavefold::Dense>(io: &Io, name: &str, zeros: &Array, leaf: &Operation) -> Tensor {
            match &*leaf.op {
                "table" => raw::untyped(io.weight_as::<List<List<T>>>(name, zeros, leaf.dtype)),
                _ => raw::untyped(io.weight_as::<List<T>>(name, zeros, leaf.dtype)),
            }
        }
        let zeros = Array::zeros([&[depth], &leaf.shape[..]].concat());
        raw::as_list(match leaf.dtype {
            DType::Bool => declared::<BoolTensor>(self.io, name, &zeros, leaf),
            dtype if dtype.is_integer() => declared::<IntTensor>(self.io, name, &zeros, leaf),
            _ => declared::<Tensor>(self.io, name, &zeros, leaf),
        })
    }

    fn declare(&self, at: usize, depth: usize, inputs: &mut Vec<Part>) -> Arrays {
        let (mut arrays, mut parts) = (Arrays::default(), Vec::new());
        for (index, leaf) in self.description.layers[at].operations.iter().enumerate() {
            let name = format!("{} {at}.{index}", leaf.op);
            let per_row = || self.input(&name, dims![depth, "batch"], leaf).transpose();
            match &*leaf.op {
                "carry" => arrays.carries.push(per_row()),
                "row_input" => arrays.rows.push(per_row()),
                "weight" | "transposed" | "table" => arrays.weights.push(self.weight(&name, depth, leaf)),
                _ => continue,
            }
            parts.push(Part { is_transposed: leaf.op == "transposed", ..Part::whole(&name) });
        }
        for layer in 0..depth {
            inputs.extend(parts.iter().map(|part| Part { layer: Some(layer), ..part.clone() }));
        }
        arrays
    }

    fn outputs(
        &self,
        ends: Vec<List<Vec<List<Tensor>>>>,
        ys: Vec<List<List<Tensor>>>,
        depth: usize,
    ) -> Vec<Part> {
        let (layers, mut parts) = (&self.description.layers, Vec::new());
        for (at, carries) in ends.into_iter().enumerate() {
            for (index, carry) in carries.unzip_all().into_iter().enumerate() {
                self.io.output(&format!("last {at}.{index}"), carry.transpose());
            }
        }
        for (number, layer) in layers.iter().enumerate() {
            parts.extend(layer.carries.iter().enumerate().map(|(index, carry)| Part {
                layer: Some(number % depth),
                dtype: carry.dtype,
                ..Part::whole(&format!("last {}.{index}", number / depth))
            }));
        }
        for (index, (rows, returned)) in ys.into_iter().zip(&layers[layers.len() - 1].ys).enumerate() {
            let name = format!("ys {index}");
            self.io.output(&name, if self.description.is_batch_first { rows } else { rows.transpose() });
            parts.push(Part { dtype: returned.dtype, ..Part::whole(&name) });
        }
        parts
    }

    /// The last carries of each of `depth` equal layers, and the top one's results, for one row.
    fn run_layers(
        &self,
        layer: &Layer,
        depth: usize,
        xs: List<Tensors>,
        lists: [&Vec<List<Tensor>>; 3],
        row: &Row,
        seed: Option<Seed>,
    ) -> (Vec<List<Tensor>>, List<Tensors>) {
        if depth == 1 {
            let tensors = lists.map(|lists| lists.iter().map(|it| it.at(0)).collect());
            let (ys, end) = self.run(layer, xs, tensors, row, seed);
            return (end.into_iter().map(|carry| List::stack([carry])).collect(), ys);
        }
        let [carries, rows, weights] = lists.map(|lists| List::zip_all(lists.clone()));
        let numbers = positions(&List::repeat(Tensor::from(0.0), depth));
        let (ys, ends) = carries.zip(rows).zip(weights).zip(numbers).scan(
            xs,
            |xs, (((carries, rows), weights), number)| {
                self.run(layer, xs, [carries, rows, weights], row, seed.map(|seed| seed.at(number)))
            },
        );
        (ends.unzip_all(), ys)
    }

    fn run(
        &self,
        layer: &Layer,
        xs: List<Tensors>,
        [start, rows, weights]: [Tensors; 3],
        row: &Row,
        seed: Option<Seed>,
    ) -> (List<Tensors>, Tensors) {
        let (end, ys) = xs.zip(List::zip_all(row.positions)).scan(start, |carries, (xs, position)| {
            let step = Step {
                xs: &xs,
                carries: &carries,
                rows: &rows,
                weights: &weights,
                position: position.first().copied(),
                length: row.length,
                row: row.number,
                seed,
            };
            let values = (self.evaluate)(layer, &step).unwrap_or_else(|name| {
                self.unknown.get_or_init(|| name);
                Vec::new()
            });
            let value = |at: usize| values.get(at).copied().flatten().unwrap_or_else(|| 0.0.into());
            // A constant may be a scalar.
            let next =
                layer.carries.iter().zip(&carries).map(|(it, old)| value(it.value).broadcast_to(old.shape()));
            (Tensors::from_iter(next), Tensors::from_iter(layer.ys.iter().map(|it| value(it.value))))
        });
        (ys, end)
    }
}

fn positions<T: wavefold::Value + Clone>(list: &List<T>) -> List<IntTensor> {
    list.clone().enumerate().unzip().0
}
