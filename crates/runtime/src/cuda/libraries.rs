//! Finding and loading NVRTC, cuBLAS, cuDNN and NVTX, each once and only when needed.
//!
//! Functions are taken from the library found here rather than called through cudarc, which tries an
//! unversioned name such as `libnvrtc.so` first: any toolkit on the loader's path would then win over the
//! library chosen. cudarc also panics on a missing function.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use libloading::Library;

use super::search_path::{self, Place};
use super::{driver, nvrtc_fitness};
use crate::{Error, Result};

/// A library and how to get it.
pub(crate) struct Package {
    name: &'static str,
    /// The file is `lib{stem}.so.{major}`, with its stem in CUDA 12 and 13.
    stems: [&'static str; 2],
    /// The library's own major version, where it does not follow CUDA's.
    major: Option<u32>,
    /// Stems of the libraries that it opens by bare name, dependencies first. The loader finds them in an
    /// unlisted folder only if they are already loaded.
    companions: &'static [&'static str],
    /// The pip requirements for CUDA 12 and 13.
    wheels: [&'static str; 2],
    /// Its name on conda-forge.
    conda: &'static str,
    /// Says why one copy of it would not serve this machine's GPUs.
    check: fn(&Library) -> Verdict,
    loaded: OnceLock<Result<Found>>,
}

type Verdict = std::result::Result<(), String>;

#[derive(Debug)]
struct Found {
    library: Library,
    /// A bare name if the loader chose.
    path: PathBuf,
}

pub(crate) static NVRTC: Package = Package {
    name: "NVRTC",
    stems: ["nvrtc"; 2],
    major: None,
    companions: &["nvrtc-builtins"],
    wheels: ["nvidia-cuda-nvrtc-cu12", "nvidia-cuda-nvrtc==13.*"],
    conda: "cuda-nvrtc",
    check: |nvrtc| nvrtc_fitness::check(nvrtc, &driver::capabilities()),
    loaded: OnceLock::new(),
};

pub(crate) static CUBLAS: Package = Package {
    name: "cuBLAS",
    stems: ["cublas"; 2],
    major: None,
    companions: &["cublasLt"],
    wheels: ["nvidia-cublas-cu12", "nvidia-cublas==13.*"],
    conda: "libcublas",
    check: |_| Ok(()),
    loaded: OnceLock::new(),
};

pub(crate) static CUDNN: Package = Package {
    name: "cuDNN",
    stems: ["cudnn"; 2],
    major: Some(9),
    companions: &[
        "cudnn_graph",
        "cudnn_ops",
        "cudnn_adv",
        "cudnn_engines_precompiled",
        "cudnn_engines_runtime_compiled",
        "cudnn_engines_tensor_ir",
        "cudnn_heuristic",
    ],
    wheels: ["nvidia-cudnn-cu12==9.*", "nvidia-cudnn-cu13==9.*"],
    conda: "cudnn=9",
    check: |_| Ok(()),
    loaded: OnceLock::new(),
};

pub(crate) static NVTX: Package = Package {
    name: "NVTX",
    stems: ["nvToolsExt", "nvtx3interop"],
    major: Some(1),
    companions: &[],
    wheels: ["nvidia-nvtx-cu12", "nvidia-nvtx==13.*"],
    conda: "cuda-nvtx",
    check: |_| Ok(()),
    loaded: OnceLock::new(),
};

impl Package {
    /// Loads the library for the rest of the process. A failure is remembered too.
    pub(crate) fn load(&self) -> Result<&Library> {
        Ok(&self.found()?.library)
    }

    fn found(&self) -> Result<&Found> {
        let choose = || self.choose(&search_path::places(|name| std::env::var_os(name)), self.check);
        self.loaded.get_or_init(choose).as_ref().map_err(Error::clone)
    }

    /// Looks up a function.
    ///
    /// # Safety
    ///
    /// `F` must be the function's pointer type.
    pub(crate) unsafe fn function<F: Copy>(&'static self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let symbol = unsafe { self.load()?.get::<F>(name) };
        symbol.map(|function| *function).map_err(|_| self.missing(&format!("the one found lacks {name}")))
    }

    /// Loads the library, and gives its path.
    pub(super) fn file(&self) -> Result<String> {
        let path = &self.found()?.path;
        // Only the kernel knows the folder if the loader chose.
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
        let mut mapped = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
        let name = format!("/{}", path.display());
        Ok(mapped
            .find(|mapped| mapped.contains(&name))
            .map_or_else(|| path.display().to_string(), String::from))
    }

    /// The error that says how to install this library.
    pub(crate) fn missing(&self, reason: &str) -> Error {
        let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
        let command =
            self.install_command(cuda_majors()[0], is_set("CONDA_PREFIX") && !is_set("VIRTUAL_ENV"));
        let file = &self.files()[0].0;
        let remedy = format!("run `{command}`, or set WAVEFOLD_CUDA_LIBS to the folder that holds {file}");
        Error::Missing { library: self.name, reason: reason.into(), remedy }
    }

    fn install_command(&self, cuda: u32, is_in_conda: bool) -> String {
        match is_in_conda {
            true => format!("conda install -c conda-forge {} cuda-version={cuda}", self.conda),
            false => format!("python3 -m pip install --upgrade '{}'", self.wheels[usize::from(cuda >= 13)]),
        }
    }

    /// The names that it may have, best first, each with its major version.
    fn files(&self) -> Vec<(String, u32)> {
        let file = |&cuda: &u32| {
            let major = self.major.unwrap_or(cuda);
            (format!("lib{}.so.{major}", self.stems[usize::from(cuda >= 13)]), major)
        };
        let mut files: Vec<_> = cuda_majors().iter().map(file).collect();
        files.dedup();
        files
    }

    /// The first copy that passes `check`. Failing that the first of all, which may still serve some of the GPUs.
    fn choose(&self, places: &[Place], check: impl Fn(&Library) -> Verdict) -> Result<Found> {
        self.search(places, check).or_else(|_| self.search(places, |_| Ok(())))
    }

    fn search(&self, places: &[Place], check: impl Fn(&Library) -> Verdict) -> Result<Found> {
        let (mut first_failure, files) = (None, self.files());
        for place in places {
            for (file, major) in &files {
                let path = match place {
                    Place::LoaderPath => PathBuf::from(file),
                    Place::Folder(folder) if folder.join(file).is_file() => {
                        self.preload_companions(folder, *major);
                        folder.join(file)
                    }
                    Place::Folder(_) => continue,
                };
                match open(&path).and_then(|library| check(&library).map(|()| library)) {
                    Ok(library) => return Ok(Found { library, path }),
                    Err(_) if *place == Place::LoaderPath => {}
                    Err(reason) => _ = first_failure.get_or_insert(reason),
                }
            }
        }
        Err(self.missing(first_failure.as_deref().unwrap_or("it was not found")))
    }

    /// Not every release has every companion, so one that is needed is left for the library to report.
    fn preload_companions(&self, folder: &Path, major: u32) {
        for stem in self.companions {
            // By prefix, since NVRTC's built-ins also carry the minor version.
            for path in search_path::entries(folder, &format!("lib{stem}.so.{major}")) {
                std::mem::forget(open(&path));
            }
        }
    }
}

/// The CUDA releases whose code the driver can run, best first. Compiling needs no driver at all.
fn cuda_majors() -> &'static [u32] {
    match driver::version() {
        Some(..13_000) => &[12],
        _ => &[13, 12],
    }
}

fn open(path: &Path) -> std::result::Result<Library, String> {
    // SAFETY: NVIDIA's libraries have no initialisers with preconditions.
    unsafe { Library::new(path) }.map_err(|error| match std::error::Error::source(&error) {
        Some(cause) => cause.to_string(),
        None => format!("{}: {error}", path.display()),
    })
}

/// Declares a table of a package's functions that return a status, with 0 for success, as methods that return
/// a `Result`. Each signature is checked against cudarc's `sys` module, which must be in scope.
macro_rules! function_table {
    ($table:ident from $package:path; $(fn $name:ident($($argument:ident: $type:ty),* $(,)?);)*) => {
        #[allow(non_snake_case)]
        pub(super) struct $table {
            $($name: unsafe extern "C" fn($($type),*) -> u32,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl $table {
            pub(super) fn get() -> $crate::Result<&'static Self> {
                static TABLE: std::sync::OnceLock<$crate::Result<$table>> = std::sync::OnceLock::new();
                $(let _: unsafe fn($($type),*) -> _ = sys::$name;)*
                // SAFETY: the parameters are those of cudarc's bindings, and the status is a C enum.
                let load = || unsafe { Ok(Self { $($name: $package.function(stringify!($name))?,)* }) };
                TABLE.get_or_init(load).as_ref().map_err($crate::Error::clone)
            }

            $(pub(super) unsafe fn $name(&self, $($argument: $type),*) -> $crate::Result<()> {
                // SAFETY: the caller keeps the C function's contract.
                match unsafe { (self.$name)($($argument),*) } {
                    0 => Ok(()),
                    status => Err($crate::Error::Library { call: stringify!($name), status }),
                }
            })*
        }
    };
}

pub(crate) use function_table;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_absent_library_says_what_to_install() {
        let message = CUDNN.choose(&[], CUDNN.check).unwrap_err().to_string();
        assert!(message.contains(" install ") && message.contains("libcudnn.so.9"), "{message}");
        assert_eq!(
            NVRTC.install_command(12, false),
            "python3 -m pip install --upgrade 'nvidia-cuda-nvrtc-cu12'"
        );
        assert_eq!(
            NVRTC.install_command(13, true),
            "conda install -c conda-forge cuda-nvrtc cuda-version=13"
        );
    }

    /// A folder with a library that answers as an NVRTC 12 does, and knows architectures up to `newest`.
    fn mock_nvrtc(minor: u32, newest: u32) -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        let source = format!(
            "int nvrtcVersion(int* major, int* minor) {{ *major = 12; *minor = {minor}; return 0; }}
             int nvrtcGetNumSupportedArchs(int* count) {{ *count = 2; return 0; }}
             int nvrtcGetSupportedArchs(int* list) {{ list[0] = 80; list[1] = {newest}; return 0; }}"
        );
        std::fs::write(folder.path().join("mock.c"), source).unwrap();
        // Rust links through `cc`, so it is there.
        let mut compiler = std::process::Command::new("cc");
        compiler.args(["-shared", "-fPIC", "-o", "libnvrtc.so.12", "mock.c"]).current_dir(folder.path());
        assert!(compiler.status().unwrap().success());
        folder
    }

    #[test]
    fn the_first_nvrtc_that_can_compile_for_the_gpus_is_chosen() {
        let folders = [mock_nvrtc(0, 90), mock_nvrtc(4, 90), mock_nvrtc(8, 120)];
        let places = folders.each_ref().map(|folder| Place::Folder(folder.path().into()));
        let chosen = |gpus: &[(u32, u32)]| {
            let found = NVRTC.choose(&places, |nvrtc| nvrtc_fitness::check(nvrtc, gpus)).unwrap();
            let position = folders.iter().position(|folder| found.path.starts_with(folder.path()));
            (position.unwrap(), nvrtc_fitness::check(&found.library, gpus).err())
        };
        assert_eq!(chosen(&[(8, 0)]), (0, None));
        assert_eq!(chosen(&[(9, 0)]), (1, None));
        assert_eq!(chosen(&[(12, 0)]), (2, None));
        assert_eq!(chosen(&[(6, 1), (8, 0), (12, 0)]), (2, None));
        let unknown =
            nvrtc_fitness::check(&open(&folders[2].path().join("libnvrtc.so.12")).unwrap(), &[(13, 0)]);
        assert_eq!(unknown.unwrap_err(), "version 12.8 cannot compile for compute capability 13.0");
        assert_eq!(chosen(&[(13, 0)]), (0, Some("version 12.0 is older than 12.1".into())));
    }

    #[test]
    fn a_broken_library_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("libcudnn.so.9");
        std::fs::write(&path, "not a library").unwrap();
        let message =
            CUDNN.choose(&[Place::Folder(folder.path().into())], CUDNN.check).unwrap_err().to_string();
        assert!(message.contains(path.to_str().unwrap()), "{message}");
    }
}
