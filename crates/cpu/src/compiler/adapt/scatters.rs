//! Turns a fold in which each place looks for the values that aim at it into a reduction that visits each value once.
//!
//! ```text
//! over (place, j): total = op(total, target[j] = place ? value[j] : neutral)    =>    over j: op(total[target[j]], value[j])
//! ```
//!
//! The language has no scatter into a list, so the ONNX importer writes one in that way.

use std::collections::HashMap;

use wavefold_ir::nests::{BufferId, Carry, Cell, Nest, NestId, Nests, Node, NodeId, NodeKind, Source, Write};
use wavefold_ir::program::{ListReduction, Summand};
use wavefold_ir::schedule::{Member, Schedule, Stage};
use wavefold_ir::{Affine, Arena, Binary, DType, Number, Op, Reduction, Scalar, replacing};

/// How the terms of a reduction are combined, in place of a sum of floats.
#[derive(Clone, Copy)]
pub(crate) struct Combining {
    pub op: Binary,
    pub dtype: DType,
    /// The result where there are none.
    pub neutral: Scalar,
}

impl Combining {
    fn new(op: Binary, dtype: DType) -> Option<Self> {
        let least = Reduction::Max.identity(dtype);
        let neutral = match op {
            Binary::Add => Number::of(0.0, dtype).scalar,
            Binary::Mul => Number::of(1.0, dtype).scalar,
            Binary::Max => least,
            Binary::Min if dtype.is_integer() => dtype.wrap(!least.integer()).into(),
            Binary::Min => f64::INFINITY.into(),
            _ => return None,
        };
        Some(Self { op, dtype, neutral })
    }
}

type Writers = Arena<BufferId, Option<(NestId, NodeId)>>;

/// Returns the new nests that are no sums of floats. The folds stay among the nests, but in no stage.
pub(super) fn scatter(schedule: &mut Schedule) -> HashMap<NestId, Combining> {
    let (writers, mut combinings) = (schedule.nests.writers(), HashMap::new());
    for stage in &mut schedule.run {
        let Stage::Wavefront(wavefront) = stage else { continue };
        let [member] = &wavefront.members[..] else { continue };
        let Some(scatters) = scatters(&schedule.nests.nests[member.nest], &schedule.nests, &writers) else {
            continue;
        };
        wavefront.members.clear();
        for (nest, combining) in scatters {
            let normal = vec![0; nest.axes.len()];
            let nest = schedule.nests.nests.push(nest);
            wavefront.members.push(Member { nest, bound: Vec::new(), normal, offset: 0, sweep: None });
            if combining.op != Binary::Add || combining.dtype.is_integer() {
                combinings.insert(nest, combining);
            }
        }
    }
    combinings
}

/// A reduction for each carry, if the nest does nothing but such folds along its last axis.
fn scatters(nest: &Nest, nests: &Nests, writers: &Writers) -> Option<Vec<(Nest, Combining)>> {
    let last = nest.axes.len().checked_sub(1).filter(|&last| last > 0 && !nest.carries.is_empty())?;
    let end = [(last, Affine::from(nest.axes[last].extent) - 1)];
    let is_total =
        |write: &Write| write.only_at == end && nest.carries.iter().any(|it| it.next == write.value);
    let is_carried = |write: &Write| nest.carries.iter().any(|carry| carry.buffer == write.target.buffer);
    let only_folds = nest.writes.iter().all(|write| is_total(write) || is_carried(write));
    (only_folds && !nest.cell.values().any(Node::can_fail)).then_some(())?;

    let reduction = |carry: &Carry| {
        let Aimed { target, value, combining } = aimed(nest, carry, nests, writers)?;
        let mut cell = Cell::default();
        let args = vec![cell.push(value), cell.push(target)];
        let summand = Summand::Scatter(vec![nest.axes[last - 1].extent]);
        let kind = NodeKind::ListReduction(ListReduction { summand, kept: last - 1 }, args);
        let value = cell.push(Node { kind, ..nest.cell[carry.next].clone() });
        let totals = nest.writes.iter().filter(|write| is_total(write) && write.value == carry.next);
        let writes = totals.map(|write| Write { value, target: write.target.clone(), only_at: Vec::new() });
        let writes = Some(Vec::from_iter(writes)).filter(|writes| !writes.is_empty())?;
        Some((Nest { axes: nest.axes.clone(), cell, writes, carries: Vec::new() }, combining))
    };
    nest.carries.iter().map(reduction).collect()
}

/// The reads that a fold's terms are made of.
struct Aimed {
    target: Node,
    value: Node,
    combining: Combining,
}

fn aimed(nest: &Nest, carry: &Carry, nests: &Nests, writers: &Writers) -> Option<Aimed> {
    let (cell, places) = (&nest.cell, nest.axes.len() - 2);
    let (&Op::Binary(op), &[total, term]) = (cell[carry.next].op()?, cell[carry.next].args()) else {
        return None;
    };
    let (Op::Select, &[hit, value, miss]) = (cell[term].op()?, cell[term].args()) else { return None };
    let (Some([target, place]), value) = (compared(cell, hit, nests, writers), cell[value].clone()) else {
        return None;
    };
    let combining = Combining::new(op, cell[carry.next].dtype)?;

    let maker = |source: &Source| {
        let (writer, value) = writers.get(source.as_access()?.buffer).copied()??;
        Some(&nests.nests[writer].cell[value])
    };
    let is_neutral = |node: &Node| matches!(node.op(), Some(Op::Constant(number, _)) if number.scalar == combining.neutral);
    let is_given = |read: &Node| {
        let is_own = |buffer| nest.writes.iter().any(|write| write.target.buffer == buffer);
        read.source().is_some_and(|source| {
            source.accesses().all(|access| !is_own(access.buffer))
                && source.substitute(&replacing(places, 0)) == *source
        })
    };
    let is_scatter = (total, carry.axis, carry.distance) == (carry.read, places + 1, 1)
        && is_neutral(&cell[miss])
        && is_neutral(maker(&carry.initial)?)
        && maker(place.source()?)?.kind == NodeKind::Position
        && place.source()?.as_access()?.index == [Affine::axis(places)]
        && is_given(&target)
        && is_given(&value)
        && target.shape.elements() == 1
        && value.shape.elements() == cell[carry.next].shape.elements();
    is_scatter.then_some(Aimed { target, value, combining })
}

/// The two reads that a mask finds equal. If several folds share it, a nest of its own has stored it for all pairs.
fn compared(cell: &Cell, mask: NodeId, nests: &Nests, writers: &Writers) -> Option<[Node; 2]> {
    if let (Some(Op::Binary(Binary::Equal)), &[a, b]) = (cell[mask].op(), cell[mask].args()) {
        return Some([cell[a].clone(), cell[b].clone()]);
    }
    let access = cell[mask].source()?.as_access()?;
    let (writer, stored) = writers.get(access.buffer).copied()??;
    let writer = &nests.nests[writer];
    writer.carries.is_empty().then_some(())?;
    let [a, b] = compared(&writer.cell, stored, nests, writers)?.map(|read| {
        let source = read.source()?.substitute(&|axis| access.index[axis].clone());
        Some(Node { kind: NodeKind::Read(source), ..read })
    });
    Some([a?, b?])
}
