//! What a kernel over some rows is given.

use wavefold_ir::DType;

use super::lanes::Level;

/// The start of some rows, and the distance between them.
#[derive(Clone, Copy)]
pub(crate) struct Rows {
    pub data: *mut f32,
    pub stride: isize,
}

impl Rows {
    pub const NONE: Self = Self { data: std::ptr::null_mut(), stride: 0 };

    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> *mut f32 {
        self.data.wrapping_offset(row as isize * self.stride).wrapping_add(column)
    }
}

/// Rows that are evenly spaced, or else each at an address of its own.
#[derive(Clone, Copy)]
pub(crate) struct Listed {
    rows: Rows,
    /// If `rows` hold addresses, what is added to each.
    column: Option<usize>,
}

impl Listed {
    #[inline(always)]
    pub fn new(rows: Rows, holds_addresses: bool, column: usize) -> Self {
        match holds_addresses {
            true => Self { rows, column: Some(column) },
            false => Self { rows: Rows { data: rows.at(0, column), ..rows }, column: None },
        }
    }

    /// # Safety
    /// If it holds addresses, it must have one for this row.
    #[inline(always)]
    pub unsafe fn at(self, row: usize) -> *mut f32 {
        let start = self.rows.at(row, 0);
        match self.column {
            // SAFETY: the caller's promise.
            Some(column) => unsafe { start.cast::<*mut f32>().read_unaligned() }.wrapping_add(column),
            None => start,
        }
    }
}

impl From<Rows> for Listed {
    fn from(rows: Rows) -> Self {
        Self { rows, column: None }
    }
}

/// Needs every row that is named to be valid. Only an argument that is `out` itself may overlap it. A kernel stores its
/// rows in order, so one that is given a width rounded up to whole vectors may spill from each into the next.
pub(crate) type RowKernel = unsafe fn(&RowWork);

pub(crate) struct RowWork {
    /// Those that a kernel does not take repeat the first.
    pub args: [Rows; 3],
    /// Whether an argument has one number for each row.
    pub repeats: [bool; 3],
    pub out: Rows,
    pub count: usize,
    /// The numbers in a row of the arguments.
    pub width: usize,
    /// For a kernel on integers, the dtype that it works in or casts to.
    pub dtype: DType,
}

impl RowWork {
    /// Makes all rows of an elementwise kernel one, if those of the result lie end to end, and each argument's do too or
    /// are one number. `words` has the size of a number in each argument, and then in the result.
    #[inline(always)]
    pub fn join_rows(&mut self, words: [u8; 4]) -> bool {
        let row = |at: usize| (self.width * usize::from(words[at])) as isize;
        let continues = |at: usize| self.args[at].stride == if self.repeats[at] { 0 } else { row(at) };
        let can_join = self.out.stride == row(3) && (0..self.args.len()).all(continues);
        if can_join {
            (self.count, self.width) = (1, self.count * self.width);
        }
        can_join
    }
}

/// One row of an argument of f32.
#[derive(Clone, Copy)]
pub(super) struct Row<V> {
    data: *const f32,
    /// Its one number, if that repeats.
    number: Option<V>,
}

impl<V: Level> Row<V> {
    /// # Safety
    /// The first number must be readable.
    #[inline(always)]
    pub unsafe fn new(data: *const f32, repeats: bool) -> Self {
        // SAFETY: the caller's promise.
        Self { data, number: if repeats { Some(V::splat(unsafe { *data })) } else { None } }
    }

    /// # Safety
    /// The row must have a whole vector from this column on.
    #[inline(always)]
    pub unsafe fn vector(&self, column: usize) -> V {
        match self.number {
            Some(number) => number,
            // SAFETY: the caller's promise.
            None => unsafe { V::load(self.data.add(column)) },
        }
    }

    /// The same for fewer numbers. The other lanes are arbitrary.
    #[inline(always)]
    pub unsafe fn part(&self, column: usize, count: usize) -> V {
        match self.number {
            Some(number) => number,
            // SAFETY: the caller's promise.
            None => unsafe { V::load_first(self.data.add(column), count) },
        }
    }
}
