//! The loops over lists. The others are special cases of `scan`.

use wavefold_ir::Extent;
use wavefold_ir::program::{Carry, Elements, Loop, Statement, ValueId};

use crate::list::List;
use crate::recorder::{Checked, Handle, Recorder, record, refuse};
use crate::tensor::Tensor;
use crate::value::sealed::OneHandle;
use crate::value::{Dense, Value, arranged_like, handles, levels};
use crate::views::Viewer;

impl<T: Value> List<T> {
    /// Hands a carry from each element to the next, and returns the last carry and the list of results.
    /// An empty list returns `initial`. `step` is called once, to record it, and must keep the carry's type.
    #[track_caller]
    pub fn scan<C: Value, Y: Value>(self, initial: C, step: impl FnOnce(C, T) -> (C, Y)) -> (C, List<Y>) {
        self.iterate(1, initial, step)
    }

    /// A [`scan`](Self::scan) from the last element to the first. Each result stays at its element's position.
    #[track_caller]
    pub fn scan_right<C: Value, Y: Value>(
        self,
        initial: C,
        step: impl FnOnce(C, T) -> (C, Y),
    ) -> (C, List<Y>) {
        let (last, results) = self.reverse().scan(initial, step);
        (last, if handles(&results).is_empty() { results } else { results.reverse() })
    }

    /// The results of a [`scan`](Self::scan) in which element `t` gets the carry of element `t - dilation`, or
    /// `initial` if there is none.
    #[track_caller]
    pub fn dilated_scan<C: Value, Y: Value>(
        self,
        dilation: usize,
        initial: C,
        step: impl FnOnce(C, T) -> (C, Y),
    ) -> List<Y> {
        let lists = handles(&self);
        record(|recorder| Viewer::new(recorder, "dilated_scan", &lists)?.number("dilation", dilation, 1));
        self.iterate(dilation, initial, step).1
    }

    #[track_caller]
    fn iterate<C: Value, Y: Value>(
        self,
        dilation: usize,
        initial: C,
        step: impl FnOnce(C, T) -> (C, Y),
    ) -> (C, List<Y>) {
        let (lists, initials) = (handles(&self), handles(&initial));
        let opened = record(|recorder| OpenLoop::open(recorder, &lists, &initials));
        let (open, inside) = opened.unzip();
        let (current, element) = inside.unwrap_or_default();

        let (next, result) = step(arranged_like(&initial, current), arranged_like(&self.0, element));

        let (nexts, results) = (handles(&next), handles(&result));
        let closed = match open {
            Some(open) => record(|recorder| open.close(recorder, dilation, &nexts, &results)),
            None => None,
        };
        let (last, collected) = closed.unwrap_or_default();
        (arranged_like(&initial, last), List(arranged_like(&result, collected)))
    }

    /// The list of `body`'s result for each element.
    #[track_caller]
    pub fn map<Y: Value>(self, body: impl FnOnce(T) -> Y) -> List<Y> {
        self.scan((), |(), element| ((), body(element))).1
    }

    /// Every pair: `result[i][j]` is `(self[i], other[j])`.
    #[track_caller]
    pub fn product<U: Value>(self, other: List<U>) -> List<List<(T, U)>> {
        self.map(|a| other.map(|b| (a, b)))
    }

    /// The last carry of a [`scan`](Self::scan) that has no results.
    #[track_caller]
    pub fn fold<C: Value>(self, initial: C, step: impl FnOnce(C, T) -> C) -> C {
        self.scan(initial, |carry, element| (step(carry, element), ())).0
    }

    /// A [`fold`](Self::fold) from the last element to the first.
    #[track_caller]
    pub fn fold_right<C: Value>(self, initial: C, step: impl FnOnce(C, T) -> C) -> C {
        self.reverse().fold(initial, step)
    }

    /// Combines `initial` and all the elements, in order. `combine` must be associative, since unlike a
    /// [`fold`](Self::fold) they may be grouped in any way.
    #[track_caller]
    pub fn reduce(self, initial: T, combine: impl FnOnce(T, T) -> T) -> T {
        self.fold(initial, combine)
    }
}

impl<T: Dense> List<T> {
    /// A [`map`](Self::map) at every level: applies `body` to each tensor, however deep it lies.
    #[track_caller]
    pub fn forall(self, body: impl FnOnce(T::Leaf) -> T::Leaf) -> Self {
        let on_leaf = |leaf: Vec<Tensor>| Tensor(handles(&body(T::Leaf::from_handle(leaf[0].0)))[0]);
        Self::from_handle(at_leaves(handles(&self), Box::new(on_leaf)))
    }
}

/// The handles of a loop's carry, and of its elements or results.
type CarryAndItems = (Vec<Handle>, Vec<Handle>);

/// A loop whose body is being recorded.
struct OpenLoop {
    extent: Extent,
    reads: Vec<Elements>,
    initials: Vec<ValueId>,
    currents: Vec<ValueId>,
    depth: usize,
}

impl OpenLoop {
    fn open(
        recorder: &mut Recorder,
        lists: &[Handle],
        initials: &[Handle],
    ) -> Checked<(Self, CarryAndItems)> {
        let (lists, initials) = (recorder.resolve_all(lists)?, recorder.resolve_all(initials)?);
        let Some(&first) = lists.first() else {
            return refuse("a loop needs a list that holds a tensor", "`zip` it with a list of tensors");
        };
        let extent = recorder.program.ty(first).lists[0];
        recorder.open_loop()?;
        let (mut reads, mut currents) = (Vec::new(), Vec::new());
        for list in lists {
            let (_, ty) = recorder.program.ty(list).element().expect("a `List` holds lists");
            let element = recorder.define(ty)?;
            recorder.program.values[element].label.name = recorder.program.values[list].label.name.clone();
            reads.push(Elements { list, element });
        }
        for &initial in &initials {
            currents.push(recorder.define(recorder.program.ty(initial).clone())?);
        }
        let carry = currents.iter().map(|&current| recorder.handle(current)).collect();
        let elements = reads.iter().map(|read| recorder.handle(read.element)).collect();
        Ok((Self { extent, reads, initials, currents, depth: recorder.depth() }, (carry, elements)))
    }

    fn close(
        self,
        recorder: &mut Recorder,
        dilation: usize,
        nexts: &[Handle],
        results: &[Handle],
    ) -> Checked<CarryAndItems> {
        if recorder.depth() != self.depth {
            return refuse("a loop inside this one was left by a panic", "let the panic end the trace");
        }
        let (nexts, elements) = (recorder.resolve_all(nexts)?, recorder.resolve_all(results)?);
        self.check_carry(recorder, &nexts)?;
        let body = recorder.close_loop();
        let (mut carries, mut results) = (Vec::new(), Vec::new());
        for ((initial, current), next) in self.initials.into_iter().zip(self.currents).zip(nexts) {
            let last = recorder.define(recorder.program.ty(next).clone())?;
            carries.push(Carry { initial, current, next, last });
        }
        for element in elements {
            let list = recorder.define(recorder.program.ty(element).list(self.extent))?;
            results.push(Elements { list, element });
        }
        let last = carries.iter().map(|carry| recorder.handle(carry.last)).collect();
        let lists = results.iter().map(|result| recorder.handle(result.list)).collect();
        recorder.push(Statement::Loop(Loop {
            extent: self.extent,
            dilation,
            reads: self.reads,
            carries,
            body,
            results,
            is_checkpointed: false,
        }))?;
        Ok((last, lists))
    }

    fn check_carry(&self, recorder: &Recorder, nexts: &[ValueId]) -> Checked<()> {
        let remedy = "give the initial value the shape and the dtype that the body returns";
        let (parts, returned) = (self.initials.len(), nexts.len());
        if parts != returned {
            let problem =
                format!("a carry must keep its type, but its {parts} parts come back as {returned}");
            return refuse(problem, remedy);
        }
        for (index, (&initial, &next)) in self.initials.iter().zip(nexts).enumerate() {
            if recorder.program.ty(initial).computed_as() != recorder.program.ty(next).computed_as() {
                let part = if parts == 1 { "it".into() } else { format!("part {} of {parts}", index + 1) };
                let (initial, next) = (recorder.show(&[initial]), recorder.show(&[next]));
                let problem = format!(
                    "a carry must keep its type, but {part} starts as {initial} and comes back as {next}"
                );
                return refuse(problem, remedy);
            }
        }
        Ok(())
    }
}

/// Applies `body` inside all the lists of some handles, which must have the same lists.
#[track_caller]
pub(crate) fn at_leaves(lists: Vec<Handle>, body: Box<dyn FnOnce(Vec<Tensor>) -> Tensor + '_>) -> Handle {
    let is_list = levels(lists[0]) > 0;
    let tensors = lists.into_iter().map(Tensor);
    match is_list {
        true => List::zip_all(tensors.map(List)).map(|inner| Tensor(at_leaves(handles(&inner), body))).0.0,
        false => body(tensors.collect()).0,
    }
}
