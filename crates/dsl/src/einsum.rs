//! Contractions of any tensors, as rearrangements and matmuls.

use std::collections::BTreeMap;

use wavefold_ir::Layout;

use crate::axes::Keep;
use crate::composite::{broadcast_shapes, composite, demand};
use crate::limits::element_count;
use crate::tensor::Tensor;

const REMEDY: &str = "write a letter for each dimension, as in \"ij,jk->ik\", and `...` for any leading ones";

/// The name of a dimension.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Label {
    /// One of those that `...` stands for, counted from their end.
    Unnamed(usize),
    /// One that the equation writes out.
    Letter(char),
}

/// A tensor whose elements are found by labels. Dimensions of length 1 have none, and so broadcast.
struct Factor {
    tensor: Tensor,
    labels: Vec<Label>,
    /// The length and the stride of each label.
    layout: BTreeMap<Label, (usize, usize)>,
}

impl Factor {
    /// A label that occurs twice runs along a diagonal.
    fn new(tensor: Tensor, labels: &[Label], lengths: &[usize]) -> Self {
        let mut factor = Self { tensor, labels: Vec::new(), layout: BTreeMap::new() };
        for (at, (&label, &length)) in
            labels.iter().zip(lengths).enumerate().filter(|(_, (_, length))| **length > 1)
        {
            if !factor.has(&label) {
                factor.labels.push(label);
            }
            factor.layout.entry(label).or_insert((length, 0)).1 += element_count(&lengths[at + 1..]);
        }
        factor
    }

    fn has(&self, label: &Label) -> bool {
        self.layout.contains_key(label)
    }

    fn those(&self, is_wanted: impl Fn(&Label) -> bool) -> Vec<Label> {
        self.labels.iter().copied().filter(is_wanted).collect()
    }

    fn lengths(&self, labels: &[Label]) -> Vec<usize> {
        labels.iter().map(|label| self.layout[label].0).collect()
    }

    fn size(&self, labels: &[Label]) -> usize {
        element_count(&self.lengths(labels))
    }

    /// The tensor with these dimensions. Those that it lacks have length 1.
    fn arranged(&self, labels: &[Label]) -> Tensor {
        let dimensions = labels.iter().map(|label| self.layout.get(label).copied().unwrap_or((1, 0)));
        self.tensor.laid_out(Layout { start: 0, dimensions: dimensions.collect() })
    }

    /// The sum over all labels that are not needed.
    fn summed(self, is_needed: impl Fn(&Label) -> bool) -> Self {
        let (kept, summed) = (self.those(&is_needed), self.those(|label| !is_needed(label)));
        if summed.is_empty() {
            return self;
        }
        let labels = [&kept[..], &summed].concat();
        let sum = self.arranged(&labels).sum(Keep(kept.len()..labels.len()));
        Self::new(sum, &kept, &self.lengths(&kept))
    }

    /// The product, summed over the shared labels that are not needed. Those that are become the matrix's blocks.
    fn times(self, matrix: Self, is_needed: impl Fn(&Label) -> bool) -> Self {
        let (rows, columns) =
            (self.those(|label| !matrix.has(label)), matrix.those(|label| !self.has(label)));
        let inner = self.those(|label| matrix.has(label) && !is_needed(label));
        if inner.is_empty() {
            let labels = [&self.labels[..], &columns].concat();
            let first = labels.iter().position(|label| matrix.has(label)).unwrap_or(labels.len());
            let product = self.arranged(&labels) * matrix.arranged(&labels[first..]);
            return Self::new(
                product,
                &labels,
                &[self.lengths(&self.labels), matrix.lengths(&columns)].concat(),
            );
        }
        let blocks = self.those(|label| matrix.has(label) && is_needed(label));
        let sizes = [self.size(&blocks), self.size(&inner), matrix.size(&columns)];
        let left = self.arranged(&[&rows[..], &blocks, &inner].concat());
        let left = left.reshape([self.lengths(&rows), vec![sizes[0] * sizes[1]]].concat());
        let right = matrix.arranged(&[&blocks[..], &inner, &columns].concat());
        let product = left.matmul(right.reshape(&sizes[usize::from(blocks.is_empty())..]));
        let lengths = [self.lengths(&rows), self.lengths(&blocks), matrix.lengths(&columns)].concat();
        Self::new(product, &[rows, blocks, columns].concat(), &lengths)
    }
}

/// The labels of one term, if it has only letters and at most one `...`, which stands for `unnamed(letters)` dimensions.
pub fn parse_term(term: &str, unnamed: impl FnOnce(usize) -> usize) -> Option<Vec<Label>> {
    let letters = |text: &str| -> Option<Vec<_>> {
        text.chars().map(|letter| letter.is_alphabetic().then_some(Label::Letter(letter))).collect()
    };
    let Some((front, back)) = term.split_once("...") else { return letters(term) };
    let (front, back) = (letters(front)?, letters(back)?);
    let middle = (0..unnamed(front.len() + back.len())).rev().map(Label::Unnamed).collect();
    Some([front, middle, back].concat())
}

/// The labels of the result. Without `->`, they are `...` and then the letters that occur once, in alphabetical order.
pub fn result_labels(term: Option<&str>, inputs: &[Vec<Label>]) -> Option<Vec<Label>> {
    let all = inputs.concat();
    let count = |labels: &[Label], label: &Label| labels.iter().filter(|&other| other == label).count();
    let unnamed = (0..).take_while(|&back| all.contains(&Label::Unnamed(back))).count();
    let Some(term) = term else {
        let is_free = |label: &Label| matches!(label, Label::Letter(_)) && count(&all, label) == 1;
        let mut letters = Vec::from_iter(all.iter().copied().filter(is_free));
        letters.sort();
        return Some((0..unnamed).rev().map(Label::Unnamed).chain(letters).collect());
    };
    parse_term(term, |_| unnamed)
        .filter(|labels| labels.iter().all(|label| all.contains(label) && count(labels, label) == 1))
}

/// Multiplies from left to right, and sums over each label as soon as nothing later has it.
fn contract(operation: &str, operands: &[Tensor], inputs: &[Vec<Label>], output: &[Label]) -> Option<Tensor> {
    let (mut factors, mut lengths) = (Vec::new(), BTreeMap::new());
    for (&operand, labels) in operands.iter().zip(inputs) {
        let shape = operand.dims()?;
        for (label, &length) in labels.iter().zip(&shape).filter(|(_, length)| **length > 1) {
            let rule = format!("`{operation}` needs equal lengths, or 1, in dimensions that belong together");
            demand(*lengths.entry(label).or_insert(length) == length, &rule, operands, REMEDY)?;
        }
        factors.push(Factor::new(operand, labels, &shape));
    }
    let mut product: Option<Factor> = None;
    while !factors.is_empty() {
        let next = factors.remove(0);
        let is_needed =
            |label: &Label| output.contains(label) || factors.iter().any(|later| later.has(label));
        product = Some(match product {
            None => next.summed(is_needed),
            Some(left) => {
                let right = next.summed(|label| is_needed(label) || left.has(label));
                left.summed(|label| is_needed(label) || right.has(label)).times(right, is_needed)
            }
        });
    }
    let dtype = operands.iter().map(|operand| operand.dtype()).reduce(|a, b| a.promoted(b))?;
    let result = product?.arranged(output);
    Some(if dtype.is_float() { result } else { result.coerced(dtype) })
}

impl Tensor {
    /// A sum of products in Einstein's notation, as in `Tensor::einsum("hk,hkv->hv", [query, state])`.
    ///
    /// Operands are multiplied from left to right, each as the matrix of a matmul, so put weights after data.
    #[track_caller]
    pub fn einsum(equation: &str, operands: impl IntoIterator<Item = Self>) -> Self {
        let operands = Vec::from_iter(operands);
        composite(|| {
            let text: String = equation.split_whitespace().collect();
            let (left, right) =
                text.split_once("->").map_or((&*text, None), |(left, right)| (left, Some(right)));
            let (terms, mut inputs) = (Vec::from_iter(left.split(',')), Vec::new());
            let rule = format!("`einsum` of {equation:?} needs {} operands", terms.len());
            demand(terms.len() == operands.len(), &rule, &operands, REMEDY)?;
            for (term, &operand) in terms.into_iter().zip(&operands) {
                let rank = operand.dims()?.len();
                let labels =
                    parse_term(term, |named| rank.saturating_sub(named)).filter(|it| it.len() == rank);
                let rule = format!("`einsum` needs {term:?} to name each dimension of its operand");
                demand(labels.is_some(), &rule, &[operand], REMEDY)?;
                inputs.push(labels?);
            }
            let output = result_labels(right, &inputs);
            let rule =
                format!("the result of `einsum` {equation:?} needs different letters that its operands have");
            demand(output.is_some(), &rule, &operands, REMEDY)?;
            contract("einsum", &operands, &inputs, &output?)
        })
    }

    /// PyTorch's `@`: products of the matrices in the last two dimensions, while the others broadcast. A vector counts
    /// as one row on the left, and as one column on the right.
    #[track_caller]
    pub fn batch_matmul(self, other: Self) -> Self {
        composite(|| {
            let (left, right) = (self.dims()?, other.dims()?);
            let batch = |shape: &[usize]| shape[..shape.len().saturating_sub(2)].to_vec();
            let inner = right.get(right.len().saturating_sub(2));
            let fits = inner.is_some() && left.last() == inner;
            let rule =
                "`batch_matmul` needs [..., m, k] and [..., k, n], with leading dimensions that broadcast";
            let remedy = "`t()` transposes matrices";
            demand(
                fits && broadcast_shapes(&batch(&left), &batch(&right)).is_some(),
                rule,
                &[self, other],
                remedy,
            )?;
            let equation = match (left.len(), right.len()) {
                (_, 2) => return Some(self.matmul(other)),
                (_, 1) => "...k,k->...",
                (1, _) => "k,...kn->...n",
                _ => "...mk,...kn->...mn",
            };
            Some(Self::einsum(equation, [self, other]))
        })
    }
}
