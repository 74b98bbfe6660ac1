//! `wavefold inspect`: what a model takes and returns and how it runs, or one stage of compiling it.

use wavefold::internal::bad_argument;
use wavefold::models::{Kind, Stack};
use wavefold::{Arrays, Dim, Model, PictureFormat, Port, Result, Scenario, Stage, internal};
use wavefold_ir::join;

use crate::arguments::{FormatChoice, Inspect, Shape};

pub fn inspect(arguments: &Inspect) -> Result<String> {
    let inputs = arguments.inputs.read()?;
    let model = open(arguments, &inputs)?;
    arguments.inputs.check_named(&model)?;
    let scenario = || -> Result<Scenario> {
        arguments.inputs.check_taken(&model, &inputs)?;
        let scenario = Scenario::new().arch(&arguments.arch).options(&arguments.compilation.options());
        let sizes = sizes(arguments, &model, &inputs)?.into_iter();
        Ok(sizes.fold(scenario, |scenario, (name, size)| scenario.size(name, size)))
    };
    let Some(stage) = arguments.stage else {
        let summary = scenario().and_then(|scenario| model.inspect(Stage::Summary, &scenario));
        // Whoever gives sizes wants the summary.
        let is_optional = arguments.size.is_empty();
        return Ok(overview(&model, if is_optional { summary } else { Ok(summary?) }));
    };
    let scenario = scenario()?;
    match arguments.format {
        FormatChoice::Text => model.inspect(stage, &scenario),
        FormatChoice::Svg => model.draw(stage, PictureFormat::Svg, &scenario),
        FormatChoice::Dot => model.draw(stage, PictureFormat::Dot, &scenario),
    }
}

/// The inputs and outputs are listed even if the model cannot be planned, since they help to find out why.
fn overview(model: &Model, summary: Result<String>) -> String {
    let list = |ports: Vec<Port>| -> String { ports.iter().map(|port| format!("  {port}\n")).collect() };
    let mut rest: String = internal::doubts(model).map(|doubt| format!("note: {doubt}\n")).collect();
    match summary {
        Ok(summary) => rest += &format!("\n{summary}"),
        Err(problem) if rest.is_empty() => rest = format!("note: there is no plan for a GPU: {problem}\n"),
        Err(_) => {}
    }
    format!("{}\ninputs\n{}outputs\n{}{rest}", model.name(), list(model.inputs()), list(model.outputs()))
}

fn open(Inspect { model: path, shape, compilation, .. }: &Inspect, inputs: &Arrays) -> Result<Model> {
    match path.to_string_lossy().parse::<Kind>() {
        Ok(kind) if !path.is_file() && compilation.import() != Default::default() => {
            Err(bad_argument(format!(
                "`{kind}` is a library cell, and --module, --batch-first, --length-first and --nonlinearity \
                 apply only to state dicts"
            )))
        }
        Ok(kind) if !path.is_file() => {
            let Shape { hidden, depth, .. } = shape.unwrap_or_default();
            let stack = Stack::new(kind, hidden, depth);
            stack.model(&stack.random_weights(0)?)
        }
        Err(_) if !path.exists() => {
            let (path, cells) = (path.display(), join(Kind::ALL, ", "));
            Err(bad_argument(format!("`{path}` is neither a file nor a library cell ({cells})")))
        }
        _ => {
            let imported = compilation.open(path, inputs)?;
            // A shape that contradicts the file would otherwise be ignored in silence.
            match shape.map(|shape| (shape, imported.hidden_size_and_depth)) {
                Some((_, None)) => {
                    Err(bad_argument("--shape does not apply to an ONNX graph; use --size".into()))
                }
                Some((shape, Some((hidden, depth)))) if (hidden, depth) != (shape.hidden, shape.depth) => {
                    Err(bad_argument(format!(
                        "--shape has hidden size {} and depth {}, but the file's are {hidden} and {depth}",
                        shape.hidden, shape.depth
                    )))
                }
                _ => Ok(imported.model),
            }
        }
    }
}

/// The sizes from `--shape`, then from any inputs, then from `--size`. The later ones win.
fn sizes(arguments: &Inspect, model: &Model, inputs: &Arrays) -> Result<Vec<(String, usize)>> {
    if !inputs.is_empty() {
        internal::check_shapes(model, inputs)?;
    }
    let Shape { batch, length, .. } = arguments.shape.unwrap_or_default();
    let mut sizes = Vec::new();
    for Port { name: input, dims, .. } in model.inputs() {
        for (axis, dim) in dims.into_iter().enumerate() {
            let Dim::Named(name) = dim else { continue };
            match (inputs.get(&input), &*name) {
                (Some(array), _) => sizes.push((name, array.shape()[axis])),
                (None, "batch") => sizes.insert(0, (name, batch)),
                (None, "length") => sizes.insert(0, (name, length)),
                (None, _) => {}
            }
        }
    }
    Ok([sizes, arguments.size.clone()].concat())
}
