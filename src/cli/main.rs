//! The `wavefold` command. Results go to standard output or a file, whole; notes and errors to standard error.

mod arguments;
mod arrays;
mod doctor;
mod inspect;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;
use wavefold::internal::{Imported, Pending, Subject};
use wavefold::{Arrays, Device, Import, Model, Options, Result, Runner, Strategy};

use self::arguments::{Call, Command};
use self::arrays::Destination;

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
            let opened = Opened::new(&call)?;
            let destinations = output.iter().map(|argument| Destination::parse(argument, &opened.model));
            let destinations = destinations.collect::<Result<Vec<_>>>()?;
            opened.check_writes(destinations.iter().map(|destination| &*destination.path))?;
            let (_, mut runner) = opened.load()?;
            arrays::write(&destinations, &runner.run(&opened.inputs)?)?;
            for note in destinations.iter().filter_map(Destination::surprise) {
                tell("note", &note);
            }
            Ok(String::new())
        }
        Command::Profile { call, json, html } => {
            let opened = Opened::new(&call)?;
            opened.check_writes(html.as_deref().into_iter())?;
            let (device, mut runner) = opened.load()?;
            let profile = runner.profile(&opened.inputs)?;
            if let Some(html) = html {
                let Opened { import, model, options, inputs, .. } = &opened;
                let subject = Subject { path: &call.model, import, model, device: &device, options, inputs };
                Pending::new(&html, subject.page(&mut runner, &profile)?.into())?.commit()?;
            }
            Ok(if json { profile.to_json() + "\n" } else { profile.to_string() })
        }
        Command::Inspect(arguments) => inspect::inspect(&arguments),
        Command::Doctor => Ok(doctor::examine()),
    }
}

/// A call whose files have been read.
struct Opened<'a> {
    call: &'a Call,
    import: Import,
    options: Options,
    model: Model,
    external_files: Vec<PathBuf>,
    inputs: Arrays,
}

impl<'a> Opened<'a> {
    fn new(call: &'a Call) -> Result<Self> {
        let inputs = call.inputs.read()?;
        let import = call.compilation.import().inputs_like(&inputs);
        let options = call.compilation.options().threads(call.threads);
        let Imported { model, external_files, .. } = call.compilation.open(&call.model, &inputs)?;
        call.inputs.check_given(&model)?;
        call.inputs.check_named(&model)?;
        call.inputs.check_taken(&model, &inputs)?;
        Ok(Self { call, model, external_files, import, options, inputs })
    }

    fn check_writes<'b>(&'b self, written: impl Iterator<Item = &'b Path>) -> Result<()> {
        let model = self.external_files.iter().chain([&self.call.model]).map(PathBuf::as_path);
        arrays::check_distinct(self.call.inputs.files().chain(model), written)
    }

    fn load(&self) -> Result<(Device, Runner)> {
        let asked = &self.call.compilation;
        let device = self.call.device.open()?;
        let mut runner = self.model.load(&device, &self.options)?;
        runner.prepare(&self.inputs)?;
        if let Some(reason) = device.fallback_reason() {
            tell("note", &format!("running on the CPU, because {reason}"));
        }
        if runner.precision() != asked.precision {
            tell(
                "note",
                &format!("the {device} computes in {}, not {}", runner.precision(), asked.precision),
            );
        }
        if !device.is_gpu() && asked.strategy != Strategy::Auto {
            tell("note", "--strategy has no effect on the CPU");
        }
        if self.call.tune {
            let tuning = runner.tune(&self.inputs, |progress| tell("tuning", &progress.to_string()))?;
            tell("tuning", &tuning.to_string());
        }
        Ok((device, runner))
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
