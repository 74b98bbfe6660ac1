//! Every rule fires on some cell, and every term that it calls equal has the same value.

use super::*;
use crate::{Argument, Binary, DType, Id as _, Number, Reduction, Scalar, Shape, apply};

/// Parses a term over rows `x`, `y`, weight rows `a`, `b`, matrices `w`, `v`, numbers and `columns`.
fn parse(egraph: &mut EGraph, tokens: &mut std::slice::Iter<&str>) -> Id {
    let token = *tokens.next().unwrap();
    let read = |dimensions: &[usize], fixed| {
        Head::Read(NodeId::new(token.as_bytes()[0].into()), Shape(dimensions.to_vec()), DType::F32, fixed)
    };
    let (head, arity) = match token {
        "x" | "y" => (read(&[4], false), 0),
        "a" | "b" => (read(&[4], true), 0),
        "w" | "v" => (read(&[4, 4], true), 0),
        "columns" => (Head::Columns(1, 2), 0),
        "slice" => (Head::Slice, 2),
        "matmul" => (Head::Op(Op::MatMul), 2),
        "+" => (Head::Op(Op::Binary(Binary::Add)), 2),
        "-" => (Head::Op(Op::Binary(Binary::Sub)), 2),
        "sum" => (Head::Op(Op::Reduce(Reduction::Sum)), 1),
        "*" => (Head::Op(Op::Binary(Binary::Mul)), 2),
        number => (Head::Op(Op::Constant(Number::new(number.parse().unwrap()), Shape::default())), 0),
    };
    let args = (0..arity).map(|_| parse(egraph, tokens)).collect();
    egraph.add(Term(head, args))
}

fn evaluate(
    egraph: &EGraph,
    best: &Extractor<egg::AstSize, Term, language::Facts>,
    class: Id,
    term: &Term,
) -> Vec<f64> {
    let shape = &egraph[class].data.shape;
    let (op, args) = match (&term.0, &term.1[..]) {
        (Head::Read(id, ..), _) => {
            return (0..shape.elements()).map(|at| ((id.index() * 31 + at) as f64).sin()).collect();
        }
        (Head::Columns(..), _) => return Vec::new(),
        (Head::Op(op), args) => (op.clone(), args),
        (Head::Slice, args) => {
            (Op::Slice { start: first_column(egraph, args[0]), width: shape.width() }, &args[1..])
        }
    };
    let values = |&arg: &Id| evaluate(egraph, best, arg, best.find_best_node(arg));
    let data =
        Vec::from_iter(args.iter().map(|arg| Vec::from_iter(values(arg).into_iter().map(Scalar::from))));
    let args = args.iter().zip(&data).map(|(&arg, data)| Argument {
        shape: &egraph[arg].data.shape,
        dtype: DType::F32,
        data,
    });
    apply(&op, &Vec::from_iter(args), shape).unwrap().into_iter().map(Scalar::float).collect()
}

fn first_column(egraph: &EGraph, columns: Id) -> usize {
    let Head::Columns(start, _) = egraph[columns].nodes[0].0 else { panic!("not columns") };
    start
}

#[test]
fn each_rule_fires_and_keeps_meaning() {
    let cells = [
        "+ a x",
        "+ + matmul x w a b",
        "+ + matmul x w a + matmul y v b",
        "+ * 1 * x 1 0",
        "* x + 2 3",
        "- matmul x w * sum matmul x w 0.25",
        "+ matmul x w matmul x v",
        "slice columns + matmul x w b",
        "* matmul x w matmul x v",
    ];
    for rule in [rules::folding(), rules::splitting(), rules::merging()].concat() {
        let mut fired = false;
        for cell in cells.into_iter().chain(["slice columns matmul x w"]) {
            let mut egraph = EGraph::default();
            parse(&mut egraph, &mut cell.split(' ').collect::<Vec<_>>().iter());
            let runner = Runner::default().with_egraph(egraph).with_iter_limit(2).run([&rule]);
            fired |= !runner.iterations[0].applied.is_empty();
            let best = Extractor::new(&runner.egraph, egg::AstSize);
            for class in runner.egraph.classes() {
                let values: Vec<_> =
                    class.iter().map(|term| evaluate(&runner.egraph, &best, class.id, term)).collect();
                for value in &values {
                    assert_eq!(value.len(), values[0].len(), "{} on {cell}", rule.name);
                    assert!(
                        value.iter().zip(&values[0]).all(|(a, b)| (a - b).abs() < 1e-12),
                        "{} on {cell}",
                        rule.name
                    );
                }
            }
        }
        assert!(fired, "no cell exercises {}", rule.name);
    }
}
