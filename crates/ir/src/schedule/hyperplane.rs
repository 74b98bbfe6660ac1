//! The search for a normal and per-nest offsets that put every dependence at least one hyperplane back.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use petgraph::unionfind::UnionFind;

use super::{Member, Wavefront};
use crate::Extent;
use crate::nests::{Dependence, NestId, Nests};

const LARGEST_SLOPE: usize = 3;
const MOST_SKEWED_AXES: usize = 6;

/// The axes that enclosing loops have bound in each nest, outermost first.
pub(super) type Bound = BTreeMap<NestId, Vec<usize>>;

/// Axes of several nests that dependences map onto each other, and which must therefore advance together.
pub(super) struct Classes {
    first: HashMap<NestId, usize>,
    sets: UnionFind<usize>,
    /// The classes along which some dependence reaches back.
    pub carrying: BTreeSet<usize>,
}

impl Classes {
    pub fn new(nests: &Nests, group: &[NestId], dependences: &[&Dependence]) -> Self {
        let (mut first, mut count) = (HashMap::new(), 0);
        for &nest in group {
            first.insert(nest, count);
            count += nests.nests[nest].axes.len();
        }
        let (mut sets, mut shifted) = (UnionFind::new(count), Vec::new());
        for dependence in dependences {
            for (position, index) in dependence.point.iter().enumerate() {
                if let Some((axis, shift)) = index.as_shifted_axis() {
                    sets.union(first[&dependence.producer] + position, first[&dependence.consumer] + axis);
                    shifted.extend((shift != 0).then_some(first[&dependence.consumer] + axis));
                }
            }
        }
        Self { carrying: shifted.into_iter().map(|axis| sets.find(axis)).collect(), first, sets }
    }

    pub fn of(&self, nest: NestId, axis: usize) -> usize {
        self.sets.find(self.first[&nest] + axis)
    }
}

/// The wavefront of `group` with the smallest normal. `dependences` are those within the group.
pub(super) fn find(
    nests: &Nests,
    group: &[NestId],
    dependences: &[&Dependence],
    bound: &Bound,
) -> Option<Wavefront> {
    let classes = Classes::new(nests, group, dependences);
    let carrying: Vec<_> = classes.carrying.iter().copied().collect();
    if carrying.len() > MOST_SKEWED_AXES {
        return None;
    }
    let mut slopes = vec![Vec::new()];
    for _ in &carrying {
        let longer = |start: &Vec<i64>| {
            (0..=LARGEST_SLOPE as i64).map(|slope| [&start[..], &[slope]].concat()).collect::<Vec<_>>()
        };
        slopes = slopes.iter().flat_map(longer).collect();
    }
    slopes.sort_by_key(|slopes| slopes.iter().sum::<i64>());
    slopes.iter().find_map(|slopes| {
        let member = |&nest: &NestId| {
            let bound = bound.get(&nest).cloned().unwrap_or_default();
            let slope =
                |axis| carrying.binary_search(&classes.of(nest, axis)).map_or(0, |class| slopes[class]);
            let normal: Vec<_> = (0..nests.nests[nest].axes.len()).map(slope).collect();
            let sweep = sweep_axis(nests, nest, &normal);
            let is_parallel = dependences.is_empty() && group.len() == 1;
            (sweep.is_some() || is_parallel).then_some(Member { nest, bound, normal, offset: 0, sweep })
        };
        with_offsets(Wavefront { members: group.iter().map(member).collect::<Option<_>>()? }, dependences)
    })
}

/// Prefers the axis most like time: weights do not vary along it, and it is long.
fn sweep_axis(nests: &Nests, nest: NestId, normal: &[i64]) -> Option<usize> {
    let nest = &nests.nests[nest];
    let varying = nest.varying_axes();
    (0..normal.len()).filter(|&axis| normal[axis] == 1).max_by_key(|axis| {
        let length = match nest.axes[*axis].extent {
            Extent::Fixed(length) => length,
            Extent::Named(_) => usize::MAX,
        };
        (nest.matmuls().all(|(_, _, matrix)| !varying[matrix].contains(axis)), length)
    })
}

/// Delays consumers until every lag is positive: a longest-path search that a positive cycle defeats.
fn with_offsets(mut wavefront: Wavefront, dependences: &[&Dependence]) -> Option<Wavefront> {
    for _ in 0..=wavefront.members.len() {
        let mut is_settled = true;
        for dependence in dependences {
            let shortfall = 1 - wavefront.lag(dependence)?;
            if shortfall > 0 {
                wavefront.members.iter_mut().find(|member| member.nest == dependence.consumer)?.offset +=
                    shortfall;
                is_settled = false;
            }
        }
        if is_settled {
            return Some(wavefront);
        }
    }
    None
}
