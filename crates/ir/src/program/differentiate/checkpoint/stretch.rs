//! Writes a body again for one stretch of time, and leaves out what that stretch cannot know.

use std::collections::HashMap;

use super::guards::{Origin, SharedGuards};
use super::{Cause, Obstacle, time_level};
use crate::program::differentiate::writer::Writer;
use crate::program::{Carry, Elements, Loop, Statement, ValueId, View};
use crate::{Affine, Extent};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Phase {
    /// Takes no step, and finds the initial states.
    Start,
    Chunk,
    /// The last steps, and all that follows them.
    Rest,
}

/// What a stretch can know of a value. Of a given list it knows both.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Face {
    Whole,
    /// The elements of the stretch's own steps.
    Piece,
}

const FACES: [Face; 2] = [Face::Whole, Face::Piece];

/// The faces that carries start with but do not come back with, and why.
pub(super) type Dropped = HashMap<(Phase, Face, ValueId), Obstacle>;

/// A state that one stretch hands to the next.
struct State {
    value: ValueId,
    /// The scan that starts from it, until a loop has collected it.
    starts: Option<Origin>,
}

pub(super) struct Stretch<'a> {
    phase: Phase,
    time: Extent,
    length: Extent,
    names: HashMap<(Face, ValueId), ValueId>,
    /// Why values lack a face.
    obstacles: HashMap<ValueId, Obstacle>,
    dropped: &'a mut Dropped,
    shared: &'a mut SharedGuards,
    /// The new loops around the current statement.
    open: Vec<Loop>,
    /// The states that the remaining scans start from, with a level for each loop around them.
    incoming: std::vec::IntoIter<ValueId>,
    /// The states for the next stretch, as the innermost of those loops knows them.
    outgoing: Vec<State>,
}

impl<'a> Stretch<'a> {
    pub fn new(
        phase: Phase,
        [time, length]: [Extent; 2],
        given: &[ValueId],
        dropped: &'a mut Dropped,
        shared: &'a mut SharedGuards,
    ) -> Self {
        let names = given.iter().map(|&value| ((Face::Whole, value), value)).collect();
        let (obstacles, open, incoming, outgoing) = Default::default();
        Self { phase, time, length, names, obstacles, dropped, shared, open, incoming, outgoing }
    }

    /// Takes the states of all scans over time, and returns those for the next stretch.
    pub fn write(
        &mut self,
        out: &mut Writer,
        body: &[Statement],
        states: Vec<ValueId>,
    ) -> Result<Vec<ValueId>, Obstacle> {
        self.incoming = states.into_iter();
        self.body(out, body)?;
        Ok(self.outgoing.drain(..).map(|state| state.value).collect())
    }

    pub fn name(&mut self, face: Face, old: ValueId, new: ValueId) {
        self.names.insert((face, old), new);
    }

    pub fn get(&self, face: Face, old: ValueId) -> Option<ValueId> {
        self.names.get(&(face, old)).copied()
    }

    pub fn need(&self, out: &Writer, face: Face, old: ValueId) -> Result<ValueId, Obstacle> {
        let known = || self.obstacles.get(&old).cloned();
        self.get(face, old).ok_or_else(|| known().unwrap_or_else(|| blame(out, Cause::Whole, old)))
    }

    fn need_all(&self, out: &Writer, face: Face, old: &[ValueId]) -> Result<Vec<ValueId>, Obstacle> {
        old.iter().map(|&value| self.need(out, face, value)).collect()
    }

    /// What stands in the way of one value does so for another that is made of it.
    fn inherit(&mut self, from: ValueId, to: ValueId) {
        self.obstacles.extend(self.obstacles.get(&from).map(|obstacle| (to, obstacle.clone())));
    }

    fn body(&mut self, out: &mut Writer, body: &[Statement]) -> Result<(), Obstacle> {
        for statement in body {
            match statement {
                Statement::Loop(looped) if looped.extent == self.time => self.steps(out, looped)?,
                Statement::Loop(looped) => self.around(out, looped)?,
                _ => self.single(out, statement),
            }
        }
        Ok(())
    }

    fn single(&mut self, out: &mut Writer, statement: &Statement) {
        let (result, args) = (statement.results()[0], statement.args());
        let wholes = self.need_all(out, Face::Whole, &args);
        if let Ok(wholes) = &wholes {
            let new = out.define_like(result, out.ty(result).clone());
            out.push(statement.renamed(new, wholes));
            self.name(Face::Whole, result, new);
        }
        let obstacle = match (statement, self.need_all(out, Face::Piece, &args)) {
            (Statement::View { view, .. }, Ok(pieces)) if !args.is_empty() => {
                match self.view_of_pieces(view, &out.ty(args[0]).lists) {
                    Some((Face::Whole, _)) if wholes.is_ok() => None,
                    Some((Face::Whole, _)) if self.phase != Phase::Rest => {
                        Some(blame(out, Cause::Final, result))
                    }
                    Some((face, view)) => return self.name(face, result, out.view(view, &pieces)),
                    None => Some(blame(out, Cause::Rearranged, result)),
                }
            }
            (Statement::View { .. }, Err(obstacle)) if out.ty(result).lists.contains(&self.time) => {
                Some(obstacle)
            }
            _ if args.iter().any(|arg| self.obstacles.contains_key(arg)) => wholes.err(),
            _ => wholes.is_err().then(|| blame(out, Cause::Whole, result)),
        };
        self.obstacles.extend(obstacle.map(|obstacle| (result, obstacle)));
    }

    /// What a view of lists with these levels makes of their pieces: a piece, or the last step.
    fn view_of_pieces(&self, view: &View, levels: &[Extent]) -> Option<(Face, View)> {
        let level = time_level(levels, self.time)?;
        let View::Reindex { extents, index } = view else {
            let spares_time = *view == View::Stack || level > 0 && *view != View::Join(self.time);
            return spares_time.then(|| (Face::Piece, view.clone()));
        };
        let (mut extents, mut index) = (extents.clone(), index.clone());
        let face = match index.get(level) {
            None => (!extents.contains(&self.time)).then_some(Face::Piece)?,
            Some(at) if *at == Affine::from(self.time) - 1 => {
                index[level] = Affine::from(self.length) - 1;
                Face::Whole
            }
            Some(at) => {
                let axis = time_level(&extents, self.time).filter(|&axis| at.as_axis() == Some(axis))?;
                extents[axis] = self.length;
                let users = index.iter().filter(|index| index.axes().any(|used| used == axis));
                (users.count() == 1).then_some(Face::Piece)?
            }
        };
        Some((face, View::Reindex { extents, index }))
    }

    /// A loop over time.
    fn steps(&mut self, out: &mut Writer, old: &Loop) -> Result<(), Obstacle> {
        if let Some(carry) = old.carries.first().filter(|_| old.dilation > 1) {
            return Err(blame(out, Cause::Dilated, carry.current));
        }
        if self.phase != Phase::Rest {
            self.obstacles.extend(old.carries.iter().map(|it| (it.last, blame(out, Cause::Final, it.last))));
        }
        if self.phase == Phase::Start {
            let initials = Vec::from_iter(old.carries.iter().map(|carry| carry.initial));
            let initials = self.need_all(out, Face::Whole, &initials)?;
            self.outgoing.extend(initials.into_iter().map(|value| State { value, starts: Origin::of(old) }));
            return Ok(());
        }
        let lists =
            self.need_all(out, Face::Piece, &Vec::from_iter(old.reads.iter().map(|read| read.list)))?;
        let outside = old.outside_values();
        let mut names =
            HashMap::from_iter(outside.iter().copied().zip(self.need_all(out, Face::Whole, &outside)?));
        let states = self.incoming.by_ref().take(old.carries.len());
        let states = states.map(|all| self.open.iter_mut().fold(all, |list, looped| out.read(looped, list)));
        let args = Vec::from_iter(lists.into_iter().chain(states));
        let new = out.copy_loop(old, self.length, &args, &mut names);
        for (old, new) in old.results.iter().zip(&new.results) {
            if time_level(&out.ty(old.list).lists, self.time).is_some() {
                self.name(Face::Piece, old.list, new.list);
            }
        }
        for (old, new) in old.carries.iter().zip(&new.carries) {
            match self.phase {
                Phase::Rest => self.name(Face::Whole, old.last, new.last),
                _ => self.outgoing.push(State { value: new.last, starts: None }),
            }
        }
        self.shared.note_copy(old, &new, self.phase == Phase::Rest);
        out.push(Statement::Loop(new));
        Ok(())
    }

    /// Any other loop, such as one over rows or layers.
    fn around(&mut self, out: &mut Writer, old: &Loop) -> Result<(), Obstacle> {
        let (mut new, mut carried) = (Loop { dilation: old.dilation, ..Loop::over(old.extent) }, Vec::new());
        out.open(!old.carries.is_empty());
        old.reads.iter().for_each(|read| self.inherit(read.list, read.element));
        old.carries.iter().for_each(|carry| self.inherit(carry.initial, carry.current));
        for face in FACES {
            for read in &old.reads {
                let Some(list) = self.get(face, read.list) else { continue };
                let element = out.read(&mut new, list);
                out.program.values[element].label = out.program.values[read.element].label.clone();
                self.name(face, read.element, element);
            }
            for carry in &old.carries {
                if let Some(obstacle) = self.dropped.get(&(self.phase, face, carry.current)).cloned() {
                    self.obstacles.insert(carry.current, obstacle);
                } else if let Some(initial) = self.get(face, carry.initial) {
                    let current = out.define_like(carry.current, out.ty(initial).clone());
                    self.name(face, carry.current, current);
                    carried.push((face, carry, initial, current));
                }
            }
        }
        self.open.push(new);
        let earlier = std::mem::take(&mut self.outgoing);
        self.body(out, &old.body)?;
        let mut new = Loop { body: out.close(), ..self.open.pop().expect("it was pushed") };

        old.carries.iter().for_each(|carry| self.inherit(carry.current, carry.last));
        for (face, carry, initial, current) in carried {
            match self.need(out, face, carry.next) {
                Ok(next) => {
                    let last = out.define_like(carry.last, out.ty(next).clone());
                    new.carries.push(Carry { initial, current, next, last });
                    self.name(face, carry.last, last);
                }
                Err(obstacle) => _ = self.dropped.insert((self.phase, face, carry.current), obstacle),
            }
        }
        let mut collect = |element: ValueId| {
            let list = out.define(out.ty(element).list(old.extent));
            new.results.push(Elements { list, element });
            list
        };
        for State { value, starts } in std::mem::replace(&mut self.outgoing, earlier) {
            let list = collect(value);
            if let Some(scan) = starts {
                self.shared.note_initial_states(list, scan);
            }
            self.outgoing.push(State { value: list, starts: None });
        }
        for result in &old.results {
            self.inherit(result.element, result.list);
            for face in FACES {
                self.names
                    .extend(self.get(face, result.element).map(|it| ((face, result.list), collect(it))));
            }
        }
        self.shared.note_copy(old, &new, self.phase == Phase::Rest);
        out.push(Statement::Loop(new));
        Ok(())
    }
}

fn blame(out: &Writer, cause: Cause, value: ValueId) -> Obstacle {
    Obstacle { cause, location: out.program.values[value].label.location.clone() }
}
