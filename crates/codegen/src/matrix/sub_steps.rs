//! Cuts what happens to the state into sub-steps of the general form: one wherever the state is read.
//!
//! ```text
//! [scale a, write b k v, write -b k (reading 0)]       decay a, and the delta rule with key k and strength b
//! reading 0 of [scale a, scale k]                 =>   query q
//! reading 1 of all three, and then [scale q]
//! ```

use wavefold_ir::program::ValueId;

use super::algebra::{Change, Event, History, Outcome, Term};
use super::editor::Editor;
use super::products::{Along, Condition, Product, Sides};

/// Each costs as much as a whole step.
const MOST_SUB_STEPS: usize = 8;
/// Of the terms that readings are taken apart into.
const MOST_TERMS: usize = 256;

/// The sum of the state's rows, each times its entry of a key, after some of the step's events.
#[derive(Clone, PartialEq)]
struct Read {
    position: usize,
    key: Product,
}

/// A term whose reading is of a state that the step passes through.
#[derive(Clone)]
struct Placed {
    product: Product,
    read: Option<Read>,
}

/// `key` times the transpose of `other`. That is a value, or else the probe whose reading is written.
#[derive(Clone)]
pub(super) struct Write {
    pub key: Product,
    pub other: Product,
}

#[derive(Clone)]
pub(super) struct SubStep {
    pub decay: Product,
    pub write: Option<Write>,
    pub feedback: Option<Write>,
    /// Both writes in the form of the delta rule, with its strength, if they have that form.
    pub delta: Option<(Write, Product)>,
    /// Those of the writes.
    pub conditions: Vec<Condition>,
    /// Those of a reset that follows the writes, if one does.
    pub late_reset: Option<Vec<Condition>>,
    pub query: Option<Product>,
}

pub(super) struct SubSteps {
    pub sides: Sides,
    pub steps: Vec<SubStep>,
    pub reads_first: bool,
    pub has_resets: bool,
    /// The conditions without which nothing uses what is read, as beyond the end of a ragged row.
    pub guards: Vec<Condition>,
    /// For each wanted value, its terms. Their readings are numbered by sub-step.
    pub wanted: Vec<Vec<Term>>,
}

impl SubStep {
    fn idle() -> Self {
        let (decay, conditions) = (Product::number(1.0), Vec::new());
        Self { decay, write: None, feedback: None, delta: None, conditions, late_reset: None, query: None }
    }
}

impl SubSteps {
    pub fn new(editor: &mut Editor, history: &History, wanted: &[ValueId]) -> Option<Self> {
        let guards = guards(editor, history, wanted);
        let mut cutter = Cutter { editor, history, terms: 0 };
        let placed = history.wanted.iter().map(|terms| cutter.place_all(terms, &guards, true));
        let placed: Vec<_> = placed.collect::<Option<_>>()?;
        let mut queries = Vec::<Read>::new();
        for read in placed.iter().flatten().filter_map(|term| term.read.as_ref()) {
            queries.extend((!queries.contains(read)).then(|| read.clone()));
        }
        let reads_first = matches!(queries[..], [Read { position: 0, .. }]);

        let mut cuts =
            Vec::from_iter(queries.iter().map(|read| read.position).chain([0, history.next.len()]));
        for Event { change, conditions } in &history.next {
            if let Change::Write(term) = change {
                let terms = cutter.place(term, conditions, false)?;
                cuts.extend(terms.into_iter().filter_map(|term| Some(term.read?.position)));
            }
        }
        cuts.sort_unstable();
        cuts.dedup();
        let (mut steps, mut answers) = (Vec::new(), vec![0; queries.len()]);
        for (index, &end) in cuts.iter().enumerate() {
            if index > 0 {
                steps.extend(cutter.between(cuts[index - 1], end)?);
            }
            for (at, read) in
                queries.iter().enumerate().filter(|(_, read)| read.position == end && !reads_first)
            {
                steps.extend(steps.last().is_none_or(|it: &SubStep| it.query.is_some()).then(SubStep::idle));
                answers[at] = steps.len() - 1;
                steps[answers[at]].query = Some(read.key.clone());
            }
        }
        if reads_first {
            steps.first_mut()?.query = Some(queries[0].key.clone());
        }
        let answered = |term: Placed| {
            let query = term.read.and_then(|read| queries.iter().position(|it| *it == read));
            Term { product: term.product, reading: query.map(|at| answers[at]) }
        };
        let wanted = placed.into_iter().map(|terms| terms.into_iter().map(answered).collect()).collect();
        let is_worthwhile = steps.len() <= MOST_SUB_STEPS && steps.iter().any(|step| step.write.is_some());
        let has_resets = history.next.iter().any(Event::is_reset);
        is_worthwhile.then_some(Self { sides: history.sides, steps, reads_first, has_resets, guards, wanted })
    }
}

fn guards(editor: &Editor, history: &History, wanted: &[ValueId]) -> Vec<Condition> {
    let mut guards = Vec::new();
    for condition in history.next.iter().flat_map(|event| &event.conditions) {
        let Some(number) = editor.single_number(condition.mask).filter(|_| condition.holds) else { continue };
        let needed = editor.needed(&editor.effects(), Some(number));
        if !guards.contains(condition) && wanted.iter().all(|value| !needed.contains(value)) {
            guards.push(*condition);
        }
    }
    guards
}

struct Cutter<'a, 'e> {
    editor: &'a mut Editor<'e>,
    history: &'a History,
    terms: usize,
}

impl Cutter<'_, '_> {
    fn place_all(&mut self, terms: &[Term], given: &[Condition], is_wanted: bool) -> Option<Vec<Placed>> {
        let each = terms.iter().map(|term| self.place(term, given, is_wanted));
        Some(each.collect::<Option<Vec<_>>>()?.concat())
    }

    /// A term as it is where the `given` conditions are met. A version that the state never becomes is read as the last
    /// that it does, plus what has been written since.
    fn place(&mut self, term: &Term, given: &[Condition], is_wanted: bool) -> Option<Vec<Placed>> {
        let History { sides, readings, next, .. } = self.history;
        self.terms += 1;
        (self.terms <= MOST_TERMS).then_some(())?;
        let Some(version) = term.reading.map(|at| &readings[at]) else {
            return Some(vec![Placed { product: term.product.clone(), read: None }]);
        };
        let open =
            |event: &Event| Vec::from_iter(event.conditions.iter().copied().filter(|it| !given.contains(it)));
        let shared = version.iter().zip(next).take_while(|(a, b)| a.change == b.change && open(a) == open(b));
        let mut position = shared.count();
        // A scaling goes into the key, unless the step ends with it. So it needs no sub-step of its own.
        if position < next.len() || !is_wanted {
            position = next[..position]
                .iter()
                .rposition(|it| matches!(it.change, Change::Write(_)))
                .map_or(0, |at| at + 1);
        }
        let Outcome { scale, writes } = Outcome::of(self.editor, *sides, &version[position..], given)?;
        let mut terms =
            vec![Placed { product: term.product.clone(), read: Some(Read { position, key: scale }) }];
        for write in writes {
            let product = sides.sum_over_keys(self.editor, &write.product).times(&term.product);
            terms.extend(self.place(&Term { product, ..write }, given, is_wanted)?);
        }
        Some(terms)
    }

    /// The sub-steps for the events from `start` to `end`, between which the state is not read.
    fn between(&mut self, start: usize, end: usize) -> Option<Vec<SubStep>> {
        let (sides, events) = (self.history.sides, &self.history.next[start..end]);
        let (writing, scaling): (Vec<_>, Vec<_>) =
            events.iter().cloned().partition(|event| matches!(event.change, Change::Write(_)));
        let conditions = writing.first().map(|event| event.conditions.clone()).unwrap_or_default();
        writing.iter().all(|event| event.conditions == conditions).then_some(())?;
        let outcome = Outcome::of(self.editor, sides, events, &conditions)?;

        let (mut writes, mut feedbacks) = (Vec::new(), Vec::new());
        for Placed { product, read } in self.place_all(&outcome.writes, &conditions, false)? {
            let (key, rest) = product.split(Along::Keys);
            match read {
                None => writes.push(Write { key, other: rest }),
                Some(read) if read.position == start && !rest.has(Along::Values) => {
                    feedbacks.push(Write { key, other: rest.times(&read.key) });
                }
                Some(_) => return None,
            }
        }
        let (mut writes, mut feedbacks) = (self.merged(writes)?.into_iter(), self.merged(feedbacks)?);
        let (write, feedback) = (writes.next(), feedbacks.pop());
        feedbacks.is_empty().then_some(())?;
        let delta = write.as_ref().zip(feedback.as_ref()).and_then(|(a, b)| as_delta(a, b, &outcome.scale));
        // A reset is a factor of zero in all before it, which does not yet clear a NaN there.
        let decay =
            match scaling.split_last().filter(|(last, earlier)| last.is_reset() && !earlier.is_empty()) {
                Some((reset, earlier)) => {
                    let decay = Outcome::of(self.editor, sides, earlier, &[])?.scale;
                    sides.cleared_where_met(self.editor, &reset.conditions, &decay)
                }
                None => Outcome::of(self.editor, sides, &scaling, &[])?.scale,
            };
        let mut after_writes =
            events.iter().rev().take_while(|event| !matches!(event.change, Change::Write(_)));
        let late_reset = after_writes.find(|event| event.is_reset()).map(|reset| reset.conditions.clone());
        let plain = SubStep { conditions, late_reset, ..SubStep::idle() };
        let further = writes.map(|it| SubStep { write: Some(it), ..plain.clone() });
        let first = SubStep { decay, write, feedback, delta, ..plain.clone() };
        Some([first].into_iter().chain(further).collect())
    }

    /// With one write for all that have the same key.
    fn merged(&mut self, mut writes: Vec<Write>) -> Option<Vec<Write>> {
        let mut merged = Vec::new();
        while let Some(key) = writes.first().map(|write| write.key.clone()) {
            let others = Vec::from_iter(writes.extract_if(.., |it| it.key == key).map(|it| it.other));
            merged.push(Write { key, other: self.history.sides.sum(self.editor, &others)? });
        }
        Some(merged)
    }
}

/// If a key is `s` times the vector that both writes have, the feedback has `s` twice and the value once.
fn as_delta(write: &Write, feedback: &Write, decay: &Product) -> Option<(Write, Product)> {
    (write.key == feedback.key).then_some(())?;
    let erased = feedback.other.over(&write.key.times(decay))?.negated();
    (erased.along()? == Along::Nothing).then_some(())?;
    let key_scale = erased.beyond(&write.other);
    let strength = erased.over(&key_scale.times(&key_scale))?;
    let value = write.other.over(&key_scale.times(&strength))?;
    Some((Write { key: write.key.times(&key_scale), other: value }, strength))
}
