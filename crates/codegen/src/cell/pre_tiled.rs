//! Pre-tiled operands, which one bulk copy brings on chip, and the kernel that makes them ahead.
//!
//! A model's inputs are pre-tiled by one launch ahead of the wavefront, which takes half their memory, or in f32 as much.

use wavefold_ir::nests::{Access, NestId, Nests, Source};
use wavefold_ir::schedule::Member;
use wavefold_ir::{Extent, Sizes};

use crate::cuda::{Blocks, Expr, Format, Kernel, Role, exprs, wf};
use crate::emit::{KernelBuilder, PlanBuilder, split_index};
use crate::plan::{Formula, Scratch};
use crate::storage::ScratchId;

/// What one block converts, and with how many threads.
pub(crate) const ROWS_PER_BLOCK: usize = 8;
pub(crate) const THREADS: usize = 256;

/// The prelude's `PreTiled`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Form {
    pub format: Format,
    /// Of a tile.
    pub rows: usize,
    pub width: usize,
    pub padded: usize,
}

impl Form {
    pub fn tile_bytes(self) -> usize {
        self.format.tile_bytes(self.rows, self.padded)
    }
}

/// Memory that holds a pre-tiled operand for each point of some extents.
#[derive(Clone, Debug)]
pub(crate) struct PreTiledOperands {
    form: Form,
    scratch: ScratchId,
    /// What spans the rows of each.
    rows: Vec<Extent>,
}

impl PreTiledOperands {
    pub fn new(
        plan: &mut PlanBuilder,
        name: &str,
        form: Form,
        points: Vec<Extent>,
        rows: Vec<Extent>,
    ) -> Self {
        let tiles = Formula::product(rows.iter().copied()).div_ceil(form.rows);
        let bytes = Formula::product(points) * tiles * form.tile_bytes();
        let scratch = if form.padded > form.width { Scratch::workspace } else { Scratch::overwritten };
        Self { form, scratch: plan.scratch(scratch(format!("{name} tiles"), "char*", bytes)), rows }
    }

    fn rows(&self, code: &mut KernelBuilder) -> Expr {
        self.rows.iter().fold(1.into(), |rows, &extent| rows * code.extent(extent))
    }

    /// The pre-tiled form of the point at this position.
    pub fn at(&self, code: &mut KernelBuilder, point: Expr) -> Expr {
        let Form { format, rows, width, padded } = self.form;
        let args = exprs![code.storage(self.scratch), point, self.rows(code)];
        wf("PreTiled").of(exprs![format.ty(), rows, width, padded]).call(args)
    }

    /// Has the block fill its `part` of one pre-tiled operand. `address` is that of [`Expr::row`].
    pub fn convert(
        &self,
        code: &mut KernelBuilder,
        point: Expr,
        part: Expr,
        address: Expr,
        is_aligned: bool,
    ) {
        let args = exprs![part * ROWS_PER_BLOCK, self.rows(code), address.of_row()];
        let convert = self.at(code, point).dot("convert").of(exprs![THREADS / 32, is_aligned]);
        code.run(convert.call(args));
    }
}

/// The pre-tiled forms of all that a member reads from a source which is complete before its wavefront begins.
#[derive(Clone, Debug)]
pub(crate) struct Conversion {
    pub source: Source,
    member: Member,
    rows: Vec<usize>,
    /// The other axes along which it differs, bound ones aside.
    points: Vec<usize>,
    pre_tiled: PreTiledOperands,
}

impl Conversion {
    pub fn new(plan: &mut PlanBuilder, member: &Member, source: Source, form: Form) -> Self {
        let nests = &plan.context.schedule.nests;
        let (rows, _) = member.rows_and_cells(nests);
        let is_point = |axis: &usize| !rows.contains(axis) && !member.bound.contains(axis);
        let points: Vec<_> = source.axes().into_iter().filter(is_point).collect();
        let extents =
            |axes: &[usize]| axes.iter().map(|&axis| nests.nests[member.nest].axes[axis].extent).collect();
        let name = &nests.buffers[source.accesses().last().expect("a source has a case").buffer].name;
        let pre_tiled = PreTiledOperands::new(plan, name, form, extents(&points), extents(&rows));
        Self { source, member: member.clone(), rows, points, pre_tiled }
    }

    pub fn nest(&self) -> NestId {
        self.member.nest
    }

    pub fn form(&self) -> Form {
        self.pre_tiled.form
    }

    /// The pre-tiled operand that a point of the member reads.
    pub fn at(&self, code: &mut KernelBuilder, point: &[Expr]) -> Expr {
        let position = code.flat_index(&code.context.schedule.nests.nests[self.nest()], &self.points, point);
        self.pre_tiled.at(code, position)
    }

    fn write(&self, code: &mut KernelBuilder, block: Expr, loops: &[Expr]) {
        let nest = &code.context.schedule.nests.nests[self.nest()];
        let parts = (code.points(nest, &self.rows) + (ROWS_PER_BLOCK - 1)) / ROWS_PER_BLOCK;
        let (parts, block) = (code.index("parts", parts), code.index("block", block));
        let (position, mut point) =
            (code.index("point", &block / &parts), vec![Expr::Int(0); nest.axes.len()]);
        self.member.bound.iter().zip(loops).for_each(|(&axis, index)| point[axis] = index.clone());
        split_index(code, nest, &self.points, position.clone(), &mut point);
        split_index(code, nest, &self.rows, Expr::row(), &mut point);
        // One case of a choice is converted even where another is chosen, and may lie outside its buffer there.
        let address = code.choose(&self.source, &point, &|code, access| {
            exists(code, access, &point).select(code.address(access, &point), code.storage(access.buffer))
        });
        self.pre_tiled.convert(code, position, block % parts, address, self.form().width.is_multiple_of(4));
    }

    pub fn numbers(&self, nests: &Nests, sizes: &Sizes) -> f64 {
        self.blocks(nests).at(sizes) as f64 * (ROWS_PER_BLOCK * self.form().width) as f64
    }

    fn blocks(&self, nests: &Nests) -> Formula {
        let axes = &nests.nests[self.nest()].axes;
        let points = |spanning: &[usize]| Formula::product(spanning.iter().map(|&axis| axes[axis].extent));
        points(&self.points) * points(&self.rows).div_ceil(ROWS_PER_BLOCK)
    }
}

fn exists(code: &mut KernelBuilder, access: &Access, point: &[Expr]) -> Expr {
    let extents = &code.context.schedule.nests.buffers[access.buffer].ty.lists;
    Expr::all(access.index.iter().zip(extents).map(|(index, &extent)| {
        let at = code.affine(index, point);
        if index.as_axis().is_some() { true.into() } else { at.at_least(0) }.and(at.less(code.extent(extent)))
    }))
}

/// Adds the one launch that does all the conversions of a wavefront, if it has any.
pub(crate) fn convert_ahead(plan: &mut PlanBuilder, conversions: &[Conversion]) {
    if conversions.is_empty() {
        return;
    }
    let mut code = KernelBuilder::new(plan);
    code.describe_ownership(&format!("A block converts {ROWS_PER_BLOCK} rows."));
    code.run(wf("await_previous_launch").call(Vec::new()));
    let loops: Vec<_> = conversions[0].member.bound.iter().map(|_| code.integer("loop index")).collect();
    let ends: Vec<_> = conversions.iter().map(|_| code.integer("end block")).collect();
    code.divide_blocks(&ends, |code, index, block| conversions[index].write(code, block, &loops));
    let about = "Converts the operands that come from memory into tiles.".into();
    let kernel =
        code.finish("convert", about, Role::Gather, Blocks { overlaps: true, ..Blocks::of(THREADS) });

    let (mut blocks, mut integers) = (Formula::from(0), plan.loop_indices());
    for conversion in conversions {
        blocks = plan.define(blocks + conversion.blocks(&plan.context.schedule.nests));
        integers.push(blocks.clone());
    }
    plan.launch(kernel, blocks, integers);
    plan.note_kernel(kernel, Kernel::summary);
}
