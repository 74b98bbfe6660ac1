//! The addresses that a block's loops read and write in one step.

use std::collections::HashMap;

use super::graph::{ArrayId, Content, Sink, Task};
use super::layout::Layout;
use super::memory::Frame;
use crate::cell::lanes;
use crate::cuda::Expr;
use crate::emit::KernelBuilder;
use crate::tile;

/// A step, with the addresses that have been worked out for it ahead of their use.
pub(super) struct Moment<'a> {
    pub frame: &'a Frame<'a>,
    pub t: Expr,
    pub thread: Expr,
    addresses: HashMap<Address, Rows>,
}

/// The address of the block's first row, and the distance to the next.
struct Rows {
    first: Expr,
    pitch: Expr,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Address {
    Read(ArrayId),
    Written(Sink),
}

impl<'a> Moment<'a> {
    /// For some tasks. Addresses are worked out here, so that this is done while the block waits for others.
    pub fn new<'t>(
        code: &mut KernelBuilder,
        frame: &'a Frame<'a>,
        [t, thread]: [Expr; 2],
        tasks: impl Iterator<Item = &'t Task>,
    ) -> Self {
        let mut moment = Self { frame, t, thread, addresses: HashMap::new() };
        for task in tasks {
            let written = task.targets.iter().map(|target| Address::Written(target.sink));
            for address in task.reads().map(|(array, _)| Address::Read(array)).chain(written) {
                if moment.addresses.contains_key(&address) {
                    continue;
                }
                let (Some(first), Some(pitch)) =
                    (moment.address(code, address, &Expr::Int(0)), moment.pitch(code, address))
                else {
                    continue;
                };
                let name = match address {
                    Address::Read(array) => format!("{} in", frame.name(code, array)),
                    Address::Written(_) => {
                        format!("{} out", lanes::name(code.context, frame.nest, task.node))
                    }
                };
                let first = if let Expr::Name(_) = first { first } else { code.constant(&name, first) };
                moment.addresses.insert(address, Rows { first, pitch });
            }
        }
        moment
    }

    /// None if the rows do not lie evenly.
    fn pitch(&self, code: &mut KernelBuilder, address: Address) -> Option<Expr> {
        let Layout { graph, arrangement, .. } = self.frame.layout;
        match address {
            _ if arrangement.choice.owners.block_rows == 1 => Some(Expr::Int(0)),
            Address::Read(array) | Address::Written(Sink::Array(array))
                if arrangement.rings[array].is_some() =>
            {
                Some(self.frame.row_numbers(array).into())
            }
            Address::Read(array) => {
                self.frame.pitch(code, graph.step.cell[graph.arrays[array].node].source()?.as_access()?)
            }
            Address::Written(Sink::Store(store)) => match &graph.step.stores[store].target {
                tile::Target::Buffer { access, .. } => self.frame.pitch(code, access),
                tile::Target::Checkpoint(_) => None,
            },
            Address::Written(_) => None,
        }
    }

    /// Of one of the block's rows. None for what is not in memory.
    pub fn address(&self, code: &mut KernelBuilder, address: Address, row: &Expr) -> Option<Expr> {
        let (frame, graph) = (self.frame, &self.frame.layout.graph);
        let in_ring =
            |array: ArrayId, t: &Expr| Some(frame.own_slot(array, t)? + row * frame.row_numbers(array));
        if let Some(Rows { first, pitch }) = self.addresses.get(&address) {
            return Some(first + row * pitch);
        }
        match address {
            Address::Read(array) => in_ring(array, &self.t).or_else(|| {
                let source = graph.step.cell[graph.arrays[array].node].source();
                let source = source.filter(|_| graph.arrays[array].content == Content::Input)?;
                Some(frame.tensor(code, source, row, &self.t))
            }),
            Address::Written(Sink::Array(array)) => in_ring(
                array,
                &(&self.t + i64::from(matches!(graph.arrays[array].content, Content::State(_)))),
            ),
            Address::Written(Sink::Store(store)) => Some(frame.destination(code, store, row, &self.t).0),
            Address::Written(Sink::Fault(_)) => None,
        }
    }
}
