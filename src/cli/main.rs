//! The `wavefold` command. Results go to standard output or a file, whole; notes and errors to standard error.

mod arguments;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use wavefold::models::{Kind, Stack};
use wavefold::{
    Arrays, Device, Error, Format, Model, Result, Runner, Scenario, Strategy, internal, read_arrays,
    write_arrays,
};
use wavefold_ir::join;

use self::arguments::{Call, Command, DeviceChoice, FormatChoice, Inspect, Shape};

fn main() -> ExitCode {
    let printed = execute(Command::parse()).map_err(|error| error.to_string()).and_then(|text| print(&text));
    match printed {
        Ok(()) => ExitCode::SUCCESS,
        Err(problem) => {
            tell("error", &problem);
            ExitCode::FAILURE
        }
    }
}

/// Carries out a command, and returns what it has to print.
fn execute(command: Command) -> Result<String> {
    match command {
        Command::Run { call, output } => {
            let (mut runner, inputs) = load(&call)?;
            write_arrays(output, &runner.run(&inputs)?)?;
            Ok(String::new())
        }
        Command::Profile { call, json } => {
            let (mut runner, inputs) = load(&call)?;
            let profile = runner.profile(&inputs)?;
            Ok(if json { profile.to_json() + "\n" } else { profile.to_string() })
        }
        Command::Inspect(arguments) => inspect(&arguments),
    }
}

fn load(call: &Call) -> Result<(Runner, Arrays)> {
    let asked = &call.compilation;
    let inputs = read_arrays(&call.inputs)?;
    let model = asked.import().inputs_like(&inputs).open(&call.model)?;
    let device = match call.device {
        DeviceChoice::Auto => Device::best(),
        DeviceChoice::Cpu => Device::cpu(),
        DeviceChoice::Cuda => Device::cuda()?,
    };
    let mut runner = model.load(&device, &asked.options().threads(call.threads))?;
    runner.prepare(&inputs)?;
    if let Some(reason) = device.fallback_reason() {
        tell("note", &format!("running on the CPU, because {reason}"));
    }
    if runner.precision() != asked.precision {
        tell("note", &format!("the {device} computes in {}, not {}", runner.precision(), asked.precision));
    }
    if !device.is_gpu() && asked.strategy != Strategy::Auto {
        tell("note", "--strategy has no effect on the CPU");
    }
    Ok((runner, inputs))
}

fn inspect(arguments: &Inspect) -> Result<String> {
    let Inspect { model: path, stage, format, arch, shape, compilation } = arguments;
    let Shape { batch, hidden, length, depth } = shape.unwrap_or_default();
    let model = match path.to_string_lossy().parse::<Kind>() {
        Ok(kind) if !path.is_file() => {
            let stack = Stack::new(kind, hidden, depth);
            stack.model(&stack.random_weights(0)?)?
        }
        Err(_) if !path.exists() => {
            let (path, cells) = (path.display(), join(Kind::ALL, ", "));
            return Err(Error::Argument(format!("`{path}` is neither a file nor a library cell ({cells})")));
        }
        _ => {
            let model = compilation.import().open(path)?;
            shape.map_or(Ok(()), |shape| check_shape(&model, shape))?;
            model
        }
    };
    let scenario = Scenario::new()
        .arch(arch)
        .options(&compilation.options())
        .size("batch", batch)
        .size("length", length);
    match format {
        FormatChoice::Text => model.inspect(*stage, &scenario),
        FormatChoice::Svg => model.draw(*stage, Format::Svg, &scenario),
        FormatChoice::Dot => model.draw(*stage, Format::Dot, &scenario),
    }
}

/// Refuses a shape that contradicts a file's weights, which would otherwise be ignored in silence.
fn check_shape(model: &Model, shape: Shape) -> Result<()> {
    let program = internal::program(model);
    // The last output of a stack is a state: [depth, batch, hidden].
    let state = program.outputs.values().last().map(|output| program.ty(output.value));
    match state.map(|ty| ty.dimensions(&program.sizes.map(|_| 1))).as_deref() {
        Some(&[depth, _, hidden]) if (hidden, depth) != (shape.hidden, shape.depth) => {
            Err(Error::Argument(format!(
                "--shape has hidden size {} and depth {}, but the file's are {hidden} and {depth}",
                shape.hidden, shape.depth
            )))
        }
        _ => Ok(()),
    }
}

fn print(text: &str) -> Result<(), String> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        // A reader such as `head` may stop early.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(format!("cannot print: {error}")),
        _ => Ok(()),
    }
}

/// Unlike `eprintln!`, it does not panic when standard error is closed.
fn tell(kind: &str, message: &str) {
    _ = writeln!(io::stderr(), "{kind}: {message}");
}
