//! Owned memory, and the raw views through which threads share it.
//!
//! Memory is counted in 32-bit *words*, which have the type `f32`. An f64 or an integer takes two, and is only ever
//! copied as words.

use std::alloc::{Layout, alloc_zeroed};

use wavefold_ir::Arena;
use wavefold_ir::nests::BufferId;

use crate::{Error, Result};

/// The words in a cache line.
pub(crate) const LINE: usize = 16;

/// Zeros, or an error where `vec!` would abort. Fresh pages stay untouched until a thread writes them.
pub fn zeros(elements: usize) -> Result<Vec<f32>> {
    let no_room = || Error::OutOfHostMemory { needed: elements.saturating_mul(size_of::<f32>()) };
    if elements == 0 {
        return Ok(Vec::new());
    }
    let layout = Layout::array::<f32>(elements).map_err(|_| no_room())?;
    // SAFETY: the layout is not empty.
    let data = std::ptr::NonNull::new(unsafe { alloc_zeroed(layout) }).ok_or_else(no_room)?;
    prefer_huge_pages(data.as_ptr().addr(), layout.size());
    // SAFETY: the global allocator gave this layout, and zero bits are an `f32`.
    Ok(unsafe { Vec::from_raw_parts(data.cast().as_ptr(), elements, elements) })
}

/// Asks that memory which is about to be filled come in huge pages. Otherwise the faults of fresh memory can take longer
/// than a whole call. Any addresses will do.
pub fn prefer_huge_pages(address: usize, bytes: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    let (start, end) =
        (address.next_multiple_of(HUGE_PAGE), address.saturating_add(bytes) / HUGE_PAGE * HUGE_PAGE);
    if start < end {
        #[cfg(target_os = "linux")]
        // SAFETY: this advice changes no contents, and failing to follow it does no harm.
        unsafe {
            libc::madvise(std::ptr::without_provenance_mut(start), end - start, libc::MADV_HUGEPAGE)
        };
    }
}

/// Numbers that start on a pair of cache lines, which is what processors fetch.
pub(crate) struct Aligned {
    data: Vec<f32>,
    start: usize,
}

impl Aligned {
    pub fn zeros(elements: usize) -> Result<Self> {
        let mut data = zeros(elements.saturating_add(2 * LINE))?;
        let start = data.as_ptr().align_offset(size_of::<[f32; 2 * LINE]>()).min(2 * LINE);
        data.truncate(start + elements);
        Ok(Self { data, start })
    }

    pub fn get(&self) -> &[f32] {
        &self.data[self.start..]
    }

    pub fn get_mut(&mut self) -> &mut [f32] {
        &mut self.data[self.start..]
    }

    /// Unlike a borrow, this leaves the addresses that were taken earlier valid.
    pub fn address(&mut self, index: usize) -> *mut f32 {
        self.data.as_mut_ptr().wrapping_add(self.start + index)
    }

    pub fn bytes(&self) -> usize {
        size_of_val(self.get())
    }
}

/// Memory that is kept for a later use of the same size, which then neither clears it nor waits for fresh pages.
#[derive(Default)]
pub(crate) struct Spares {
    kept: Vec<Aligned>,
    /// Until this is set, what is given back is freed.
    pub is_keeping: bool,
}

impl Spares {
    /// Memory that holds any numbers.
    pub fn take(&mut self, elements: usize) -> Result<Aligned> {
        match self.kept.iter().rposition(|spare| spare.get().len() == elements) {
            Some(index) => Ok(self.kept.remove(index)),
            None => Aligned::zeros(elements),
        }
    }

    pub fn give_back(&mut self, memory: Aligned) {
        if self.is_keeping {
            self.kept.push(memory);
        }
    }
}

/// Where each buffer lies during one call.
pub(crate) type Memory = Arena<BufferId, Span>;

/// A borrow of a buffer, with no lifetime. It is made anew at the start of each call.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    data: *mut f32,
    length: usize,
}

// SAFETY: it is only an address. Those who write through it keep to tensors of their own.
unsafe impl Send for Span {}
// SAFETY: as above.
unsafe impl Sync for Span {}

impl Span {
    pub const EMPTY: Self = Self::reading(&[]);

    /// For a buffer that no nest writes.
    pub const fn reading(data: &[f32]) -> Self {
        Self { data: data.as_ptr().cast_mut(), length: data.len() }
    }

    pub fn writing(data: &mut [f32]) -> Self {
        Self { data: data.as_mut_ptr(), length: data.len() }
    }

    pub fn part(self, start: usize, length: usize) -> Self {
        Self { data: self.tensors(start as i64, 0, 1, length), length }
    }

    /// The address of the first of `count` tensors of `length` words, all of which must lie inside.
    #[inline]
    pub fn tensors(self, start: i64, stride: i64, count: usize, length: usize) -> *mut f32 {
        self.spanning(start, [stride * (count as i64 - 1)], length)
    }

    /// The same for the tensors of a box, given how far the last lies from the first along each of its sides.
    #[inline]
    pub fn spanning<const N: usize>(self, start: i64, sides: [i64; N], length: usize) -> *mut f32 {
        let (lowest, highest) =
            sides.iter().fold((start, start), |(low, high), &side| (low + side.min(0), high + side.max(0)));
        assert!(
            lowest >= 0 && highest as usize + length <= self.length,
            "bug in wavefold: an access leaves its buffer"
        );
        self.data.wrapping_offset(start as isize)
    }
}

/// The tensors of consecutive points, each some rows of words.
#[derive(Clone, Copy)]
pub(crate) struct View {
    pub data: *mut f32,
    /// The distance between points; 0 if they share one tensor.
    pub point: isize,
    /// The distance between rows.
    pub row: usize,
    pub rows: usize,
    pub width: usize,
}

impl View {
    /// The start of a row. Rows repeat, which is how a tensor with fewer of them broadcasts.
    #[inline(always)]
    pub fn at(&self, point: usize, row: usize) -> *mut f32 {
        let row = if row < self.rows { row } else { row % self.rows.max(1) };
        self.data.wrapping_offset(point as isize * self.point).wrapping_add(row * self.row)
    }

    /// # Safety
    /// The view must be valid at this point, and nothing may write the row while the result is in use.
    #[inline(always)]
    pub unsafe fn words<'a>(&self, point: usize, row: usize) -> &'a [f32] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.at(point, row), self.width) }
    }
}
