//! C's pointers as references. Each refuses NULL by the name of its argument.

use std::ffi::{CStr, c_char};

use wavefold::internal::bad_argument;
use wavefold::{Error, Result};

use crate::status::{Status, guarded};

fn null(name: &str) -> Error {
    bad_argument(format!("`{name}` is NULL"))
}

/// Unless it is NULL, `pointer` must be valid to read for `'a`.
pub(crate) unsafe fn reference<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_ref() }.ok_or_else(|| null(name))
}

/// Unless it is NULL, `pointer` must be valid, and not used otherwise, for `'a`.
pub(crate) unsafe fn exclusive<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_mut() }.ok_or_else(|| null(name))
}

/// Unless it is NULL, `pointer` must be valid to write.
pub(crate) unsafe fn store<T>(pointer: *mut T, name: &str, value: T) -> Result<()> {
    check_items(pointer, 1, name)?;
    // SAFETY: the caller's promise.
    unsafe { pointer.write(value) };
    Ok(())
}

/// Unless it is NULL, `start` must be valid to read `count` items from for `'a`.
pub(crate) unsafe fn slice<'a, T>(start: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    check_items(start, count, name)?;
    // SAFETY: the caller's promise, and that check.
    Ok(if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, count) } })
}

/// The same to write, for numbers. They become zeros, since C may not have initialised them.
pub(crate) unsafe fn zeroed_slice<'a, T>(start: *mut T, count: usize, name: &str) -> Result<&'a mut [T]> {
    check_items(start, count, name)?;
    if count == 0 {
        return Ok(&mut []);
    }
    // SAFETY: the caller's promise, and that check.
    Ok(unsafe {
        start.write_bytes(0, count);
        std::slice::from_raw_parts_mut(start, count)
    })
}

fn check_items<T>(start: *const T, count: usize, name: &str) -> Result<()> {
    if count > 0 && start.is_null() {
        return Err(null(name));
    }
    if count > 0 && !start.is_aligned() {
        return Err(bad_argument(format!("`{name}` is not aligned to {} bytes", align_of::<T>())));
    }
    if count > isize::MAX as usize / size_of::<T>() {
        return Err(bad_argument(format!("`{name}` is said to be larger than any memory")));
    }
    Ok(())
}

/// Unless it is NULL, `start` must be text that ends in a zero byte and lasts for `'a`.
pub(crate) unsafe fn optional_text<'a>(start: *const c_char, name: &str) -> Result<Option<&'a str>> {
    // SAFETY: the caller's promise.
    let text = (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) }.to_str());
    text.transpose().map_err(|_| bad_argument(format!("`{name}` is not UTF-8")))
}

/// The same for text that must be there.
pub(crate) unsafe fn text<'a>(start: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    unsafe { optional_text(start, name) }?.ok_or_else(|| null(name))
}

/// The body of a function that hands out a new object through `result`, or NULL if it fails.
///
/// Unless it is NULL, `result` must be valid to write.
pub(crate) unsafe fn create<T>(result: *mut *mut T, name: &str, make: impl FnOnce() -> Result<T>) -> Status {
    // SAFETY: the caller's promise.
    let set = |object| unsafe { store(result, name, object) };
    guarded(|| {
        set(std::ptr::null_mut())?;
        set(Box::into_raw(Box::new(make()?)))
    })
}

/// Unless it is NULL, `object` must be from [`create`], and is used no more.
pub(crate) unsafe fn destroy<T>(object: *mut T) {
    guarded(|| {
        // SAFETY: the caller's promise.
        drop((!object.is_null()).then(|| unsafe { Box::from_raw(object) }));
        Ok(())
    });
}
