//! The loops around a function of single numbers, in a form that the compiler vectorises. They touch nothing past the
//! end of a row.

use std::array::from_fn;
use std::marker::PhantomData;

use wavefold_ir::DType;

use super::RowWork;
use super::element::{Element, Held};
use super::lanes::{Kernel, Level};

/// The numbers that are computed together: 64-bit ones fill the widest register.
const GROUP: usize = 8;

/// What sets an integer dtype apart from `i64`, as operands, so that all of them share their kernels.
#[derive(Clone, Copy)]
pub(super) struct Bits {
    mask: i64,
    sign: i64,
    /// Flipping this bit puts the numbers in the order of signed ones.
    order: i64,
}

impl Bits {
    #[inline(always)]
    fn of(dtype: DType) -> Self {
        let bits = 8 * dtype.bytes();
        Self {
            mask: (u64::MAX >> (64 - bits)) as i64,
            sign: i64::from(dtype.is_signed()) << (bits - 1),
            order: if dtype == DType::U64 { i64::MIN } else { 0 },
        }
    }

    #[inline(always)]
    pub fn wrap(self, integer: i64) -> i64 {
        (integer & self.mask ^ self.sign).wrapping_sub(self.sign)
    }

    #[inline(always)]
    pub fn less(self, a: i64, b: i64) -> bool {
        a ^ self.order < b ^ self.order
    }
}

/// A function of each element. It ignores the arguments past its arity.
pub(super) trait Function {
    type First: Element;
    type Rest: Element;
    type Out: Element;
    const ARITY: usize;

    fn apply(args: (Self::First, Self::Rest, Self::Rest), bits: Bits) -> Self::Out;

    /// Whether `apply` cannot take these arguments. It is found without a branch.
    #[inline(always)]
    fn is_exception(_: Self::First, _: Self::Rest) -> bool {
        false
    }

    /// The result for those. They are rare, so it may be slow.
    fn exception(_: Self::First, _: Self::Rest) -> Self::Out {
        unreachable!("it has no exceptions")
    }
}

/// One row of an argument.
#[derive(Clone, Copy)]
struct Row<T: Copy> {
    data: *const Held<T>,
    repeats: bool,
}

impl<T: Element> Row<T> {
    #[inline(always)]
    fn new(work: &RowWork, arg: usize, row: usize) -> Self {
        Self { data: work.args[arg].at(row, 0).cast(), repeats: work.repeats[arg] }
    }

    /// # Safety
    /// The row must have these columns, unless its one number repeats.
    #[inline(always)]
    unsafe fn get<const N: usize>(self, column: usize) -> [T; N] {
        // SAFETY: the caller's promise.
        unsafe {
            match self.repeats {
                true => [(*self.data).0; N],
                false => self.data.add(column).cast::<[T; N]>().read_unaligned(),
            }
        }
    }
}

pub(super) struct Map<F>(PhantomData<F>);

impl<F: Function> Map<F> {
    /// Computes `N` columns of a row.
    #[inline(always)]
    unsafe fn columns<const N: usize>(
        (a, [b, c]): (Row<F::First>, [Row<F::Rest>; 2]),
        out: *mut Held<F::Out>,
        column: usize,
        bits: Bits,
    ) {
        let unused = [F::Rest::default(); N];
        // SAFETY: the caller's rows have these columns.
        unsafe {
            let a = a.get::<N>(column);
            let b = if F::ARITY > 1 { b.get(column) } else { unused };
            let c = if F::ARITY > 2 { c.get(column) } else { unused };
            let (mut results, mut has_exception) = ([F::Out::default(); N], false);
            for at in 0..N {
                results[at] = F::apply((a[at], b[at], c[at]), bits);
                has_exception |= F::is_exception(a[at], b[at]);
            }
            out.add(column).cast::<[F::Out; N]>().write_unaligned(results);
            if has_exception {
                Self::exceptions(&a, &b, std::slice::from_raw_parts_mut(out.add(column), N));
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn exceptions(a: &[F::First], b: &[F::Rest], out: &mut [Held<F::Out>]) {
        for ((&a, &b), out) in a.iter().zip(b).zip(out) {
            if F::is_exception(a, b) {
                *out = Held(F::exception(a, b));
            }
        }
    }
}

impl<F: Function> Kernel for Map<F> {
    type Work = RowWork;

    #[inline(always)]
    unsafe fn run<V: Level>(work: &RowWork) {
        let (bits, width) = (Bits::of(work.dtype), work.width);
        for row in 0..work.count {
            let args = (Row::new(work, 0, row), [Row::new(work, 1, row), Row::new(work, 2, row)]);
            let (out, whole) = (work.out.at(row, 0).cast(), width - width % GROUP);
            // SAFETY: it keeps to the caller's rows.
            unsafe {
                for group in 0..width / GROUP {
                    Self::columns::<GROUP>(args, out, group * GROUP, bits);
                }
                for rest in 0..width % GROUP {
                    Self::columns::<1>(args, out, whole + rest, bits);
                }
            }
        }
    }
}

/// Combines the numbers of each row, of which there is at least one.
pub(super) struct Reduce<F>(PhantomData<F>);

impl<T: Element, F: Function<First = T, Rest = T, Out = T>> Kernel for Reduce<F> {
    type Work = RowWork;

    #[inline(always)]
    unsafe fn run<V: Level>(work: &RowWork) {
        let bits = Bits::of(work.dtype);
        for row in 0..work.count {
            // SAFETY: one of the caller's rows.
            let numbers =
                unsafe { std::slice::from_raw_parts(work.args[0].at(row, 0).cast::<Held<T>>(), work.width) };
            let (mut total, rest) = match numbers.as_chunks::<GROUP>() {
                ([first, groups @ ..], rest) => {
                    let mut totals: [T; GROUP] = from_fn(|at| first[at].0);
                    for group in groups {
                        for at in 0..GROUP {
                            totals[at] = F::apply((totals[at], group[at].0, T::default()), bits);
                        }
                    }
                    (totals[1..].iter().fold(totals[0], |a, &b| F::apply((a, b, b), bits)), rest)
                }
                ([], rest) => (rest[0].0, &rest[1..]),
            };
            for &Held(number) in rest {
                total = F::apply((total, number, number), bits);
            }
            // SAFETY: the row's result.
            unsafe { *work.out.at(row, 0).cast() = Held(total) };
        }
    }
}
