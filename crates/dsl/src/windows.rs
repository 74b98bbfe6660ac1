//! The access operators that cut a list into lists, put them together again, or look past its ends.

use wavefold_ir::program::Rule;
use wavefold_ir::{Affine, Extent};

use crate::list::List;
use crate::value::{Value, copy};
use crate::views::reindex;

impl<T: Value> List<T> {
    /// Every run of `size` consecutive elements. Follow it with [`step_by`](Self::step_by) for a stride.
    #[track_caller]
    pub fn windows(self, size: usize) -> List<Self> {
        self.dilated_windows(size, 1)
    }

    /// Like [`windows`](Self::windows), with elements `dilation` apart: `result[i][j]` is `self[i + j * dilation]`.
    #[track_caller]
    pub fn dilated_windows(self, size: usize, dilation: usize) -> List<Self> {
        List(reindex("windows", &self, |viewer| {
            let dilation = viewer.number("dilation", dilation, 1)?;
            let reach = (viewer.number("size", size, 1)? - 1) * dilation;
            let count = viewer.extent(Affine::from(viewer.length(0)) - reach, 1);
            Ok((vec![count, Extent::Fixed(size)], vec![Affine::axis(0) + Affine::axis(1) * dilation]))
        }))
    }

    /// For each element, the window that starts `size / 2` before it, moved inwards where it would cross an end.
    /// The list must have at least `size` elements.
    #[track_caller]
    pub fn shifted_windows(self, size: usize) -> List<Self> {
        let whole = reindex("shifted_windows", &self, |viewer| {
            viewer.number("size", size, 1)?;
            viewer.require(Rule::AtLeast(size))?;
            Ok((vec![viewer.length(0)], Affine::identity(1)))
        });
        let windows = whole.windows(size);
        let (first, last) = (copy(&windows).first(), copy(&windows).last());
        windows.pad(size / 2, 0, first).pad(0, size.saturating_sub(1) / 2, last).cut_like(&self)
    }

    /// The list with `before` copies of `fill` in front and `after` behind.
    #[track_caller]
    pub fn pad(self, before: usize, after: usize, fill: T) -> Self {
        let list = if before > 0 { Self::repeat(copy(&fill), before).join(self) } else { self };
        if after > 0 { list.join(Self::repeat(fill, after)) } else { list }
    }

    /// A list of the same length whose element `i` is `self[i - by]`, or `fill` where there is none.
    #[track_caller]
    pub fn shift(self, by: isize, fill: T) -> Self {
        let (list, distance) = (copy(&self), by.unsigned_abs());
        let shifted =
            if by < 0 { list.pad(0, distance, fill).slice(distance..) } else { list.pad(distance, 0, fill) };
        shifted.cut_like(&self)
    }

    /// The list cut into runs of `size` elements. Its length must be a multiple of that.
    #[track_caller]
    pub fn chunks(self, size: usize) -> List<Self> {
        self.cut("chunks", size)
    }

    /// The list dealt into `count` lists: `result[p][j]` is `self[j * count + p]`.
    /// Its length must be a multiple of `count`.
    #[track_caller]
    pub fn deinterleave(self, count: usize) -> List<Self> {
        self.cut("deinterleave", count).transpose()
    }

    #[track_caller]
    fn cut(self, operator: &str, size: usize) -> List<Self> {
        List(reindex(operator, &self, |viewer| {
            let stride = viewer.number("size", size, 1)?;
            viewer.require(Rule::MultipleOf(size))?;
            let count = viewer.extent(viewer.length(0).into(), stride);
            Ok((vec![count, Extent::Fixed(size)], vec![Affine::axis(0) * stride + Affine::axis(1)]))
        }))
    }

    /// The start of this list, with the length of another that is known to be no longer.
    #[track_caller]
    pub(crate) fn cut_like<U: Value>(self, other: &List<U>) -> Self {
        let length = other.extent();
        reindex("slice", &self, |_| Ok((vec![length], Affine::identity(1))))
    }
}

impl<T: Value> List<List<T>> {
    /// The inner lists, one after another.
    #[track_caller]
    pub fn flatten(self) -> List<T> {
        reindex("flatten", &self.0, |viewer| {
            let (outer, inner) = (viewer.length(0), viewer.length(1));
            let program = &mut viewer.recorder.program;
            let (formulas, names) = (&mut program.formulas, &mut program.sizes);
            // A list that was cut gets its own length back, and so can be zipped with the original.
            let was_cut = program.requirements.iter().find_map(|requirement| {
                let (whole, Rule::MultipleOf(size)) = (Extent::Named(requirement.size), requirement.rule)
                else {
                    return None;
                };
                let levels = [formulas.quotient(names, whole.into(), size as i64), Extent::Fixed(size)];
                ([outer, inner] == levels || [inner, outer] == levels).then_some(whole)
            });
            let length = was_cut.unwrap_or_else(|| formulas.product(names, outer, inner));
            Ok((vec![length], <[_; 2]>::from(Affine::axis(0).divided(inner)).into()))
        })
    }

    /// The first element of each inner list, then the second of each, and so on. It undoes
    /// [`deinterleave`](List::deinterleave).
    #[track_caller]
    pub fn interleave(self) -> List<T> {
        self.transpose().flatten()
    }
}
