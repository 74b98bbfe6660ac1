//! Products by cuBLAS, which needs the operands of a hyperplane at one stride and in its own type.

use std::fmt;

use wavefold_ir::nests::{Access, Dependence, Nests, NodeId};
use wavefold_ir::schedule::{Member, Wavefront};
use wavefold_ir::{Precision, Sizes};

use super::cuts::Cuts;
use super::{THREADS, active_cells};
use crate::kernel::{Blocks, Builder, Expr, Role, split_index};
use crate::lanes;
use crate::plan::{Command, Draft, Launch, LibraryProduct, Scratch, ScratchId};
use crate::products::{self, packable};

/// The operand of library products, as `[cell][row][column]`.
pub(super) struct Staging {
    pub scratch: ScratchId,
    /// If known, the previous hyperplane writes these parts here as it computes them and copies the rest in
    /// passing, so that no launch has to gather.
    pub forwarded: Option<Vec<Forward>>,
}

/// A case of a read whose value the same cell computed one hyperplane earlier.
#[derive(Clone, Debug)]
pub(super) struct Forward {
    pub access: Access,
    pub value: NodeId,
    /// From the writer's point to the reader's.
    pub vector: Vec<i64>,
}

fn element(precision: Precision) -> (&'static str, usize) {
    match precision {
        Precision::F16 => ("wf::F16*", 2),
        Precision::Bf16 => ("wf::Bf16*", 2),
        Precision::F32 | Precision::Tf32 => ("float*", 4),
    }
}

impl Staging {
    pub fn new(draft: &mut Draft, wavefront: &Wavefront, cuts: &Cuts, operand: NodeId) -> Self {
        let (pointer, bytes) = element(draft.request.precision);
        let forwarded = forwards(&draft.schedule.nests, wavefront, cuts, operand);
        Self { scratch: cuts.scratch(draft, operand, "operand", pointer, bytes), forwarded }
    }
}

fn forwards(nests: &Nests, wavefront: &Wavefront, cuts: &Cuts, operand: NodeId) -> Option<Vec<Forward>> {
    let (writers, consumer) = (nests.writers(), cuts.member.nest);
    cuts.member.sweep?;
    let mut found: Vec<Forward> = Vec::new();
    for access in cuts.nest.cell[operand].source()?.accesses() {
        let Some((producer, value)) =
            writers[access.buffer].filter(|(nest, _)| wavefront.member(*nest).is_some())
        else {
            continue;
        };
        let dependence = Dependence {
            producer,
            consumer,
            buffer: access.buffer,
            point: access.index.clone(),
            pins: Vec::new(),
        };
        let vector =
            dependence.vector().filter(|_| producer == consumer && wavefront.lag(&dependence) == Some(1))?;
        let stays = cuts.rows.iter().chain(&cuts.member.bound).all(|&axis| vector[axis] == 0);
        (stays && vector.iter().all(|&distance| distance >= 0)).then_some(())?;
        if found.iter().all(|forward| forward.access != *access) {
            found.push(Forward { access: access.clone(), value, vector });
        }
    }
    Some(found)
}

#[derive(Clone, Debug)]
pub(super) struct Call {
    pub product: NodeId,
    member: Member,
    /// With the rows of one point, and no batches.
    template: LibraryProduct,
    about: String,
}

impl Call {
    /// Whether the matrices of a hyperplane are weights at one stride.
    pub fn is_possible(draft: &Draft, cuts: &Cuts, product: NodeId) -> bool {
        packable(draft, cuts.nest, product).is_some_and(|axes| axes.is_empty() || axes.iter().eq(&cuts.cells))
    }

    pub fn new(draft: &mut Draft, cuts: &Cuts, product: NodeId) -> Self {
        let (nest, operand) = (cuts.nest, cuts.nest.cell[product].args()[0]);
        let axes = Vec::from_iter(packable(draft, nest, product).unwrap_or_default());
        let (depth, columns) = (nest.cell[operand].shape.width(), nest.cell[product].shape.width());
        let [left, matrix] = [0, 1].map(|side| lanes::name(draft, nest, nest.cell[product].args()[side]));

        let (pointer, bytes) = element(draft.request.precision);
        let elements = axes.iter().map(|&axis| nest.axes[axis].extent.get(&draft.sizes)).product::<usize>()
            * depth
            * columns;
        let right =
            draft.scratch.push(Scratch::weights(format!("{matrix} dense"), pointer, elements * bytes));
        let mut code = Builder::new(draft);
        let block = code.index("block", "blockIdx.x".into());
        let index = code.index("index", block * THREADS + "threadIdx.x");
        code.return_if(index.at_least(elements));
        let mut point = vec![Expr::Int(0); nest.axes.len()];
        split_index(&mut code, nest, &axes, &index / (depth * columns), &mut point);
        let column = products::column(&mut code, nest, product, &point, &index % columns, None);
        let target = code.storage(right).at(&index);
        code.assign(&target, column.at(&index / columns % depth));
        let kernel = code.finish(
            "convert",
            format!("Converts {matrix} for cuBLAS."),
            Role::Gather,
            Blocks::of(THREADS),
        );
        draft.packing.push(Launch { kernel, blocks: elements.div_ceil(THREADS), integers: Vec::new() });

        let template = LibraryProduct {
            precision: draft.request.precision,
            rows: nest.cell[operand].shape.rows(),
            depth,
            columns,
            batches: 0..0,
            left: cuts.staged[&operand].scratch,
            right,
            shares_right: axes.is_empty(),
            result: cuts.kept[&product],
        };
        Self { product, member: cuts.member.clone(), template, about: format!("{left} times {matrix}") }
    }

    pub fn command(&self, nests: &Nests, step: Option<i64>, sizes: &Sizes) -> Option<Command> {
        let (axes, (rows, _)) = (&nests.nests[self.member.nest].axes, self.member.rows_and_cells(nests));
        let rows =
            self.template.rows * rows.iter().map(|&axis| axes[axis].extent.get(sizes)).product::<usize>();
        let batches = active_cells(nests, &self.member, step, sizes);
        (!batches.is_empty())
            .then(|| Command::Product(LibraryProduct { rows, batches, ..self.template.clone() }))
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}, {} by {}, strided over the cells",
            self.about, self.template.depth, self.template.columns
        )
    }
}
