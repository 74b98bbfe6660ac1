//! The prelude: the CUDA written by hand, which generated kernels call. A plan's source has only what its kernels reach.

mod declarations;

use std::collections::{BTreeSet, HashSet};
use std::fmt::{self, Display, Formatter};

use wavefold_ir::join;

use self::declarations::{Declaration, File, Trigger, is_in_word, without_comment};
use super::expr::Expr;
use super::kernel::Kernel;
use super::warpgroups::Instruction;

/// What all generators share. Each file may call those before it.
const SHARED: &[&str] = &[
    include_str!("scalars.cuh"),
    include_str!("lanes.cuh"),
    include_str!("indices.cuh"),
    include_str!("formats.cuh"),
    include_str!("matmuls.cuh"),
    include_str!("blocks.cuh"),
    include_str!("stepped.cuh"),
    include_str!("waits.cuh"),
    include_str!("warpgroups.cuh"),
    include_str!("pre_tiled.cuh"),
    include_str!("main_loop.cuh"),
    include_str!("mapped.cuh"),
    include_str!("products.cuh"),
];

/// What a plan's kernels may call, beyond the shared files.
#[derive(Clone, Debug, Default)]
pub(crate) struct Prelude {
    pub instructions: BTreeSet<Instruction>,
    /// The generators' own files.
    pub files: Vec<&'static str>,
}

/// The part of a prelude that some kernels reach. It displays as the namespace `wf`.
pub(super) struct Excerpt<'p> {
    files: Vec<File<'static>>,
    instructions: &'p BTreeSet<Instruction>,
}

/// The names that some code uses.
#[derive(Default)]
struct Uses {
    mentioned: HashSet<String>,
    called: HashSet<String>,
}

impl Prelude {
    pub(super) fn excerpt(&self, kernels: &[&Kernel]) -> Excerpt<'_> {
        let mut files = Vec::from_iter(SHARED.iter().chain(&self.files).map(|text| File::read(text)));
        let mut uses = Uses::default();
        kernels.iter().flat_map(|kernel| kernel.expressions()).for_each(|expr| uses.add_expression(expr));
        kernels.iter().flat_map(|kernel| &kernel.parameters).for_each(|(_, ty, _)| uses.add_code(ty));
        self.instructions.iter().for_each(|instruction| uses.add_code(&instruction.to_string()));
        // Backwards, since most declarations call only earlier ones.
        let mut reached = HashSet::new();
        while files
            .iter()
            .rev()
            .fold(false, |has_grown, file| uses.reach(&file.declarations, &mut reached) | has_grown)
        {}
        files.iter_mut().for_each(|file| uses.retain(&mut file.declarations));
        files.retain(|file| !file.declarations.is_empty());
        Excerpt { files, instructions: &self.instructions }
    }
}

impl Uses {
    /// A kernel's own variables are no names of the prelude, whatever they are called.
    fn add_expression(&mut self, expr: &Expr) {
        if let Some(name) = expr.prelude_name() {
            self.mentioned.insert(name.into());
            self.called.insert(name.into());
        }
        expr.parts().into_iter().for_each(|part| self.add_expression(part));
    }

    fn add_code(&mut self, code: &str) {
        for piece in code.split_inclusive(|letter| !is_in_word(letter)) {
            let word = piece.trim_end_matches(|letter| !is_in_word(letter));
            if piece.ends_with(['(', '<']) {
                self.called.insert(word.into());
            }
            self.mentioned.insert(word.into());
        }
    }

    fn needs(&self, declaration: &Declaration) -> bool {
        match &declaration.trigger {
            Trigger::Always => true,
            Trigger::Called(name) => self.called.contains(*name),
            Trigger::Mentioned(names) => names.iter().any(|name| self.mentioned.contains(*name)),
        }
    }

    /// Adds the uses of the declarations that are needed and not yet `reached`, and says whether there were any.
    fn reach(&mut self, declarations: &[Declaration], reached: &mut HashSet<*const u8>) -> bool {
        let mut has_grown = false;
        for declaration in declarations.iter().rev() {
            if !self.needs(declaration) {
                continue;
            }
            if reached.insert(declaration.lines[0].as_ptr()) {
                declaration.lines.iter().for_each(|line| self.add_code(without_comment(line)));
                has_grown = true;
            }
            has_grown |= self.reach(&declaration.members, reached);
        }
        has_grown
    }

    fn retain(&self, declarations: &mut Vec<Declaration>) {
        let mut is_apart = false;
        declarations.retain_mut(|declaration| {
            is_apart |= declaration.follows_blank_line;
            if self.needs(declaration) {
                declaration.follows_blank_line = std::mem::take(&mut is_apart);
                self.retain(&mut declaration.members);
            }
            self.needs(declaration)
        });
    }
}

impl Excerpt<'_> {
    /// What the prelude calls each of these arguments of a template. None if that is in doubt.
    pub fn labels(&self, template: &Expr, arguments: &[Expr]) -> Option<Vec<&'static str>> {
        let name = template.prelude_name()?;
        let outer = self.files.iter().flat_map(|file| &file.declarations);
        let all = outer.flat_map(|declaration| [declaration].into_iter().chain(&declaration.members));
        let fitting = all.filter(|declaration| declaration.is_named(name)).filter_map(|declaration| {
            let parameters = declaration.template_parameters();
            let given = parameters.get(..arguments.len())?;
            let kinds_agree = given.iter().zip(arguments).all(|(parameter, argument)| {
                argument.literal_type().is_none_or(|kind| kind == parameter.kind)
            });
            kinds_agree.then(|| Vec::from_iter(given.iter().map(|it| it.name.trim_end_matches('_'))))
        });
        let mut fitting = BTreeSet::from_iter(fitting);
        fitting.pop_first().filter(|_| fitting.is_empty())
    }
}

fn write_declarations(f: &mut Formatter<'_>, declarations: &[Declaration]) -> fmt::Result {
    for (position, declaration) in declarations.iter().enumerate() {
        if position > 0 && declaration.follows_blank_line {
            writeln!(f)?;
        }
        writeln!(f, "{}", join(&declaration.lines, "\n"))?;
        if declaration.lines.last().is_some_and(|last| last.ends_with('{')) {
            write_declarations(f, &declaration.members)?;
            writeln!(f, "}};")?;
        }
    }
    Ok(())
}

impl Display for Excerpt<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "namespace wf {{")?;
        for file in &self.files {
            writeln!(f, "\n{}\n", join(&file.heading, "\n"))?;
            write_declarations(f, &file.declarations)?;
        }
        self.instructions.iter().try_for_each(|instruction| write!(f, "\n{instruction}"))?;
        writeln!(f, "\n}}  // namespace wf")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cuda::{Blocks, Role, Statement, exprs, wf};

    const FILE: &str = "\
// Counting.

// Doubles.
WF int twice(int x) { return 2 * x; }
WF int thrice(int x) { return 3 * x; }

template <int STEP, bool RISES> struct Counter {
  int count;
  WF Counter(int first)
      : count(first) {}
  // Unused.
  WF int tripled() const { return thrice(count); }
  template <int EXTRA> WF int doubled() const {
    return twice(count) + EXTRA;
  }
};
";

    #[test]
    fn only_what_a_kernel_reaches_is_kept_and_its_parameters_have_names() {
        let counter = wf("Counter").of(exprs![4, true]).call(exprs!["thrice"]);
        let kernel = Kernel {
            names: Default::default(),
            name: "count".into(),
            role: Role::Elementwise,
            blocks: Blocks::of(32),
            parameters: Vec::new(),
            about: String::new(),
            ownership: String::new(),
            body: vec![Statement::Do(counter.dot("doubled").of(exprs![1]).call(Vec::new()))],
        };
        let prelude = Prelude { files: vec![FILE], ..Prelude::default() };
        let excerpt = prelude.excerpt(&[&kernel]);
        let kept = FILE.lines().filter(|line| !line.contains("thrice") && !line.contains("Unused"));
        assert!(excerpt.to_string().contains(&join(kept, "\n")), "{excerpt}");
        assert!(!excerpt.to_string().contains("struct Barrier"));
        let labels = |template, arguments: Vec<Expr>| excerpt.labels(&template, &arguments);
        assert_eq!(labels(wf("Counter"), exprs![4, true]), Some(vec!["STEP", "RISES"]));
        assert_eq!(labels(counter.dot("doubled"), exprs![1]), Some(vec!["EXTRA"]));
        assert_eq!(labels(wf("Counter"), exprs![true, 4]), None);
    }
}
