//! Compiling CUDA C++ to machine code, which needs no GPU.

use std::ffi::{CString, c_char, c_int};

use cudarc::nvrtc::sys::{self, nvrtcProgram};

use super::libraries::{NVRTC, function_table};
use super::{Raw, nvrtc_fitness};
use crate::{Error, Result};

function_table! {
    Api from NVRTC;
    fn nvrtcVersion(major: *mut c_int, minor: *mut c_int);
    fn nvrtcCreateProgram(
        program: *mut nvrtcProgram, source: *const c_char, name: *const c_char,
        header_count: c_int, headers: *const *const c_char, header_names: *const *const c_char,
    );
    fn nvrtcDestroyProgram(program: *mut nvrtcProgram);
    fn nvrtcCompileProgram(program: nvrtcProgram, option_count: c_int, options: *const *const c_char);
    fn nvrtcGetProgramLogSize(program: nvrtcProgram, bytes: *mut usize);
    fn nvrtcGetProgramLog(program: nvrtcProgram, log: *mut c_char);
    fn nvrtcGetCUBINSize(program: nvrtcProgram, bytes: *mut usize);
    fn nvrtcGetCUBIN(program: nvrtcProgram, cubin: *mut c_char);
    fn nvrtcGetPTXSize(program: nvrtcProgram, bytes: *mut usize);
    fn nvrtcGetPTX(program: nvrtcProgram, ptx: *mut c_char);
}

/// Some compiled kernels.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Compiled {
    /// A CUBIN or PTX, for [`Gpu::load`](super::Gpu::load).
    pub code: Vec<u8>,
    /// Warnings, and the assembler's report of each kernel's registers and spills.
    pub log: String,
}

/// Compiles C++17 without fast-math, which may include no file but itself. A real architecture, such as `sm_90a`, gives machine code.
/// A virtual one, such as `compute_80`, gives PTX, which the driver can assemble for any later GPU.
pub fn compile(source: &str, arch: &str) -> Result<Compiled> {
    let is_virtual = arch.starts_with("compute_");
    if !is_virtual && !arch.starts_with("sm_") {
        return Err(Error::InvalidArgument(format!("{arch:?} is not an architecture such as sm_90a")));
    }
    let options =
        options(arch, version()?).iter().map(|option| c_string(option)).collect::<Result<Vec<_>>>()?;
    let program = Program::new(source)?;
    let outcome = program.compile(&options);
    let log = program.log()?;
    match outcome {
        Ok(()) if is_virtual => {
            Ok(Compiled { code: program.read(Api::nvrtcGetPTXSize, Api::nvrtcGetPTX)?, log })
        }
        Ok(()) => Ok(Compiled { code: program.read(Api::nvrtcGetCUBINSize, Api::nvrtcGetCUBIN)?, log }),
        Err(error) if log.is_empty() => Err(error),
        Err(_) => Err(Error::Compile { log }),
    }
}

/// Fails, saying what to install, unless NVRTC can compile for GPUs of these compute capabilities.
pub fn check_compiles_for(capabilities: &[(u32, u32)]) -> Result<()> {
    nvrtc_fitness::check(NVRTC.load()?, capabilities).map_err(|reason| NVRTC.missing(&reason))
}

/// The bytes of registers that `kernel` stores to local memory, or `None` if `log` does not report on it.
pub fn spilled_bytes(log: &str, kernel: &str) -> Option<usize> {
    let is_heading = |line: &str| {
        line.split_once("Function properties for ").is_some_and(|(_, name)| name.trim() == kernel)
    };
    let report = log.lines().skip_while(|line| !is_heading(line)).nth(1)?;
    let (before, _) = report.split_once(" bytes spill stores")?;
    before.split_whitespace().next_back()?.parse().ok()
}

/// NVRTC's major and minor version.
pub(super) fn version() -> Result<(i32, i32)> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: both pointers are to live integers.
    unsafe { Api::get()?.nvrtcVersion(&mut major, &mut minor) }?;
    Ok((major, minor))
}

pub(super) fn options(arch: &str, version: (i32, i32)) -> Vec<String> {
    let mut options =
        vec![format!("--gpu-architecture={arch}"), "--std=c++17".into(), "--ptxas-options=-v".into()];
    // A hit in the cache that NVRTC has had since 12.9 skips the assembler, and with it the report.
    if version >= (12, 9) {
        options.push("--no-cache".into());
    }
    options
}

fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::InvalidArgument("NVRTC's input cannot contain a NUL".into()))
}

struct Program {
    api: &'static Api,
    raw: nvrtcProgram,
}

impl Program {
    fn new(source: &str) -> Result<Self> {
        let (api, source) = (Api::get()?, c_string(source)?);
        // The source is also the one header, so that it can include itself.
        let (text, name) = (source.as_ptr(), c"kernel.cu".as_ptr());
        // SAFETY: both strings end in a NUL and are copied.
        let raw = Raw::create(|out| unsafe { api.nvrtcCreateProgram(out, text, name, 1, &text, &name) })?;
        Ok(Self { api, raw: raw.get() })
    }

    fn compile(&self, options: &[CString]) -> Result<()> {
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        // SAFETY: the program is alive, and the options outlive the call.
        unsafe { self.api.nvrtcCompileProgram(self.raw, pointers.len() as c_int, pointers.as_ptr()) }
    }

    fn log(&self) -> Result<String> {
        let log = self.read(Api::nvrtcGetProgramLogSize, Api::nvrtcGetProgramLog)?;
        Ok(String::from_utf8_lossy(&log).replace('\0', ""))
    }

    /// One of the program's results, by NVRTC's pair of functions for it.
    fn read(
        &self,
        size: unsafe fn(&Api, nvrtcProgram, *mut usize) -> Result<()>,
        copy: unsafe fn(&Api, nvrtcProgram, *mut c_char) -> Result<()>,
    ) -> Result<Vec<u8>> {
        let mut bytes = 0;
        // SAFETY: the program is alive.
        unsafe { size(self.api, self.raw, &mut bytes) }?;
        let mut result = vec![0u8; bytes.max(1)];
        // SAFETY: the buffer has the size that NVRTC asked for.
        unsafe { copy(self.api, self.raw, result.as_mut_ptr().cast()) }?;
        Ok(result)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: this was the program's only owner.
        _ = unsafe { self.api.nvrtcDestroyProgram(&mut self.raw) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spills_are_read_for_the_kernel_with_exactly_that_name() {
        let log = "ptxas info    : Function properties for step_2\n\
                   ptxas         .     24 bytes stack frame, 16 bytes spill stores, 32 bytes spill loads\n\
                   ptxas info    : Function properties for step\n\
                   ptxas         .     0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads\n";
        assert_eq!(spilled_bytes(log, "step_2"), Some(16));
        assert_eq!(spilled_bytes(log, "step"), Some(0));
        assert_eq!(spilled_bytes(log, "ste"), None);
    }
}
