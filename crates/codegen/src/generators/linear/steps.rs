//! One thread's walk along time, for its element of the carries.

use std::collections::{BTreeMap, HashMap};

use wavefold_ir::Op;
use wavefold_ir::nests::Access;

use super::scalars::{Kind, ScalarId, Store};
use super::scan::Scan;
use crate::cell::lanes;
use crate::cuda::{Expr, exprs, identifier, literal, wf};
use crate::emit::KernelBuilder;
use crate::tile::Target;

/// Where a thread's element lies.
pub(super) struct Walker<'a> {
    pub scan: &'a Scan,
    /// At the first step.
    pub point: Vec<Expr>,
    /// Within its row.
    pub element: Expr,
}

/// The expressions of the scalars that have been computed.
type Known = HashMap<ScalarId, Expr>;
/// An expression for each of some states.
pub(super) type States = BTreeMap<usize, Expr>;

/// A loop over `from..to` in whole groups, and then one over the rest. `write` gets the indices of one turn.
pub(super) fn in_groups(
    code: &mut KernelBuilder,
    hint: &str,
    [from, to]: [&Expr; 2],
    group: usize,
    write: impl Fn(&mut KernelBuilder, Vec<Expr>),
) {
    let rest = code.index("rest", to - (to - from) % group);
    let loops = [(from, &rest, group), (&rest, to, 1)];
    for (from, to, group) in loops.into_iter().take(if group == 1 { 1 } else { 2 }) {
        code.repeat(wf("Index"), hint, [from.clone(), to.clone(), group.into()], |code, first| {
            write(code, (0..group).map(|ahead| &first + ahead).collect())
        });
    }
}

impl Walker<'_> {
    /// The initial values of some states.
    pub fn initial(&self, code: &mut KernelBuilder, states: impl Iterator<Item = usize>) -> States {
        let (states, all) = (Vec::from_iter(states), &self.scan.unrolled.states);
        let initial = Vec::from_iter(states.iter().map(|&state| all[state].initial));
        states.into_iter().zip(self.compute(code, &mut Known::new(), &initial, &self.point)).collect()
    }

    /// Takes the variables `states` through some steps, at most `ahead` at a time, and makes `stores` in each.
    pub fn walk(
        &self,
        code: &mut KernelBuilder,
        steps: [&Expr; 2],
        ahead: usize,
        states: &States,
        stores: &[&Store],
    ) {
        let (scan, unrolled) = (self.scan, &self.scan.unrolled);
        let nexts = Vec::from_iter(states.keys().map(|&state| unrolled.states[state].next));
        let roots = Vec::from_iter(nexts.iter().copied().chain(stores.iter().map(|store| store.value)));
        let mut loads = unrolled.needed(roots.clone());
        loads.retain(|&id| matches!(unrolled.scalars[id].kind, Kind::Load(..)));
        let (inputs, constant): (Vec<_>, Vec<_>) = loads.into_iter().partition(|&id| scan.is_input(id));
        let mut throughout = self.known(states);
        self.compute(code, &mut throughout, &constant, &self.point);

        in_groups(code, "t", steps, ahead.min(scan.steps_ahead(roots)), |code, times| {
            // All loads come first: the compiler cannot move one above a store that might overlap it.
            let loaded = times.into_iter().map(|t| {
                let (mut point, mut known) = (self.point.clone(), throughout.clone());
                point[scan.time()] = t;
                self.compute(code, &mut known, &inputs, &point);
                (point, known)
            });
            for (point, mut known) in loaded.collect::<Vec<_>>() {
                let mut computed = self.compute(code, &mut known, &nexts, &point);
                self.store(code, &mut known, stores, &point);
                for next in computed.iter_mut().filter(|next| states.values().any(|state| state == *next)) {
                    *next = code.constant("earlier", next.clone());
                }
                states.values().zip(computed).for_each(|(state, next)| code.assign(state, next));
            }
        });
    }

    /// Makes some stores of the states as they are now.
    pub fn store_states(&self, code: &mut KernelBuilder, states: &States, stores: &[&Store]) {
        self.store(code, &mut self.known(states), stores, &self.point);
    }

    pub fn name(&self, code: &KernelBuilder, id: ScalarId) -> String {
        let scalar = &self.scan.unrolled.scalars[id];
        identifier(&match (self.scan.tile.body.names.get(&scalar.value), &scalar.kind) {
            (Some(name), _) => name.clone(),
            (_, Kind::Load(source, _)) => {
                let access = source.accesses().last().expect("a source has one");
                code.context.schedule.nests.buffers[access.buffer].name.clone()
            }
            (_, Kind::Map(op, _)) => Op::name(op),
            (_, Kind::State(_)) => "state".into(),
            (_, Kind::Constant(_) | Kind::Index(_)) => "entry".into(),
        })
    }

    fn known(&self, states: &States) -> Known {
        states.iter().map(|(&state, value)| (self.scan.unrolled.states[state].read, value.clone())).collect()
    }

    fn store(&self, code: &mut KernelBuilder, known: &mut Known, stores: &[&Store], point: &[Expr]) {
        let values = self.compute(code, known, &Vec::from_iter(stores.iter().map(|it| it.value)), point);
        for (store, value) in stores.iter().zip(values) {
            let Target::Buffer { access, only_at } = &self.scan.tile.step.stores[store.store].target else {
                unreachable!("it keeps no checkpoints")
            };
            let tensor = code.address(access, point);
            let target = aligned(code, tensor, [access]).at(store.place.at(&self.element));
            let is_wanted = code.pins_hold(only_at, point);
            code.when(is_wanted, |code| code.assign(&target, number(&value)));
        }
    }

    /// Some scalars at a point, after all that they need.
    fn compute(
        &self,
        code: &mut KernelBuilder,
        known: &mut Known,
        roots: &[ScalarId],
        point: &[Expr],
    ) -> Vec<Expr> {
        for id in self.scan.unrolled.needed(roots.iter().copied()) {
            if known.contains_key(&id) {
                continue;
            }
            let scalar = &self.scan.unrolled.scalars[id];
            let filled = |number| lanes::filled(scalar.dtype, number);
            let formula = match &scalar.kind {
                Kind::Constant(constant) => {
                    known.insert(id, filled(literal(constant.scalar, constant.dtype)));
                    continue;
                }
                Kind::Index(place) => filled(place.at(&self.element)),
                Kind::Load(source, place) => {
                    let tensor = code.source(source, point);
                    filled(aligned(code, tensor, source.accesses()).at(place.at(&self.element)))
                }
                Kind::Map(op, args) => {
                    let args = args.iter().map(|arg| known[arg].clone()).collect();
                    lanes::elementwise(code.context, op, scalar.dtype, args)
                }
                Kind::State(_) => unreachable!("states are given"),
            };
            known.insert(id, code.constant(&self.name(code, id), formula));
        }
        roots.iter().map(|root| known[root].clone()).collect()
    }
}

/// The address of a tensor, with a promise that lets a thread move neighbours together.
fn aligned<'a>(code: &KernelBuilder, tensor: Expr, accesses: impl IntoIterator<Item = &'a Access>) -> Expr {
    let buffers = &code.context.schedule.nests.buffers;
    let runs = accesses.into_iter().map(|access| {
        let ty = &buffers[access.buffer].ty;
        if ty.dtype.words() == 1 { 1usize << (ty.shape.elements() | 4).trailing_zeros() } else { 1 }
    });
    runs.min()
        .filter(|&run| run > 1)
        .map_or(tensor.clone(), |run| wf("aligned").of(exprs![run]).call(exprs![tensor]))
}

/// The number in a `Value`.
pub(super) fn number(value: &Expr) -> Expr {
    value.dot("at").at(0)
}
