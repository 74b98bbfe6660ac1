//! Writes one kernel statement by statement, and collects the parameters that it turns out to need.

use wavefold_ir::nests::BufferKind;
use wavefold_ir::{Extent, Precision};

use super::plan::PlanBuilder;
use crate::context::Context;
use crate::cuda::{
    Blocks, Expr, Kernel, KernelId, Names, Parameter, Role, Statement, const_pointer, identifier, pointer,
    remove_unused_constants, wf,
};
use crate::storage::Storage;

/// For the jobs of one kernel. 4 KB hold 512 parameters, and the rest are for sizes and loop indices.
pub(crate) const MOST_PARAMETERS: usize = 448;

/// Divides jobs, in their order, among as few kernels as have room for the parameters that each takes.
pub(crate) fn within_limit<T>(
    jobs: impl IntoIterator<Item = T>,
    parameters: impl Fn(&T) -> usize,
) -> Vec<Vec<T>> {
    let (mut kernels, mut taken) = (Vec::<Vec<T>>::new(), 0);
    for job in jobs {
        let own = parameters(&job);
        taken += own;
        match kernels.last_mut().filter(|_| taken <= MOST_PARAMETERS) {
            Some(kernel) => kernel.push(job),
            None => {
                kernels.push(vec![job]);
                taken = own;
            }
        }
    }
    kernels
}

pub(crate) struct KernelBuilder<'d, 'a> {
    pub context: &'a Context,
    pub plan: &'d mut PlanBuilder<'a>,
    names: Names,
    ownership: String,
    parameters: Vec<(Parameter, &'static str, String)>,
    body: Vec<Statement>,
}

impl<'d, 'a> KernelBuilder<'d, 'a> {
    pub fn new(plan: &'d mut PlanBuilder<'a>) -> Self {
        Self {
            context: plan.context,
            plan,
            names: Names::default(),
            ownership: String::new(),
            parameters: Vec::new(),
            body: Vec::new(),
        }
    }

    /// `about` must hold no text of the user's but identifiers.
    pub fn finish(mut self, purpose: &str, about: String, role: Role, blocks: Blocks) -> KernelId {
        remove_unused_constants(&mut self.body);
        let name = format!(
            "{}_{purpose}_{}",
            identifier(&self.context.request.name),
            self.plan.emitted.kernels.len()
        );
        self.plan.emitted.kernels.push(Kernel {
            name,
            role,
            blocks,
            parameters: self.parameters,
            names: self.names.into_all(),
            about,
            ownership: self.ownership,
            body: self.body,
        })
    }

    fn parameter(&mut self, parameter: Parameter, ty: &'static str, hint: &str) -> Expr {
        if let Some((.., name)) = self.parameters.iter().find(|(known, ..)| *known == parameter) {
            return Expr::Name(name.clone());
        }
        let name = self.names.parameter(hint);
        self.parameters.push((parameter, ty, name.clone()));
        Expr::Name(name)
    }

    /// The next of the integers that each launch passes.
    pub fn integer(&mut self, hint: &str) -> Expr {
        let position =
            self.parameters.iter().filter(|(known, ..)| matches!(known, Parameter::Integer(_))).count();
        self.parameter(Parameter::Integer(position), "wf::Index", hint)
    }

    pub fn error_flag(&mut self) -> Expr {
        self.parameter(Parameter::ErrorFlag, "wf::u32*", "error_flag")
    }

    pub fn extent(&mut self, extent: Extent) -> Expr {
        match extent {
            Extent::Fixed(length) => length.into(),
            Extent::Named(size) => {
                let hint = format!("{} size", self.context.schedule.nests.sizes[size]);
                self.parameter(Parameter::Size(size), "wf::Index", &hint)
            }
        }
    }

    pub fn storage(&mut self, storage: impl Into<Storage>) -> Expr {
        let storage = match storage.into() {
            Storage::Buffer(buffer) => self.context.buffers.host(buffer).into(),
            scratch => scratch,
        };
        let (ty, hint) = match storage {
            Storage::Scratch(id) => {
                (self.plan.emitted.scratch[id].pointer, self.plan.emitted.scratch[id].name.clone())
            }
            Storage::Buffer(id) => {
                let buffer = &self.context.schedule.nests.buffers[id];
                let (constant, mutable) = match self.context.request.precision {
                    _ if !self.context.buffers.is_narrow(id) => {
                        (const_pointer(buffer.ty.dtype), pointer(buffer.ty.dtype))
                    }
                    Precision::Bf16 => ("const wf::Bf16*", "wf::Bf16*"),
                    _ => ("const wf::F16*", "wf::F16*"),
                };
                match buffer.kind {
                    BufferKind::Input(_) | BufferKind::Weights(_) => (constant, buffer.name.clone()),
                    BufferKind::Output(_) => (mutable, buffer.name.clone()),
                    BufferKind::Temporary | BufferKind::Export => {
                        (mutable, format!("{} buffer", buffer.name))
                    }
                }
            }
        };
        self.parameter(Parameter::Storage(storage), ty, &hint)
    }

    /// Adds to the kernel's heading, which says what each block, warp and thread holds.
    pub fn describe_ownership(&mut self, sentences: &str) {
        self.ownership.extend([sentences, " "]);
    }

    pub fn comment(&mut self, text: impl Into<String>) {
        self.body.push(Statement::Comment(text.into()));
    }

    /// Names a type. Users' names are lower-case, so a capital keeps this one apart.
    pub fn alias(&mut self, name: &'static str, ty: Expr) -> Expr {
        self.body.push(Statement::Alias { name: name.into(), ty });
        name.into()
    }

    fn declare(&mut self, ty: Expr, hint: &str, value: Expr, is_mutable: bool) -> Expr {
        let name = self.names.variable(hint);
        self.body.push(Statement::Let { ty, name: name.clone(), value, is_mutable });
        Expr::Name(name)
    }

    pub fn constant(&mut self, hint: &str, value: Expr) -> Expr {
        self.declare("auto".into(), hint, value, false)
    }

    pub fn variable(&mut self, hint: &str, value: Expr) -> Expr {
        self.declare("auto".into(), hint, value, true)
    }

    pub fn typed(&mut self, ty: impl Into<Expr>, hint: &str, value: Expr) -> Expr {
        self.declare(ty.into(), hint, value, false)
    }

    /// A 64-bit constant, as everything is that enters an address.
    pub fn index(&mut self, hint: &str, value: Expr) -> Expr {
        self.declare(wf("Index"), hint, value, false)
    }

    pub fn assign(&mut self, target: &Expr, value: Expr) {
        self.body.push(Statement::Assign(target.clone(), value));
    }

    pub fn run(&mut self, effect: Expr) {
        self.body.push(Statement::Do(effect));
    }

    pub fn return_if(&mut self, condition: Expr) {
        self.when(condition, |code| code.body.push(Statement::Return));
    }

    fn nested(&mut self, write: impl FnOnce(&mut Self)) -> Vec<Statement> {
        let (outer, names) = (std::mem::take(&mut self.body), self.names.begin_block());
        write(self);
        self.names.end_block(names);
        std::mem::replace(&mut self.body, outer)
    }

    pub fn when(&mut self, condition: Expr, write: impl FnOnce(&mut Self)) {
        match condition.as_bool() {
            Some(true) => write(self),
            Some(false) => {}
            None => {
                let then = self.nested(write);
                self.body.push(Statement::If { condition, then, otherwise: Vec::new() });
            }
        }
    }

    /// Runs the first case whose condition holds. The last one's is taken for granted.
    pub fn cases(&mut self, conditions: Vec<Expr>, mut write: impl FnMut(&mut Self, usize)) {
        if conditions.len() == 1 {
            return write(self, 0);
        }
        let bodies: Vec<_> =
            (0..conditions.len()).map(|case| self.nested(|code| write(code, case))).collect();
        let mut cases = conditions.into_iter().zip(bodies);
        let last = cases.next_back().map(|(_, body)| body).unwrap_or_default();
        let chain = cases
            .rfold(last, |otherwise, (condition, then)| vec![Statement::If { condition, then, otherwise }]);
        self.body.extend(chain);
    }

    /// Gives each job the blocks up to its end. `write` gets the job, and the block's number among those of the job.
    pub fn divide_blocks<'e>(
        &mut self,
        ends: impl IntoIterator<Item = &'e Expr>,
        mut write: impl FnMut(&mut Self, usize, Expr),
    ) {
        let (ends, block) = (Vec::from_iter(ends), Expr::from("blockIdx.x"));
        self.cases(ends.iter().map(|&end| block.less(end)).collect(), |code, job| {
            write(code, job, &block - job.checked_sub(1).map_or(Expr::Int(0), |before| ends[before].clone()));
        });
    }

    /// A loop over `[from, to, by]`.
    pub fn repeat(&mut self, ty: Expr, hint: &str, range: [Expr; 3], write: impl FnOnce(&mut Self, Expr)) {
        self.repeat_unrolled(1, ty, hint, range, write);
    }

    /// The same, with so many turns unrolled together.
    pub fn repeat_unrolled(
        &mut self,
        unrolled: usize,
        ty: Expr,
        hint: &str,
        range: [Expr; 3],
        write: impl FnOnce(&mut Self, Expr),
    ) {
        let (name, body) = self.scope(hint, write);
        self.body.push(Statement::For { ty, name, range, unrolled, body });
    }
}

/// Arrays in registers, and the loops over them.
impl KernelBuilder<'_, '_> {
    /// Without lengths, a single variable.
    pub fn array(&mut self, ty: Expr, hint: &str, lengths: Vec<usize>) -> Expr {
        let name = self.names.variable(hint);
        self.body.push(Statement::Array { ty, name: name.clone(), lengths });
        Expr::Name(name)
    }

    /// The name of a variable, and the statements that it is known to.
    fn scope(&mut self, hint: &str, write: impl FnOnce(&mut Self, Expr)) -> (String, Vec<Statement>) {
        let mut name = String::new();
        let body = self.nested(|code| {
            name = code.names.variable(hint);
            write(code, Expr::Name(name.clone()));
        });
        (name, body)
    }

    /// A loop by one of the prelude's macros, which takes the index and then `args`.
    pub fn looped(
        &mut self,
        by: &'static str,
        hint: &str,
        args: Vec<Expr>,
        write: impl FnOnce(&mut Self, Expr),
    ) {
        let (name, body) = self.scope(hint, write);
        self.body.push(Statement::Loop {
            head: Expr::from(by).call([vec![Expr::Name(name)], args].concat()),
            body,
        });
    }

    /// A call with one more argument, which is a function of an `int` that is always inlined.
    pub fn callback(
        &mut self,
        function: Expr,
        args: Vec<Expr>,
        hint: &str,
        write: impl FnOnce(&mut Self, Expr),
    ) {
        let (parameter, body) = self.scope(hint, write);
        self.body.push(Statement::Callback {
            function,
            args,
            parameter,
            attribute: "WF_INLINED".into(),
            body,
        });
    }

    /// A function of an `int` that is one expression.
    pub fn lambda(&mut self, hint: &str, result: impl FnOnce(&mut Self, Expr) -> Expr) -> Expr {
        let mut value = Expr::Int(0);
        let (name, body) = self.scope(hint, |code, index| value = result(code, index));
        assert!(body.is_empty(), "a lambda has no statements");
        Expr::Lambda(name, value.into())
    }
}
