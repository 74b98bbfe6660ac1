//! The files that a call's inputs come from and its outputs go to.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use wavefold::internal::bad_argument;
use wavefold::{Arrays, Error, Model, Result, internal, read_arrays};
use wavefold_ir::join;

use crate::arguments::Inputs;

const ONE_BY_ONE: &str = "to leave an array out, give each input with `--input NAME=FILE`";

impl Inputs {
    pub fn read(&self) -> Result<Arrays> {
        let mut inputs = self.inputs.as_deref().map(read_all).transpose()?.unwrap_or_default();
        for (name, path) in &self.input {
            if inputs.insert(name, internal::read_one(path, Some(name))?).is_some() {
                return Err(bad_argument(format!("input `{name}` is given twice")));
            }
        }
        Ok(inputs)
    }

    /// A `.npy` file has no name for its array but its own, which is seldom the model's.
    pub fn check_named(&self, model: &Model) -> Result<()> {
        let names: Vec<_> = model.inputs().into_iter().map(|port| port.name).collect();
        let is_named =
            |path: &Path| names.iter().any(|name| path.file_stem().is_some_and(|stem| stem == &**name));
        match &self.inputs {
            Some(path) if is_npy(path) && !is_named(path) => Err(bad_argument(format!(
                "a .npy file does not say which input it is; use `--input NAME={}` with one of `{}`",
                path.display(),
                join(names, "`, `")
            ))),
            _ => Ok(()),
        }
    }

    /// Refuses an array of `--inputs` that the model does not take. `given` is what `read` returned.
    pub fn check_taken(&self, model: &Model, given: &Arrays) -> Result<()> {
        let names: Vec<_> = model.inputs().into_iter().map(|port| port.name).collect();
        let is_known =
            |name: &str| names.iter().chain(self.input.iter().map(|(name, _)| name)).any(|it| it == name);
        match (&self.inputs, given.iter().find(|(name, _)| !is_known(name))) {
            (Some(path), Some((name, _))) if !names.is_empty() => Err(bad_argument(format!(
                "{}: unknown input `{name}`; the model takes `{}`; {ONE_BY_ONE}",
                path.display(),
                join(names, "`, `")
            ))),
            _ => Ok(()),
        }
    }

    /// Says how to give inputs, if the model needs some and the command names none.
    pub fn check_given(&self, model: &Model) -> Result<()> {
        match model.inputs().into_iter().find(|port| !port.is_optional) {
            Some(port) if self.files().next().is_none() => Err(bad_argument(format!(
                "the model takes `{port}`; give it with `--input {}=FILE`, or all inputs with `--inputs FILE`",
                port.name
            ))),
            _ => Ok(()),
        }
    }

    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.inputs.iter().chain(self.input.iter().map(|(_, path)| path)).map(PathBuf::as_path)
    }
}

fn read_all(path: &Path) -> Result<Arrays> {
    let is_of_one_array =
        |problem: &str| ["array `", "tensor `"].iter().any(|start| problem.starts_with(start));
    read_arrays(path).map_err(|error| match &error {
        Error::File { problem, .. } if is_of_one_array(problem) => {
            bad_argument(format!("{error}; {ONE_BY_ONE}"))
        }
        _ => error,
    })
}

fn is_npy(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npy"))
}

/// One file to write.
pub struct Destination {
    /// The output that it gets, or else all.
    name: Option<String>,
    pub path: PathBuf,
    /// The complaint about a path that looks like `NAME=FILE`.
    unknown_output: Option<String>,
}

impl Destination {
    /// `NAME=FILE` if the model has that output. Anything else is a path, which may well contain `=`.
    pub fn parse(argument: &OsStr, model: &Model) -> Result<Self> {
        let (text, names) =
            (argument.to_str().unwrap_or_default(), model.outputs().into_iter().map(|port| port.name));
        let names: Vec<_> = names.collect();
        let named = names.iter().find_map(|name| Some((name, text.strip_prefix(name)?.strip_prefix('=')?)));
        match named {
            Some((name, "")) => return Err(bad_argument(format!("`--output {name}=` names no file"))),
            Some((name, path)) => {
                return Ok(Self { name: Some(name.clone()), path: path.into(), unknown_output: None });
            }
            None => {}
        }
        let (path, outputs) = (PathBuf::from(argument), join(&names, "`, `"));
        let unknown = text.split_once('=').filter(|(name, _)| !name.contains(std::path::is_separator));
        let unknown_output =
            unknown.map(|(name, _)| format!("the model has no output `{name}`, only `{outputs}`"));
        let cannot_hold_all = names.len() > 1 && is_npy(&path);
        let lacks_folder = path.parent().is_some_and(|folder| folder != Path::new("") && !folder.is_dir());
        match unknown_output {
            Some(problem) if cannot_hold_all || lacks_folder => Err(bad_argument(problem)),
            None if cannot_hold_all => Err(bad_argument(format!(
                "a .npy file holds one array, and the outputs are `{outputs}`; choose with `--output NAME=FILE`, or \
                 write a .npz file"
            ))),
            _ => Ok(Self { name: None, path, unknown_output }),
        }
    }

    /// What was done with a name that was probably meant otherwise.
    pub fn surprise(&self) -> Option<String> {
        let path = self.path.to_string_lossy();
        let extension = self.path.extension().map(OsStr::to_ascii_lowercase);
        match &self.unknown_output {
            Some(problem) => Some(format!("{problem}, so all outputs went to a file called `{path}`")),
            _ if extension
                .is_some_and(|end| ["safetensors", "npz", "npy"].iter().all(|known| end != *known)) =>
            {
                Some(format!("`{path}` was written as safetensors; the other formats are .npz and .npy"))
            }
            _ => None,
        }
    }
}

/// Writes every file, or none.
pub fn write(destinations: &[Destination], outputs: &Arrays) -> Result<()> {
    let chosen = |Destination { name, path, .. }: &Destination| {
        let is_chosen = |(other, _): &(&str, _)| name.as_ref().is_none_or(|name| name == other);
        let arrays = outputs.iter().filter(is_chosen).map(|(name, array)| (name, array.clone())).collect();
        internal::stage_arrays(path, &arrays)
    };
    let pending = destinations.iter().map(chosen).collect::<Result<Vec<_>>>()?;
    pending.into_iter().try_for_each(internal::Pending::commit)
}

/// Refuses to write over a file that the command reads, or to write one twice.
pub fn check_distinct<'a>(
    read: impl Iterator<Item = &'a Path>,
    written: impl Iterator<Item = &'a Path>,
) -> Result<()> {
    // A terminal, a pipe or /dev/null loses nothing.
    let identity = |path: &Path| match fs::metadata(path) {
        Ok(existing) if !existing.is_file() => None,
        _ => fs::canonicalize(path).or_else(|_| std::path::absolute(path)).ok(),
    };
    let mut taken: Vec<_> = read.filter_map(identity).collect();
    for path in written {
        let Some(file) = identity(path) else { continue };
        if taken.contains(&file) {
            let path = path.display();
            return Err(bad_argument(format!(
                "`{path}` would be overwritten, but the command also reads or writes it"
            )));
        }
        taken.push(file);
    }
    Ok(())
}
