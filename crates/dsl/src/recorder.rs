//! The program under construction, which every handle on this thread writes to.
//!
//! Only the first mistake is kept. After it, operations record nothing and return invalid handles, so model code
//! runs to its end without `?`.

use std::cell::RefCell;
use std::collections::HashMap;
use std::panic::Location;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use wavefold_ir::program::{FaultId, InputId, Label, Place, Program, Statement, Value, ValueId};
use wavefold_ir::{Arena, Op, Type, join};

use crate::limits::{MAX_NESTING, MAX_STATEMENTS, MAX_TENSOR_ELEMENTS, element_count};
use crate::recording::{Numbers, Recording, Source, TraceError};

type Line = &'static Location<'static>;

thread_local! {
    /// The traces in progress, innermost last: model code may trace another model.
    static ACTIVE: RefCell<Vec<Recorder>> = const { RefCell::new(Vec::new()) };
}

/// Tells traces apart, across threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TraceId(u64);

/// A value of one trace. The default is invalid: the result of an operation that could not be recorded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Handle(Option<(TraceId, ValueId)>);

/// A broken rule of the language, before its line is attached.
pub(crate) struct Mistake {
    problem: String,
    remedy: &'static str,
}

pub(crate) type Checked<T> = Result<T, Mistake>;

/// Reports a broken rule and what to do about it.
pub(crate) fn refuse<T>(problem: impl Into<String>, remedy: &'static str) -> Checked<T> {
    Err(Mistake { problem: problem.into(), remedy })
}

/// The model's top level, or the body of a loop that is still open.
struct Scope {
    line: Line,
    body: Vec<Statement>,
    values: Vec<ValueId>,
}

pub(crate) struct Recorder {
    pub id: TraceId,
    pub program: Program,
    pub sources: Arena<InputId, Source<Numbers>>,
    /// The name of each input, with the least number that may still be free to follow it.
    pub input_names: HashMap<String, usize>,
    /// The input that seeds come from, and how many have.
    pub seeds: Option<(Handle, i32)>,
    /// The masks of the enclosing loops over ragged lists. Where one is false, the body runs on padding.
    pub guards: Vec<Handle>,
    /// How each constant and each rearrangement was made, so that later operations can look through it.
    pub made_by: HashMap<ValueId, (Op, Vec<ValueId>)>,
    scopes: Vec<Scope>,
    /// For each value whose loop has ended, that loop's line.
    ended: Arena<ValueId, Option<Line>>,
    statements: usize,
    /// The line of the operation being recorded.
    pub line: Line,
    /// What an importer is translating, which stands in for that line when a call fails.
    pub subject: Option<Place>,
    error: Option<TraceError>,
}

/// Runs `define` with a new recorder, then a last `check`, and returns what was recorded.
#[track_caller]
pub(crate) fn with_recorder(
    define: impl FnOnce(TraceId),
    check: impl FnOnce(&mut Recorder) -> Checked<()>,
) -> Result<Recording, TraceError> {
    /// Removes the recorder even if model code panics.
    struct Leave(usize);
    impl Drop for Leave {
        fn drop(&mut self) {
            ACTIVE.with_borrow_mut(|active| active.truncate(self.0));
        }
    }
    static TRACES: AtomicU64 = AtomicU64::new(0);

    let (id, line) = (TraceId(TRACES.fetch_add(1, Ordering::Relaxed)), Location::caller());
    let _leave = Leave(ACTIVE.with_borrow(Vec::len));
    ACTIVE.with_borrow_mut(|active| active.push(Recorder::new(id, line)));
    define(id);
    record(check);
    let mut recorder = ACTIVE.with_borrow_mut(Vec::pop).expect("pushed above");
    recorder.program.body = recorder.scopes.swap_remove(0).body;
    let Recorder { program, sources, error, .. } = recorder;
    error.map_or(Ok(Recording { program, sources }), Err)
}

/// Records one operation at the caller's line. `None` if it or an earlier one failed, or no trace is active.
/// `operation` must not call model code, which would need the recorder too.
#[track_caller]
pub(crate) fn record<T>(operation: impl FnOnce(&mut Recorder) -> Checked<T>) -> Option<T> {
    let caller = Location::caller();
    ACTIVE.with_borrow_mut(|active| {
        let recorder = active.last_mut().filter(|recorder| recorder.error.is_none())?;
        recorder.line = if is_in_standard_library(caller) || is_in_language(caller) {
            recorder.scope().line
        } else {
            caller
        };
        operation(recorder)
            .map_err(|Mistake { problem, remedy }| {
                recorder.error = Some(TraceError { problem, location: recorder.line, remedy })
            })
            .ok()
    })
}

/// Fails the active trace at the caller's line.
#[track_caller]
pub fn complain(problem: String, remedy: &'static str) {
    record(|_| refuse::<()>(problem, remedy));
}

/// The rule that the active trace has broken.
pub(crate) fn mistake() -> String {
    ACTIVE.with_borrow(|active| match active.last().and_then(|recorder| recorder.error.as_ref()) {
        Some(error) => error.problem.clone(),
        None => "no model is being traced".into(),
    })
}

/// A function passed by path, as in `xs.map(Tensor::tanh)`, is called from a line of `core`.
fn is_in_standard_library(line: Line) -> bool {
    let mut folders = line.file().split(['/', '\\']).skip_while(|&folder| folder != "library");
    matches!((folders.nth(1), folders.next()), (Some("core" | "alloc" | "std"), Some("src")))
}

/// An operation that is made of others calls some of them from its own closures.
fn is_in_language(line: Line) -> bool {
    Path::new(line.file()).parent() == Path::new(file!()).parent()
}

impl Recorder {
    fn new(id: TraceId, line: Line) -> Self {
        Self {
            id,
            program: Program::default(),
            sources: Arena::default(),
            input_names: HashMap::new(),
            seeds: None,
            guards: Vec::new(),
            made_by: HashMap::new(),
            scopes: vec![Scope { line, body: Vec::new(), values: Vec::new() }],
            ended: Arena::default(),
            statements: 0,
            line,
            subject: None,
            error: None,
        }
    }

    fn scope(&mut self) -> &mut Scope {
        self.scopes.last_mut().expect("the top level stays open")
    }

    /// Sets the line of what the language records from its own closures, and returns the one before.
    pub fn replace_scope_line(&mut self, line: Line) -> Line {
        std::mem::replace(&mut self.scope().line, line)
    }

    /// Whether a value's loop is still open.
    pub fn is_visible(&self, value: ValueId) -> bool {
        self.ended[value].is_none()
    }

    /// Where the operation being recorded comes from, for a message.
    pub fn place(&self) -> Place {
        self.subject.clone().unwrap_or(Place::Line(self.line))
    }

    /// A way for a call to fail, with the place of the operation being recorded.
    pub fn fault(&mut self, complaint: &str) -> FaultId {
        let (message, faults) = (format!("{complaint}\n  at {}", self.place()), &mut self.program.faults);
        faults.ids().find(|&known| faults[known] == message).unwrap_or_else(|| faults.push(message))
    }

    pub fn handle(&self, value: ValueId) -> Handle {
        Handle(Some((self.id, value)))
    }

    /// The value behind a handle, if it may be used here.
    pub fn resolve(&self, handle: Handle) -> Checked<ValueId> {
        let Some((_, value)) = handle.0.filter(|(trace, _)| *trace == self.id) else {
            return refuse(
                "a tensor or list is used outside the trace that made it",
                "make it inside this `Model::trace`, on the same thread",
            );
        };
        match self.ended[value] {
            None => Ok(value),
            Some(line) => refuse(
                format!("a value made in the body of the loop at {line} is used outside it"),
                "return it from the body, as a result or in the carry",
            ),
        }
    }

    pub fn resolve_all(&self, handles: &[Handle]) -> Checked<Vec<ValueId>> {
        handles.iter().map(|&handle| self.resolve(handle)).collect()
    }

    pub fn ty(&self, handle: Handle) -> Checked<&Type> {
        Ok(self.program.ty(self.resolve(handle)?))
    }

    /// The types of some values, for a message.
    pub fn show(&self, values: &[ValueId]) -> String {
        if values.is_empty() {
            return "nothing".into();
        }
        join(values.iter().map(|&value| self.program.ty(value).show(&self.program.sizes)), " and ")
    }

    /// A new value that lasts for the whole trace, wherever it is declared.
    pub fn define_global(&mut self, ty: Type) -> Checked<ValueId> {
        let shown = || ty.show(&self.program.sizes);
        let elements = element_count(&ty.shape.0);
        if elements == 0 {
            return refuse(format!("{} holds no numbers", shown()), "make every dimension at least 1");
        }
        if elements > MAX_TENSOR_ELEMENTS {
            let limit = MAX_TENSOR_ELEMENTS.ilog2();
            let problem = format!("{} is beyond the limit of 2^{limit} numbers in a tensor", shown());
            return refuse(problem, "make it a list of smaller tensors");
        }
        if ty.lists.len() > MAX_NESTING {
            let problem = format!("lists are nested beyond the limit of {MAX_NESTING} levels");
            return refuse(problem, "merge some levels");
        }
        self.ended.push(None);
        Ok(self.program.values.push(Value { ty, label: Label { name: None, location: Some(self.place()) } }))
    }

    /// A new value that lasts until the innermost open loop ends.
    pub fn define(&mut self, ty: Type) -> Checked<ValueId> {
        let value = self.define_global(ty)?;
        self.scope().values.push(value);
        Ok(value)
    }

    pub fn push(&mut self, statement: Statement) -> Checked<()> {
        self.statements += 1;
        if self.statements > MAX_STATEMENTS {
            let problem = format!("the model is beyond the limit of {MAX_STATEMENTS} operations");
            return refuse(
                problem,
                "a Rust loop is recorded once per turn: use `scan`, `fold` or `map` instead",
            );
        }
        self.scope().body.push(statement);
        Ok(())
    }

    /// The number of open loops.
    pub fn depth(&self) -> usize {
        self.scopes.len() - 1
    }

    pub fn open_loop(&mut self) -> Checked<()> {
        if self.depth() == MAX_NESTING {
            let problem = format!("loops are nested beyond the limit of {MAX_NESTING} levels");
            return refuse(problem, "merge some levels, or run them one after another");
        }
        self.scopes.push(Scope { line: self.line, body: Vec::new(), values: Vec::new() });
        Ok(())
    }

    /// Ends the innermost open loop and returns its body.
    pub fn close_loop(&mut self) -> Vec<Statement> {
        let scope = self.scopes.pop().expect("a loop is open");
        scope.values.iter().for_each(|&value| self.ended[value] = Some(scope.line));
        scope.body
    }
}
