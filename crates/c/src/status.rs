//! Errors and panics, as a status and a message.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use wavefold::{Error, Result};

/// How a function ended. After anything but `WAVEFOLD_STATUS_OK`, `wavefold_last_error` says why.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// It worked.
    Ok = 0,
    /// A pointer, a name or an option makes no sense.
    Argument = 1,
    /// The tensors are not those that the model takes, or hold an index that is out of range.
    Input = 2,
    /// The model's file cannot be read or understood.
    File = 3,
    /// A GPU or one of its libraries is missing, or failed.
    Device = 4,
    /// There is no room for the model or the call.
    OutOfMemory = 5,
    /// A bug in wavefold. Free the model or the stream, and use it no more.
    Bug = 6,
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// The message of the last failure on this thread, or empty text. It lasts until the next failure on this thread.
#[unsafe(no_mangle)]
pub extern "C" fn wavefold_last_error() -> *const c_char {
    LAST_ERROR.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Runs the body of an exported function, and lets no panic out. Unless that fails, this allocates nothing.
pub(crate) fn guarded(body: impl FnOnce() -> Result<()>) -> Status {
    let (status, message) = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return Status::Ok,
        Ok(Err(error)) => (status_of(&error), error.to_string()),
        Err(panic) => (Status::Bug, format!("a bug in wavefold: {}", text_of(&*panic))),
    };
    // A thread that is ending may have dropped its message already.
    _ = LAST_ERROR.try_with(|last| last.replace(c_string(&message)));
    status
}

/// A zero byte, which a file's names can hold, is spelled out.
pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

fn status_of(error: &Error) -> Status {
    match error {
        Error::Input { .. } => Status::Input,
        Error::File { .. } | Error::Weights { .. } => Status::File,
        Error::Device { .. } => Status::Device,
        Error::OutOfMemory { .. } => Status::OutOfMemory,
        _ => Status::Argument,
    }
}

fn text_of(panic: &(dyn Any + Send)) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("it gave no message")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        assert_eq!(guarded(|| panic!("lost {} rows", std::hint::black_box(3))), Status::Bug);
        assert_eq!(LAST_ERROR.take().to_str(), Ok("a bug in wavefold: lost 3 rows"));
    }
}
