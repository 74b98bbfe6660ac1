//! The access operators: lists seen through an index map, so that nothing is copied.

use std::ops::{Bound, RangeBounds};

use wavefold_ir::program::{Label, Program, Requirement, Rule, Statement, ValueId, View};
use wavefold_ir::{Affine, Extent};

use crate::limits::MAX_VIEW_NUMBER;
use crate::list::List;
use crate::recorder::{Checked, Handle, Recorder, record, refuse};
use crate::value::{Dense, Value, arranged_like, handles, paired};

/// The outer levels of a view, and the index into each outer level of what it views.
pub(crate) type IndexMap = (Vec<Extent>, Vec<Affine>);

/// What an access operator has to work with.
pub(crate) struct Viewer<'a> {
    pub recorder: &'a mut Recorder,
    operator: &'a str,
    /// The first list of the value; all have the same outer levels.
    list: ValueId,
}

impl<T: Value> List<T> {
    /// One element of a list whose length is fixed.
    #[track_caller]
    pub fn at(self, index: usize) -> T {
        reindex("at", &self.0, |viewer| match viewer.length(0) {
            Extent::Fixed(length) if index < length => Ok((Vec::new(), vec![(index as i64).into()])),
            _ => viewer.refuse(
                format!("`at({index})` needs a list whose fixed length is above {index}"),
                "count from 0; in a list of run-time length, use `first`, `last`, `slice` or `get`",
            ),
        })
    }

    /// The first element. The list must not be empty.
    #[track_caller]
    pub fn first(self) -> T {
        reindex("first", &self.0, |viewer| {
            viewer.require(Rule::AtLeast(1)).map(|()| (Vec::new(), vec![0.into()]))
        })
    }

    /// The last element. The list must not be empty.
    #[track_caller]
    pub fn last(self) -> T {
        reindex("last", &self.0, |viewer| {
            viewer.require(Rule::AtLeast(1))?;
            Ok((Vec::new(), vec![Affine::from(viewer.length(0)) - 1]))
        })
    }

    /// The elements from last to first.
    #[track_caller]
    pub fn reverse(self) -> Self {
        reindex("reverse", &self, |viewer| {
            Ok((vec![viewer.length(0)], vec![Affine::from(viewer.length(0)) - 1 - Affine::axis(0)]))
        })
    }

    /// Some consecutive elements, such as `2..5` or `1..`. The list must reach the end of the range, if it has one.
    #[track_caller]
    pub fn slice(self, range: impl RangeBounds<usize>) -> Self {
        let edge = |bound: Bound<&usize>, is_end: bool| match bound {
            Bound::Included(&at) => Some(at.saturating_add(is_end.into())),
            Bound::Excluded(&at) => Some(at.saturating_add((!is_end).into())),
            Bound::Unbounded => None,
        };
        let (start, end) = (edge(range.start_bound(), false), edge(range.end_bound(), true));
        reindex("slice", &self, |viewer| {
            let start = viewer.number("start", start.unwrap_or(0), 0)?;
            let end = match end {
                Some(end) => viewer.require(Rule::AtLeast(end)).and(viewer.number("end", end, 0))?.into(),
                None => Affine::from(viewer.length(0)),
            };
            Ok((vec![viewer.extent(end - start, 1)], vec![Affine::axis(0) + start]))
        })
    }

    /// All but the last `count` elements.
    #[track_caller]
    pub fn skip_last(self, count: usize) -> Self {
        reindex("skip_last", &self, |viewer| {
            let kept = Affine::from(viewer.length(0)) - viewer.number("count", count, 0)?;
            Ok((vec![viewer.extent(kept, 1)], Affine::identity(1)))
        })
    }

    /// The elements 0, `stride`, `2 * stride` and so on.
    #[track_caller]
    pub fn step_by(self, stride: usize) -> Self {
        reindex("step_by", &self, |viewer| {
            let stride = viewer.number("stride", stride, 1)?;
            let length = viewer.extent(Affine::from(viewer.length(0)) + (stride - 1), stride);
            Ok((vec![length], vec![Affine::axis(0) * stride]))
        })
    }

    /// `count` copies of a value.
    #[track_caller]
    pub fn repeat(item: T, count: usize) -> Self {
        Self(reindex("repeat", &item, |viewer| {
            viewer.number("count", count, 1)?;
            Ok((vec![Extent::Fixed(count)], Vec::new()))
        }))
    }

    /// This list's elements, and then the other's.
    #[track_caller]
    pub fn join(self, other: Self) -> Self {
        let pairs = paired("join", &self, &other);
        let joined = record(|recorder| {
            let join = |(front, back)| {
                let total = Affine::from(recorder.ty(front)?.lists[0]) + recorder.ty(back)?.lists[0];
                let total = extent(&mut recorder.program, total, 1);
                view(recorder, View::Join(total), &[front, back])
            };
            pairs.into_iter().map(join).collect()
        });
        arranged_like(&self, joined.unwrap_or_default())
    }
}

impl<T: Dense> List<T> {
    /// A list of these tensors or lists, which must be at least one and all of one type.
    #[track_caller]
    pub fn stack(items: impl IntoIterator<Item = T>) -> Self {
        let items: Vec<_> = items.into_iter().flat_map(|item| handles(&item)).collect();
        let list = record(|recorder| view(recorder, View::Stack, &items));
        Self(T::from_handle(list.unwrap_or_default()))
    }
}

impl<T: Value> List<List<T>> {
    /// Swaps the two outermost levels: element `[i][j]` becomes `[j][i]`.
    #[track_caller]
    pub fn transpose(self) -> Self {
        reindex("transpose", &self, |viewer| {
            Ok((vec![viewer.length(1), viewer.length(0)], vec![Affine::axis(1), Affine::axis(0)]))
        })
    }
}

impl<'a> Viewer<'a> {
    pub fn new(recorder: &'a mut Recorder, operator: &'a str, lists: &[Handle]) -> Checked<Self> {
        let Some(&first) = lists.first() else {
            return refuse(
                format!("`{operator}` needs a value that holds a tensor"),
                "`zip` it with tensors",
            );
        };
        Ok(Self { list: recorder.resolve(first)?, recorder, operator })
    }

    /// The length of one level of the list.
    pub fn length(&self, level: usize) -> Extent {
        self.recorder.program.ty(self.list).lists[level]
    }

    /// The length `sum / divisor`, rounded down and at least 0.
    pub fn extent(&mut self, sum: Affine, divisor: i64) -> Extent {
        extent(&mut self.recorder.program, sum, divisor)
    }

    /// One of the operator's own numbers, checked.
    pub fn number(&self, what: &str, value: usize, least: usize) -> Checked<i64> {
        if !(least..=MAX_VIEW_NUMBER).contains(&value) {
            let problem = format!(
                "the {what} of `{}` must be from {least} to {MAX_VIEW_NUMBER}, but is {value}",
                self.operator
            );
            return refuse(problem, "give a number in that range");
        }
        Ok(value as i64)
    }

    /// Checks the list's length now if it is fixed, and otherwise before each call.
    pub fn require(&mut self, rule: Rule) -> Checked<()> {
        match self.length(0) {
            Extent::Fixed(length) if rule.allows(length) => Ok(()),
            Extent::Fixed(_) => self.refuse(
                format!("`{}` needs a length that is {rule}", self.operator),
                "`pad` or `slice` the list first",
            ),
            Extent::Named(size) => {
                let label = Label { name: Some(self.operator.into()), location: Some(self.recorder.place()) };
                self.recorder.program.requirements.push(Requirement { size, rule, label });
                Ok(())
            }
        }
    }

    fn refuse<T>(&self, rule: String, remedy: &'static str) -> Checked<T> {
        refuse(format!("{rule}, but got {}", self.recorder.show(&[self.list])), remedy)
    }
}

fn extent(program: &mut Program, sum: Affine, divisor: i64) -> Extent {
    program.formulas.quotient(&mut program.sizes, sum, divisor)
}

/// Sees each list in a value through the index map that `plan` makes.
#[track_caller]
pub(crate) fn reindex<T: Value>(
    operator: &str,
    lists: &T,
    plan: impl FnOnce(&mut Viewer) -> Checked<IndexMap>,
) -> T {
    let args = handles(lists);
    let results = record(|recorder| {
        let mut viewer = Viewer::new(recorder, operator, &args)?;
        let (extents, index) = plan(&mut viewer)?;
        if extents.contains(&Extent::Fixed(0)) {
            return viewer
                .refuse(format!("`{operator}` must leave at least one element"), "give it a longer list");
        }
        let map = View::Reindex { extents, index };
        args.iter().map(|&list| view(recorder, map.clone(), &[list])).collect()
    });
    arranged_like(lists, results.unwrap_or_default())
}

pub(crate) fn view(recorder: &mut Recorder, view: View, args: &[Handle]) -> Checked<Handle> {
    let args = recorder.resolve_all(args)?;
    let types: Vec<_> = args.iter().map(|&arg| recorder.program.ty(arg)).collect();
    let ty = view.result_type(&types).or_else(|rule| {
        // The first argument, and the first that differs from it.
        let other = args.iter().find(|&&other| recorder.program.ty(other) != types[0]);
        let culprits: Vec<_> = args.first().into_iter().chain(other).copied().collect();
        refuse(
            format!("{rule}, but got {}", recorder.show(&culprits)),
            "give all one shape; keep others in a tuple or record",
        )
    })?;
    let result = recorder.define(ty)?;
    recorder.push(Statement::View { result, view, args })?;
    Ok(recorder.handle(result))
}
