//! Finding and loading NVRTC, cuBLAS, cuDNN and NVTX, each once and only when needed.
//!
//! Functions are taken from the library found here rather than called through cudarc, which tries an
//! unversioned name such as `libnvrtc.so` first: any toolkit on the loader's path would then win over the
//! library chosen. cudarc also panics on a missing function.

use std::sync::OnceLock;

use libloading::Library;

use super::driver;
use super::search_path::{self, Place};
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
    loaded: OnceLock<Result<Library>>,
}

pub(crate) static NVRTC: Package = Package {
    name: "NVRTC",
    stems: ["nvrtc"; 2],
    major: None,
    companions: &["nvrtc-builtins"],
    wheels: ["nvidia-cuda-nvrtc-cu12", "nvidia-cuda-nvrtc==13.*"],
    conda: "cuda-nvrtc",
    loaded: OnceLock::new(),
};

pub(crate) static CUBLAS: Package = Package {
    name: "cuBLAS",
    stems: ["cublas"; 2],
    major: None,
    companions: &["cublasLt"],
    wheels: ["nvidia-cublas-cu12", "nvidia-cublas==13.*"],
    conda: "libcublas",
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
    loaded: OnceLock::new(),
};

pub(crate) static NVTX: Package = Package {
    name: "NVTX",
    stems: ["nvToolsExt", "nvtx3interop"],
    major: Some(1),
    companions: &[],
    wheels: ["nvidia-nvtx-cu12", "nvidia-nvtx==13.*"],
    conda: "cuda-nvtx",
    loaded: OnceLock::new(),
};

impl Package {
    /// Loads the library for the rest of the process. A failure is remembered too.
    pub(crate) fn load(&self) -> Result<&Library> {
        let search = || self.search(&search_path::places(|name| std::env::var_os(name)));
        self.loaded.get_or_init(search).as_ref().map_err(Error::clone)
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

    /// The path of the library that [`load`](Self::load) has found. Only the kernel knows it if the loader chose.
    pub(super) fn loaded_file(&self) -> String {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
        let mut paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
        let is_own = |path: &&str| self.stems.iter().any(|stem| path.contains(&format!("/lib{stem}.so")));
        paths.find(is_own).unwrap_or("loaded").into()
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
            false => format!("python3 -m pip install '{}'", self.wheels[usize::from(cuda >= 13)]),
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

    fn search(&self, places: &[Place]) -> Result<Library> {
        let (mut first_failure, files) = (None, self.files());
        for place in places {
            for (file, major) in &files {
                let Place::Folder(folder) = place else {
                    match open(file.as_ref()) {
                        Ok(library) => return Ok(library),
                        Err(_) => continue,
                    }
                };
                let path = folder.join(file);
                if path.is_file() {
                    self.preload_companions(folder, *major);
                    match open(&path) {
                        Ok(library) => return Ok(library),
                        Err(reason) => _ = first_failure.get_or_insert(reason),
                    }
                }
            }
        }
        Err(self.missing(first_failure.as_deref().unwrap_or("it was not found")))
    }

    /// Not every release has every companion, so one that is needed is left for the library to report.
    fn preload_companions(&self, folder: &std::path::Path, major: u32) {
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

fn open(path: &std::path::Path) -> std::result::Result<Library, String> {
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
        let message = CUDNN.search(&[]).unwrap_err().to_string();
        assert!(message.contains(" install ") && message.contains("libcudnn.so.9"), "{message}");
        assert_eq!(NVRTC.install_command(12, false), "python3 -m pip install 'nvidia-cuda-nvrtc-cu12'");
        assert_eq!(
            NVRTC.install_command(13, true),
            "conda install -c conda-forge cuda-nvrtc cuda-version=13"
        );
    }

    #[test]
    fn a_broken_library_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("libcudnn.so.9");
        std::fs::write(&path, "not a library").unwrap();
        let message = CUDNN.search(&[Place::Folder(folder.path().into())]).unwrap_err().to_string();
        assert!(message.contains(path.to_str().unwrap()), "{message}");
    }
}
