//! Writes terms as CUDA, for the few elements that a thread has.

use std::collections::HashMap;

use wavefold_ir::nests::NodeId;
use wavefold_ir::{DType, Op};

use super::index::{Atom, Index, Inside};
use super::terms::{Place, Term, TermId, Terms};
use crate::cell::lanes;
use crate::cuda::{Expr, exprs, literal, number_type, wf};
use crate::emit::{KernelBuilder, split_index};

/// The parameter of a function of the lane. No variable can have this name.
const LANE: &str = "nth";

/// Gives the address of a computed value that is in memory, at a point.
pub(crate) type Homes<'h> = &'h dyn Fn(&mut KernelBuilder, NodeId, &[Expr]) -> Expr;

/// The elements that one thread has.
pub(crate) struct Domain<'d> {
    pub lanes: usize,
    /// The point, apart from these axes.
    pub point: &'d [Expr],
    pub axes: &'d [usize],
    /// The point's position along those is the sum of these two.
    pub first_point: Expr,
    pub further_points: Index,
    /// That position must be below this, if that is in doubt.
    pub end: Option<Expr>,
    /// What else must hold for an element to exist.
    pub guards: Vec<Inside>,
}

/// It declares the names that it needs in the block that is open, and so must not outlive that.
pub(crate) struct Printer<'p> {
    pub point: Vec<Expr>,
    /// Whether the lane has an element. If not, it loads zeros and stores nothing.
    pub exists: Expr,
    terms: &'p Terms,
    homes: Homes<'p>,
    lanes: usize,
    /// The indices that stand for the terms' variables.
    bindings: HashMap<&'static str, Index>,
    values: HashMap<TermId, Expr>,
    named: Vec<(Expr, Expr)>,
}

fn varies(expr: &Expr) -> bool {
    *expr == LANE.into() || expr.parts().into_iter().any(varies)
}

fn of_lane(expr: Expr) -> Expr {
    Expr::Lambda(LANE.into(), expr.into())
}

/// An address in each lane: `first + lane · pitch + further`. The last is a constant in each lane.
struct Strided {
    first: Expr,
    pitch: Expr,
    further: Expr,
}

impl<'p> Printer<'p> {
    pub fn new(code: &mut KernelBuilder, terms: &'p Terms, homes: Homes<'p>, domain: Domain) -> Self {
        let (bindings, values, named) = Default::default();
        let Domain { lanes, axes, .. } = domain;
        let mut printer = Self {
            point: domain.point.into(),
            exists: true.into(),
            terms,
            homes,
            lanes,
            bindings,
            values,
            named,
        };
        let further = printer.sum(code, &domain.further_points);
        let position = printer.name(code, "point", domain.first_point + further);
        let mut point = domain.point.to_vec();
        split_index(code, &terms.nest, axes, position.clone(), &mut point);
        axes.iter().for_each(|&axis| printer.point[axis] = printer.name(code, "index", point[axis].clone()));
        let guards = Vec::from_iter(domain.guards.iter().map(|guard| printer.condition(code, guard)));
        let exists = Expr::all(domain.end.map(|end| position.less(end)).into_iter().chain(guards));
        printer.exists = printer.name(code, "exists", exists);
        printer
    }

    pub fn bind(&mut self, variable: &'static str, index: Index) {
        self.bindings.insert(variable, index);
    }

    /// From now on, a lane exists only where the number at a place is not 0.
    pub fn require(&mut self, code: &mut KernelBuilder, place: &Place) {
        let guard = self.load(code, place, DType::F32);
        let holds = code.constant("guard", guard).dot("at").at(LANE).equals(0).equals(false);
        self.exists = self.exists.clone().and(holds);
    }

    /// Gives a term that it cannot compute itself.
    pub fn set(&mut self, term: TermId, value: Expr) {
        self.values.insert(term, value);
    }

    /// The lanes of a number, which may depend on the lane.
    pub fn each(&self, number: Expr) -> Expr {
        wf("each").of(exprs![self.lanes]).call(vec![of_lane(number)])
    }

    /// The lanes of a constant.
    pub fn filled(&self, dtype: DType, number: Expr) -> Expr {
        wf("Lanes").of(exprs![self.lanes, number_type(dtype)]).call(vec![number])
    }

    /// The lanes of a term.
    pub fn value(&mut self, code: &mut KernelBuilder, root: TermId) -> Expr {
        if let Some(known) = self.values.get(&root) {
            return known.clone();
        }
        // In their order, since a long chain would exhaust the stack.
        for term in self.terms.users([root]).into_keys() {
            if !self.values.contains_key(&term) {
                let value = self.compute(code, term);
                self.values.insert(term, value);
            }
        }
        self.values[&root].clone()
    }

    /// Starts all the loads that some terms need, so that they are under way together.
    pub fn load_for(&mut self, code: &mut KernelBuilder, roots: impl IntoIterator<Item = TermId>) {
        for term in self.terms.users(roots).into_keys() {
            if let Term::Load(_) = self.terms.elements[term].term {
                self.value(code, term);
            }
        }
    }

    pub fn load(&mut self, code: &mut KernelBuilder, place: &Place, dtype: DType) -> Expr {
        let (is_in_memory, fill) = self.otherwise(code, place);
        let fill = self.exists.clone().select(fill.unwrap_or(0.into()), 0.into());
        let Some(Strided { first, pitch, further }) = self.address(code, place) else {
            return self.each(number_type(dtype).call(vec![fill]));
        };
        let (exists, address) =
            (self.exists.clone().and(is_in_memory), first + Expr::from(LANE) * pitch + further);
        self.each(wf("load_or").call(exprs![exists, address, fill]))
    }

    /// Stores the lanes of a value in a tensor, where they exist and a condition holds.
    pub fn store(
        &mut self,
        code: &mut KernelBuilder,
        value: Expr,
        tensor: Expr,
        index: &Index,
        condition: Expr,
    ) {
        let Strided { first, pitch, further } = self.strided(code, tensor, index);
        let (exists, address) =
            (self.exists.clone().and(condition), first + Expr::from(LANE) * pitch + further);
        code.run(wf("store_each").call(vec![value, of_lane(exists), of_lane(address)]));
    }

    /// [`exists`](Self::exists) as a function of the lane.
    pub fn exists_in_lane(&self) -> Expr {
        of_lane(self.exists.clone())
    }

    /// Whether a value is 0 in any lane that exists.
    pub fn has_zero(&self, value: Expr) -> Expr {
        wf("has_zero").call(vec![value, self.exists_in_lane()])
    }

    /// An index in one lane.
    pub fn index(&mut self, code: &mut KernelBuilder, index: &Index) -> Expr {
        self.sum(code, &self.bound(index))
    }

    /// Whether a condition holds in one lane.
    pub fn condition(&mut self, code: &mut KernelBuilder, inside: &Inside) -> Expr {
        let index = self.index(code, &inside.of);
        self.name(code, "is inside", wf("is_inside").call(exprs![index, inside.count]))
    }

    fn compute(&mut self, code: &mut KernelBuilder, id: TermId) -> Expr {
        let Terms { nest, elements, .. } = self.terms;
        let (term, node) = (&elements[id].term, elements[id].node);
        let (dtype, args) =
            (nest.cell[node].dtype, Vec::from_iter(term.args().iter().map(|arg| self.values[arg].clone())));
        let value = match term {
            Term::Load(Place::Constant(number)) => return self.filled(dtype, literal(number.scalar, dtype)),
            Term::Load(place) => self.load(code, place, dtype),
            Term::Apply(Op::Check(_), _) => return args[0].clone(),
            Term::Apply(op, _) => lanes::elementwise(code.context, op, dtype, args),
            Term::Choice(inside, _) => {
                let [yes, no] = [0, 1].map(|side| args[side].dot("at").at(LANE));
                let chosen = self.condition(code, inside).select(yes, no);
                self.each(chosen)
            }
            Term::Number(index) => {
                let number = wf("Index").call(vec![self.index(code, index)]);
                self.each(number)
            }
            Term::Total(_) => unreachable!("the generator has set each total"),
        };
        code.constant(&lanes::name(code.context, nest, node), value)
    }

    /// Whether the element is in memory, and what it is if not.
    fn otherwise(&mut self, code: &mut KernelBuilder, place: &Place) -> (Expr, Option<Expr>) {
        match place {
            Place::Memory(..) => (true.into(), None),
            Place::Constant(number) if number.get().to_bits() == 0 => (false.into(), Some(0.into())),
            Place::Constant(number) => (false.into(), Some(literal(number.scalar, number.dtype))),
            Place::Choice(inside, sides) => {
                let condition = self.condition(code, inside);
                let [(yes, first), (no, second)] = sides.each_ref().map(|side| self.otherwise(code, side));
                let is_in_memory = if no.as_bool() == Some(false) {
                    condition.clone().and(yes)
                } else {
                    condition.clone().select(yes, no)
                };
                (
                    is_in_memory,
                    [first, second].into_iter().flatten().reduce(|yes, no| condition.clone().select(yes, no)),
                )
            }
        }
    }

    /// Where the element is, if it is in memory.
    fn address(&mut self, code: &mut KernelBuilder, place: &Place) -> Option<Strided> {
        match place {
            Place::Memory(node, index) => {
                let tensor = match self.terms.nest.cell[*node].source() {
                    Some(source) => code.source(source, &self.point),
                    None => (self.homes)(code, *node, &self.point),
                };
                Some(self.strided(code, tensor, index))
            }
            Place::Constant(_) => None,
            Place::Choice(inside, sides) => {
                let condition = self.condition(code, inside);
                let sides = sides.each_ref().map(|side| self.address(code, side));
                sides.into_iter().flatten().reduce(|yes, no| Strided {
                    first: self.name(code, "source", condition.clone().select(yes.first, no.first)),
                    pitch: self.name(code, "pitch", condition.clone().select(yes.pitch, no.pitch)),
                    further: condition.clone().select(yes.further, no.further),
                })
            }
        }
    }

    /// The lane's own terms come last, so that they can be the constant of a load or a store.
    fn strided(&mut self, code: &mut KernelBuilder, tensor: Expr, index: &Index) -> Strided {
        let mut index = unwrapped(&self.bound(index));
        let pitch = index.terms.remove(&Atom::Lane(self.lanes as i64)).unwrap_or(0);
        let lane = Index::lane(self.lanes);
        let further = Index {
            terms: index.terms.extract_if(.., |atom, _| atom.unit_in(&lane).is_some()).collect(),
            offset: 0,
        };
        let first =
            self.name(code, "tensor", tensor) + self.sum(code, &index.without_offset()) + index.offset;
        Strided {
            first: self.name(code, "address", first),
            pitch: pitch.into(),
            further: self.sum(code, &further),
        }
    }

    fn bound(&self, index: &Index) -> Index {
        if self.bindings.is_empty() {
            index.clone()
        } else {
            index.substituted(&|name| self.bindings.get(name).cloned())
        }
    }

    fn sum(&mut self, code: &mut KernelBuilder, index: &Index) -> Expr {
        let index = unwrapped(index);
        let terms = index.terms.iter().map(|(atom, &factor)| self.atom(code, atom) * factor);
        terms.fold(Expr::Int(0), |sum, term| sum + term) + index.offset
    }

    fn atom(&mut self, code: &mut KernelBuilder, atom: &Atom) -> Expr {
        let value = match atom {
            Atom::Variable { name, .. } => return Expr::Name(name.to_string()),
            Atom::Lane(_) => return LANE.into(),
            Atom::Within(inside) => self.sum(code, &inside.of),
            Atom::Digit { of, unit, count } => {
                let is_top = of.largest() / unit < *count;
                let digit = if is_top {
                    wf("top_digit").of(exprs![*unit])
                } else {
                    wf("digit").of(exprs![*unit, *count])
                };
                digit.call(vec![self.sum(code, of)])
            }
            Atom::Entry { of, table } => {
                let at = self.sum(code, of);
                let entries = table.iter().enumerate().skip(1);
                entries.fold(table[0].into(), |rest, (place, &entry)| {
                    at.equals(place).select(entry.into(), rest)
                })
            }
            Atom::Computed { term, count } => {
                wf("narrowed").call(exprs![self.value(code, *term).dot("at").at(LANE), *count])
            }
        };
        self.name(code, "digit", value)
    }

    /// A name for an expression in one lane.
    fn name(&mut self, code: &mut KernelBuilder, hint: &str, value: Expr) -> Expr {
        if let Some((_, known)) = self.named.iter().find(|(known, _)| *known == value) {
            return known.clone();
        }
        let name = match value {
            Expr::Int(_) | Expr::Name(_) | Expr::Index(..) => return value,
            _ if varies(&value) => code.constant(hint, self.each(value.clone())).dot("at").at(LANE),
            _ => code.constant(hint, value.clone()),
        };
        self.named.push((value, name.clone()));
        name
    }
}

/// As a plain sum, without what is known about the ranges of its parts.
fn unwrapped(index: &Index) -> Index {
    index.terms.iter().fold(index.offset.into(), |sum, (atom, &factor)| match atom {
        Atom::Within(inside) => sum + unwrapped(&inside.of) * factor,
        other => sum + Index::from(other.clone()) * factor,
    })
}
