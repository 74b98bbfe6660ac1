//! Finds the lists that pass from one scan to another. Those scans can share a wavefront, and a map would part them.

use std::collections::{HashMap, HashSet};

use crate::program::normalize::flow::reachable;
use crate::program::{Loop, Program, Statement, ValueId};

pub(in crate::program::normalize) struct Stacked {
    follow_scans: HashSet<ValueId>,
    lead_to_scans: HashSet<ValueId>,
}

impl Stacked {
    pub fn new(program: &Program, body: &[Statement]) -> Self {
        let loops = Vec::from_iter(body.iter().flat_map(Statement::loops));
        let (mut forward, mut backward) = (HashMap::<_, Vec<_>>::new(), HashMap::<_, Vec<_>>::new());
        let mut connect = |from: ValueId, to: ValueId| {
            forward.entry(from).or_default().push(to);
            backward.entry(to).or_default().push(from);
        };
        let statements = loops.iter().flat_map(|looped| &looped.body).chain(body);
        for statement in statements.filter(|it| !matches!(it, Statement::Loop(_))) {
            statement.args().into_iter().for_each(|arg| connect(arg, statement.results()[0]));
        }
        for looped in &loops {
            looped.reads.iter().for_each(|read| connect(read.list, read.element));
            looped.results.iter().for_each(|result| connect(result.element, result.list));
            for carry in looped.carries.iter().filter(|carry| !program.ty(carry.current).lists.is_empty()) {
                connect(carry.initial, carry.current);
                connect(carry.next, carry.current);
                connect(carry.current, carry.last);
            }
        }
        // A running sum or count is no layer.
        let is_layer = |looped: &&&Loop| {
            looped
                .carries
                .iter()
                .map(|it| program.ty(it.current))
                .any(|ty| ty.lists.is_empty() && ty.shape.elements() > 1)
        };
        let layers = || loops.iter().filter(is_layer);
        Self {
            follow_scans: reachable(&forward, layers().flat_map(|it| &it.results).map(|result| result.list)),
            lead_to_scans: reachable(&backward, layers().flat_map(|it| &it.reads).map(|read| read.list)),
        }
    }

    pub fn has_scan_below(&self, looped: &Loop) -> bool {
        looped.reads.iter().any(|read| self.follow_scans.contains(&read.list))
    }

    pub fn has_scan_above(&self, looped: &Loop) -> bool {
        looped.results.iter().any(|result| self.lead_to_scans.contains(&result.list))
    }
}
