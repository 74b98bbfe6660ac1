//! Fuses matmuls with the additions that follow them, so that their sums go into one accumulator.
//!
//! ```text
//! v3 = matmul x, w
//! v4 = matmul h, u    =>    v6 = b + matmul(x, w) + matmul(h, u)
//! v5 = add v3, v4           v3, v4 and v5 are absorbed: nothing computes them on their own
//! v6 = add v5, b
//! ```
//!
//! Only a value with a single use is absorbed, so no work is repeated. What one accumulator can take beyond that is for
//! the back end to say.

use super::{Nest, NodeId};
use crate::{Arena, Binary, Op};

/// A value that is the sum of some matmuls and at most one other value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Accumulation {
    /// At least one, in the order in which the cell adds them.
    pub matmuls: Vec<NodeId>,
    /// What the accumulator starts from, instead of zero.
    pub addend: Option<NodeId>,
}

/// The accumulations of a cell. A matmul that joins no addition is one by itself.
#[derive(Clone, Debug)]
pub struct Accumulations {
    found: Arena<NodeId, Option<Accumulation>>,
    /// The addition that absorbs each value.
    absorbed_by: Arena<NodeId, Option<NodeId>>,
}

impl Accumulations {
    /// Grows each as far as the back end `accepts`. That is given an addition, the arguments that it would absorb, and
    /// the accumulation that it would become.
    pub fn new(nest: &Nest, accepts: impl Fn(NodeId, &[NodeId], &Accumulation) -> bool) -> Self {
        let uses = nest.use_counts();
        let mut all = Self { found: nest.cell.map(|_| None), absorbed_by: nest.cell.map(|_| None) };
        for (id, node) in nest.cell.iter() {
            match (node.op(), node.args()) {
                (Some(Op::MatMul), _) => {
                    all.found[id] = Some(Accumulation { matmuls: vec![id], addend: None })
                }
                (Some(Op::Binary(Binary::Add)), &[a, b]) => {
                    let ways: [&[NodeId]; 3] = [&[a, b], &[b], &[a]];
                    let chosen = ways.into_iter().find_map(|parts| {
                        parts.iter().all(|&part| uses[part] == 1).then_some(())?;
                        all.absorbing([a, b], parts).filter(|sum| accepts(id, parts, sum)).zip(Some(parts))
                    });
                    if let Some((sum, parts)) = chosen {
                        all.found[id] = Some(sum);
                        parts.iter().for_each(|&part| all.absorbed_by[part] = Some(id));
                    }
                }
                _ => {}
            }
        }
        all
    }

    /// The accumulation whose result is this value. None for a value that is absorbed.
    pub fn get(&self, value: NodeId) -> Option<&Accumulation> {
        self.found[value].as_ref().filter(|_| self.absorbed_by[value].is_none())
    }

    /// The value at which one is computed: the result of the accumulation that absorbs it, or else itself.
    pub fn computed_at(&self, value: NodeId) -> NodeId {
        self.absorbed_by[value].map_or(value, |sum| self.computed_at(sum))
    }

    /// The sum of two arguments, if `parts` of them are accumulations and at most one addend remains.
    fn absorbing(&self, args: [NodeId; 2], parts: &[NodeId]) -> Option<Accumulation> {
        let (mut matmuls, mut addends) = (Vec::new(), Vec::new());
        for arg in args {
            if parts.contains(&arg) {
                let part = self.found[arg].as_ref()?;
                matmuls.extend(&part.matmuls);
                addends.extend(part.addend);
            } else {
                addends.push(arg);
            }
        }
        (addends.len() <= 1).then(|| Accumulation { matmuls, addend: addends.pop() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nests::fixtures::Sketch;

    /// The header's cell, with `x·w`, `h·u`, their sum, the bias and the result.
    fn gate() -> (Sketch, [NodeId; 5]) {
        let mut sketch = Sketch::new();
        let [x, h, bias] = [(); 3].map(|()| sketch.given(&[4]));
        let [xw, hu] = [x, h].map(|left| sketch.matmul(left));
        let both = sketch.add(xw, hu);
        let result = sketch.add(both, bias);
        sketch.output(result);
        (sketch, [xw, hu, both, bias, result])
    }

    fn sum(matmuls: &[NodeId], addend: Option<NodeId>) -> Accumulation {
        Accumulation { matmuls: matmuls.into(), addend }
    }

    #[test]
    fn matmuls_and_a_bias_share_one_accumulator() {
        let (sketch, [xw, hu, both, bias, result]) = gate();
        let all = Accumulations::new(sketch.nest(), |_, _, _| true);
        assert_eq!(all.get(result), Some(&sum(&[xw, hu], Some(bias))));
        assert_eq!([xw, hu, both].map(|part| (all.get(part), all.computed_at(part))), [(None, result); 3]);
        assert_eq!(all.computed_at(bias), bias);
    }

    #[test]
    fn with_one_matmul_each_the_later_starts_from_the_earlier() {
        let (sketch, [xw, hu, both, _, result]) = gate();
        let all = Accumulations::new(sketch.nest(), |_, _, sum| sum.matmuls.len() == 1);
        assert_eq!(all.get(xw), Some(&sum(&[xw], None)));
        assert_eq!(all.get(both), Some(&sum(&[hu], Some(xw))));
        assert_eq!(all.get(result), None);
    }

    #[test]
    fn a_matmul_with_another_use_is_not_absorbed() {
        let (mut sketch, [xw, hu, both, ..]) = gate();
        sketch.output(hu);
        let all = Accumulations::new(sketch.nest(), |_, _, _| true);
        assert_eq!((all.get(hu), all.get(both)), (Some(&sum(&[hu], None)), Some(&sum(&[xw], Some(hu)))));

        let doubled = sketch.matmul(both);
        let twice = sketch.add(doubled, doubled);
        assert_eq!(Accumulations::new(sketch.nest(), |_, _, _| true).get(twice), None);
    }
}
