//! Kernels that are written for one number and that the compiler vectorises: those with integers or f64, and the
//! functions of f32 that are computed in f64. They touch nothing past the end of a row.

use std::array::from_fn;
use std::marker::PhantomData;

use wavefold_ir::{Binary, DType, Op, Reduction, Unary};

use super::element::{Element, Held};
use super::lanes::{Kernel, Level};
use super::{RowKernel, RowWork, periodic};

/// The numbers that are computed together: 64-bit ones fill the widest register.
const GROUP: usize = 8;

/// What sets an integer dtype apart from `i64`, as operands, so that all of them share their kernels.
#[derive(Clone, Copy)]
struct Bits {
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
    fn wrap(self, integer: i64) -> i64 {
        (integer & self.mask ^ self.sign).wrapping_sub(self.sign)
    }

    #[inline(always)]
    fn less(self, a: i64, b: i64) -> bool {
        a ^ self.order < b ^ self.order
    }
}

/// A function of each element. Arguments that it does not take repeat the first.
trait Function {
    type First: Element;
    type Rest: Element;
    type Out: Element;
    const ARITY: usize;

    fn apply(args: (Self::First, Self::Rest, Self::Rest), bits: Bits) -> Self::Out;

    /// The result for arguments that `apply` cannot take. They are rare, so this may be slow.
    #[inline(always)]
    fn exception(_: Self::First, _: Self::Rest) -> Option<Self::Out> {
        None
    }

    /// Whether there is an exception, found without a branch.
    #[inline(always)]
    fn is_exception(_: Self::First, _: Self::Rest) -> bool {
        false
    }
}

/// The kernel of an operation whose last argument has this dtype, if it has one.
pub(super) fn kernel<L: Level>(op: &Op, dtype: DType) -> Option<RowKernel> {
    macro_rules! function {
        ($first:ty, $rest:ty => $out:ty, |$($arg:ident),+; $bits:pat_param| $body:expr $(, $more:item)*) => {
            struct This;
            impl Function for This {
                type First = $first;
                type Rest = $rest;
                type Out = $out;
                const ARITY: usize = [$(stringify!($arg)),+].len();

                #[inline(always)]
                fn apply(($($arg,)+ ..): ($first, $rest, $rest), $bits: Bits) -> $out {
                    $body
                }

                $(#[inline(always)] $more)*
            }
        };
    }
    macro_rules! map {
        ($first:ty => $($function:tt)+) => { map!($first, $first => $($function)+) };
        ($($function:tt)+) => {{
            function!($($function)+);
            L::run::<Map<This>>
        }};
    }
    macro_rules! reduce {
        ($number:ty, $($function:tt)+) => {{
            function!($number, $number => $number, $($function)+);
            L::run::<Reduce<This>>
        }};
    }
    macro_rules! wave {
        ($name:ident) => {
            map!(f32 => f32, |a; _| periodic::$name(a),
                fn is_exception(a: f32, _: f32) -> bool { periodic::is_far(a) },
                fn exception(a: f32, _: f32) -> Option<f32> { periodic::is_far(a).then(|| f64::from(a).$name() as f32) }
            )
        };
    }
    let is_signed_order = dtype != DType::U64;
    Some(match (dtype.held_as(), op) {
        // Only bits are moved, so f64 is an integer here.
        (DType::I64 | DType::F64, Op::Select) => {
            map!(f32, i64 => i64, |mask, yes, no; _| if mask != 0.0 { yes } else { no })
        }

        (DType::I64, Op::Unary(Unary::Neg)) => map!(i64 => i64, |a; bits| bits.wrap(a.wrapping_neg())),
        (DType::I64, Op::Binary(op)) => match op {
            Binary::Add => map!(i64 => i64, |a, b; bits| bits.wrap(a.wrapping_add(b))),
            Binary::Sub => map!(i64 => i64, |a, b; bits| bits.wrap(a.wrapping_sub(b))),
            Binary::Mul => map!(i64 => i64, |a, b; bits| bits.wrap(a.wrapping_mul(b))),
            Binary::Max => map!(i64 => i64, |a, b; bits| if bits.less(a, b) { b } else { a }),
            Binary::Min => map!(i64 => i64, |a, b; bits| if bits.less(a, b) { a } else { b }),
            Binary::Less => map!(i64 => f32, |a, b; bits| truth(bits.less(a, b))),
            Binary::Equal => map!(i64 => f32, |a, b; _| truth(a == b)),
            Binary::And => map!(i64 => i64, |a, b; _| a & b),
            Binary::Or => map!(i64 => i64, |a, b; _| a | b),
            Binary::Xor => map!(i64 => i64, |a, b; _| a ^ b),
            Binary::ShiftLeft => {
                map!(i64 => i64, |a, b; bits| if (b as u64) < 64 { bits.wrap(a << b) } else { 0 })
            }
            Binary::ShiftRight if is_signed_order => map!(i64 => i64, |a, b; _| a >> (b as u64).min(63)),
            Binary::ShiftRight => {
                map!(i64 => i64, |a, b; _| if (b as u64) < 64 { (a as u64 >> b) as i64 } else { 0 })
            }
            Binary::Div if is_signed_order => {
                map!(i64 => i64, |a, b; bits| if b == 0 { 0 } else { bits.wrap(a.wrapping_div(b)) })
            }
            Binary::Fmod if is_signed_order => map!(i64 => i64, |a, b; _| a.checked_rem(b).unwrap_or(0)),
            Binary::Hash => {
                map!(i64 => i64, |a, b; _| Binary::Hash.on(a.into(), b.into(), DType::I64).integer())
            }
            _ => return None,
        },
        (DType::I64, Op::Reduce(Reduction::Sum)) => reduce!(i64, |a, b; bits| bits.wrap(a.wrapping_add(b))),
        (DType::I64, Op::Reduce(Reduction::Max)) => {
            reduce!(i64, |a, b; bits| if bits.less(a, b) { b } else { a })
        }
        (DType::I64, Op::Cast(to)) => match to {
            DType::Bool => map!(i64 => f32, |a; _| truth(a != 0)),
            DType::F32 if is_signed_order => map!(i64 => f32, |a; _| a as f32),
            DType::F64 if is_signed_order => map!(i64 => f64, |a; _| a as f64),
            _ if to.is_integer() => map!(i64 => i64, |a; bits| bits.wrap(a)),
            _ => return None,
        },

        (DType::F64, Op::Unary(Unary::Neg)) => map!(f64 => f64, |a; _| -a),
        (DType::F64, Op::Unary(Unary::Sqrt)) => map!(f64 => f64, |a; _| a.sqrt()),
        (DType::F64, Op::Binary(op)) => match op {
            Binary::Add => map!(f64 => f64, |a, b; _| a + b),
            Binary::Sub => map!(f64 => f64, |a, b; _| a - b),
            Binary::Mul => map!(f64 => f64, |a, b; _| a * b),
            Binary::Div => map!(f64 => f64, |a, b; _| a / b),
            Binary::Less => map!(f64 => f32, |a, b; _| truth(a < b)),
            Binary::Equal => map!(f64 => f32, |a, b; _| truth(a == b)),
            _ => return None,
        },
        (DType::F64, Op::Reduce(Reduction::Sum)) => reduce!(f64, |a, b; _| a + b),
        (DType::F64, Op::Reduce(Reduction::Max)) => {
            reduce!(f64, |a, b; _| if a > b || a.is_nan() { a } else { b })
        }
        (DType::F64, Op::Cast(DType::F32)) => map!(f64 => f32, |a; _| a as f32),

        (DType::F32, Op::Unary(Unary::Sin)) => wave!(sin),
        (DType::F32, Op::Unary(Unary::Cos)) => wave!(cos),
        (DType::F32, Op::Binary(Binary::Fmod)) => map!(f32 => f32, |a, b; _| periodic::fmod(a, b),
            fn is_exception(a: f32, b: f32) -> bool { !periodic::has_short_quotient(a, b) },
            fn exception(a: f32, b: f32) -> Option<f32> { Self::is_exception(a, b).then(|| a % b) }
        ),
        (DType::F32, Op::Cast(to)) => match to {
            DType::Bool => map!(f32 => f32, |a; _| truth(a != 0.0)),
            DType::F32 => map!(f32 => f32, |a; _| a),
            DType::F64 => map!(f32 => f64, |a; _| a.into()),
            DType::F16 | DType::Bf16 | DType::U64 => return None,
            _ => map!(f32 => i64, |a; bits| bits.wrap(a as i64)),
        },
        _ => return None,
    })
}

#[inline(always)]
fn truth(holds: bool) -> f32 {
    if holds { 1.0 } else { 0.0 }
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
        Self { data: work.args[arg].at(row, 0).cast(), repeats: work.steps[arg] == 0 }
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

struct Map<F>(PhantomData<F>);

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
            *out = F::exception(a, b).map_or(*out, Held);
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
struct Reduce<F>(PhantomData<F>);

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
