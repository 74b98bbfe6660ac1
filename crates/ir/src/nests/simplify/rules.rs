//! The rewrites, one per line. None changes which operands a matmul rounds, except by combining weights.

use egg::{Applier, Id, PatternAst, Subst, Symbol, Var, rewrite};

use super::language::{EGraph, Fact, Facts, Head, Term, add_slice};
use crate::Op;

pub(super) type Rule = egg::Rewrite<Term, Facts>;

/// Rules that gather biases and drop what does nothing. Constants fold in the analysis.
#[rustfmt::skip]
pub(super) fn folding() -> Vec<Rule> {
    vec![
        rewrite!("bias-last"; "(+ ?b ?x)" => "(+ ?x ?b)" if fixed("?b") if varies("?x")),
        rewrite!("join-biases"; "(+ (+ ?x ?a) ?b)" => "(+ ?x (+ ?a ?b))" if multiplied("?x") if fixed("?a") if fixed("?b")),
        rewrite!("lift-left-bias"; "(+ (+ ?x ?b) ?y)" => "(+ (+ ?x ?y) ?b)" if fixed("?b") if multiplied("?x") if varies("?y")),
        rewrite!("lift-right-bias"; "(+ ?x (+ ?y ?b))" => "(+ (+ ?x ?y) ?b)" if fixed("?b") if multiplied("?y") if varies("?x")),
        rewrite!("add-zero"; "(+ ?x ?z)" => "?x" if equals("?z", 0.0) if fills("?x")),
        rewrite!("times-one"; "(* ?x ?u)" => "?x" if equals("?u", 1.0) if fills("?x")),
        rewrite!("one-times"; "(* ?u ?x)" => "?x" if equals("?u", 1.0) if fills("?x")),
        rewrite!("add-matrices"; "(+ (matmul ?x ?w) (matmul ?x ?v))" => "(matmul ?x (+ ?w ?v))" if weight("?w") if weight("?v")),
        rewrite!("centre-matrix"; "(- (matmul ?x ?w) (* (sum (matmul ?x ?w)) ?n))" => "(matmul ?x (- ?w (* (sum ?w) ?n)))" if weight("?w") if number("?n")),
    ]
}

/// Rules that push `split` towards the weights, so that unused columns are never computed.
#[rustfmt::skip]
pub(super) fn splitting() -> Vec<Rule> {
    vec![
        rewrite!("split-matmul"; "(slice ?c (matmul ?x ?w))" => "(matmul ?x (slice ?c ?w))" if weight("?w")),
        rewrite!("split-sum"; "(slice ?c (+ ?a ?b))" => "(+ (slice ?c ?a) (slice ?c ?b))" if equally_wide("?a", "?b")),
    ]
}

/// The rule that turns the matmuls of one operand into slices of a single matmul.
pub(super) fn merging() -> Vec<Rule> {
    vec![rewrite!("share-operand"; "(matmul ?x ?w)" => ShareOperand if weight("?w") if varies("?x"))]
}

fn var(name: &str) -> Var {
    name.parse().expect("variables start with a question mark")
}

fn holds(name: &str, test: impl Fn(&Fact) -> bool) -> impl Fn(&mut EGraph, Id, &Subst) -> bool {
    let var = var(name);
    move |egraph, _, found| test(&egraph[found[var]].data)
}

fn fixed(name: &str) -> impl Fn(&mut EGraph, Id, &Subst) -> bool {
    holds(name, |fact| fact.fixed)
}

fn varies(name: &str) -> impl Fn(&mut EGraph, Id, &Subst) -> bool {
    holds(name, |fact| !fact.fixed)
}

fn multiplied(name: &str) -> impl Fn(&mut EGraph, Id, &Subst) -> bool {
    holds(name, |fact| fact.holds_product)
}

fn equals(name: &str, value: f64) -> impl Fn(&mut EGraph, Id, &Subst) -> bool {
    holds(name, move |fact| fact.constant == Some(value))
}

fn number(name: &str) -> impl Fn(&mut EGraph, Id, &Subst) -> bool {
    holds(name, |fact| fact.fixed && fact.shape.0.is_empty())
}

fn weight(name: &str) -> impl Fn(&mut EGraph, Id, &Subst) -> bool {
    holds(name, is_dense_weight)
}

fn is_dense_weight(fact: &Fact) -> bool {
    fact.fixed && fact.shape.0.len() == 2
}

/// The variable already has the shape of the whole match, so no broadcast is lost.
fn fills(name: &str) -> impl Fn(&mut EGraph, Id, &Subst) -> bool {
    let var = var(name);
    move |egraph, class, found| egraph[found[var]].data.shape == egraph[class].data.shape
}

fn equally_wide(a: &str, b: &str) -> impl Fn(&mut EGraph, Id, &Subst) -> bool {
    let (a, b) = (var(a), var(b));
    move |egraph, _, found| egraph[found[a]].data.shape.0.last() == egraph[found[b]].data.shape.0.last()
}

struct ShareOperand;

impl Applier<Term, Facts> for ShareOperand {
    fn apply_one(
        &self,
        egraph: &mut EGraph,
        class: Id,
        found: &Subst,
        _: Option<&PatternAst<Term>>,
        _: Symbol,
    ) -> Vec<Id> {
        let (x, own) = (found[var("?x")], found[var("?w")]);
        let matmuls =
            egraph.classes().flat_map(|class| &class.nodes).filter(|term| term.0 == Head::Op(Op::MatMul));
        let mut matrices: Vec<_> = matmuls.filter(|term| term.1[0] == x).map(|term| term.1[1]).collect();
        let is_joined = |matrix: Id| egraph[matrix].iter().any(|term| term.0 == Head::Op(Op::Concat));
        matrices.retain(|&matrix| is_dense_weight(&egraph[matrix].data) && !is_joined(matrix));
        matrices.sort();
        if matrices.len() < 2 || !matrices.contains(&own) {
            return Vec::new();
        }
        let width = |matrix: &Id| egraph[*matrix].data.shape.width();
        let (start, width) =
            (matrices.iter().take_while(|&&matrix| matrix != own).map(width).sum(), width(&own));
        let joined = egraph.add(Term(Head::Op(Op::Concat), matrices));
        let matmul = egraph.add(Term(Head::Op(Op::MatMul), vec![x, joined]));
        let part = add_slice(egraph, start, width, matmul);
        egraph.union(class, part).then_some(class).into_iter().collect()
    }
}
