//! Cuts time into chunks of about the square root of its length, so that only the states between them need be saved.
//!
//! The body is written three times: as far as the initial states, in a scan over all whole chunks but the last, and for
//! the steps that are left. Nothing is padded, and what follows the final states is only in that last stretch.

mod backward;
mod guards;
mod stretch;

use std::collections::HashSet;

pub(super) use self::guards::SharedGuards;
use self::stretch::{Dropped, Face, Phase, Stretch};
use super::writer::Writer;
use crate::program::{Carry, Elements, Loop, Place, Program, Statement, View};
use crate::{Affine, Extent, SizeId};

/// Why a program cannot be run a chunk at a time, and the user's line that it comes from.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Obstacle {
    pub cause: Cause,
    pub location: Option<Place>,
}

/// A way in which a step can need more than its own elements and the step before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// No scan runs over the size.
    NoScan,
    /// A computed list is reversed, shifted or cut along time.
    Rearranged,
    /// A computed list is needed whole.
    Whole,
    /// What a scan ends with is needed in a step, or to start another scan.
    Final,
    /// A scan is dilated.
    Dilated,
}

/// What the program's scans run over: this size, or else one that follows from it, such as `length - 1`.
pub(super) fn time_of(program: &Program, size: SizeId) -> Result<SizeId, Obstacle> {
    let scans = program.body.iter().flat_map(Statement::loops).filter(|looped| !looped.carries.is_empty());
    let named = scans.filter_map(|scan| if let Extent::Named(own) = scan.extent { Some(own) } else { None });
    let time = named.filter(|&own| own == size || program.formulas.origins(own) == [size]).min();
    time.ok_or(Obstacle { cause: Cause::NoScan, location: None })
}

/// Needs the views of given lists to be outside all loops but those over time.
pub(super) fn cut(program: &Program, time: SizeId, shared: &mut SharedGuards) -> Result<Program, Obstacle> {
    let mut dropped = Dropped::new();
    loop {
        *shared = SharedGuards::default();
        let (before, outcome) = (dropped.len(), attempt(program.clone(), time, &mut dropped, shared));
        if dropped.len() == before {
            return outcome;
        }
    }
}

/// The result is of use only if no more carries had to be dropped.
fn attempt(
    mut program: Program,
    size: SizeId,
    dropped: &mut Dropped,
    shared: &mut SharedGuards,
) -> Result<Program, Obstacle> {
    let time = Extent::Named(size);
    let mut given = Vec::from_iter(program.inputs.values().map(|input| input.value));
    let mut is_given = HashSet::<_>::from_iter(given.iter().copied());
    let (first, body): (Vec<_>, Vec<_>) =
        std::mem::take(&mut program.body).into_iter().partition(|statement| {
            let needs_no_step = statement.loops().iter().all(|looped| looped.extent != time)
                && statement.uses().iter().all(|value| is_given.contains(value));
            if needs_no_step {
                given.extend(statement.results());
                is_given.extend(statement.results());
            }
            needs_no_step
        });
    let (length, chunks) = program.formulas.chunks(&mut program.sizes, size);
    let outputs = program.outputs.map(|output| output.value);
    let mut writer = Writer::new(program);
    let out = &mut writer;
    let covered = out.product(chunks, length);
    let left = out.extent(Affine::from(time) - covered);
    // The given lists that run along time, with that level first.
    let timed = given.iter().filter_map(|&list| {
        let level = time_level(&out.ty(list).lists, time)?;
        Some((list, level, out.move_level(list, level, 0)))
    });
    let timed: Vec<_> = timed.collect();

    let initials =
        Stretch::new(Phase::Start, [time, time], &given, dropped, shared).write(out, &body, Vec::new())?;

    let mut looped = Loop { is_checkpointed: true, ..Loop::over(chunks) };
    let mut chunk = Stretch::new(Phase::Chunk, [time, length], &given, dropped, shared);
    let split = timed.iter().map(|&(.., list)| {
        let front = out.reindex(list, vec![covered], Affine::identity(1));
        out.split(front, chunks, length)
    });
    let split: Vec<_> = split.collect();
    out.open(true);
    for (&(list, level, _), split) in timed.iter().zip(split) {
        let piece = out.read(&mut looped, split);
        chunk.name(Face::Piece, list, out.move_level(piece, 0, level));
    }
    let currents = Vec::from_iter(initials.iter().map(|&initial| out.define(out.ty(initial).clone())));
    let nexts = chunk.write(out, &body, currents.clone())?;
    looped.body = out.close();
    for ((initial, current), next) in initials.into_iter().zip(currents).zip(nexts) {
        looped.carries.push(Carry { initial, current, next, last: out.define(out.ty(next).clone()) });
    }
    let collected = outputs.map(|&output| {
        let element = chunk.need(out, Face::Piece, output)?;
        let list = out.define(out.ty(element).list(chunks));
        looped.results.push(Elements { list, element });
        Ok(list)
    });
    let lasts = looped.carries.iter().map(|carry| carry.last).collect();
    out.push(Statement::Loop(looped));

    let mut rest = Stretch::new(Phase::Rest, [time, left], &given, dropped, shared);
    for &(list, level, moved) in &timed {
        let piece = out.reindex(moved, vec![left], vec![Affine::axis(0) + covered]);
        rest.name(Face::Piece, list, out.move_level(piece, 0, level));
    }
    rest.write(out, &body, lasts)?;
    for (id, &output) in outputs.iter() {
        out.program.outputs[id].value = match rest.get(Face::Whole, output) {
            Some(whole) => whole,
            None => {
                let back = rest.need(out, Face::Piece, output)?;
                let level = time_level(&out.ty(output).lists, time).expect("it has pieces");
                let front = out.move_level(collected[id].clone()?, 1 + level, 1);
                let parts = [out.flatten(front), out.move_level(back, level, 0)];
                let joined = out.view(View::Join(time), &parts);
                out.move_level(joined, 0, level)
            }
        };
    }
    Ok(writer.finish(first))
}

/// The level of some lists that runs along time, if exactly one does.
fn time_level(levels: &[Extent], time: Extent) -> Option<usize> {
    let first = levels.iter().position(|&extent| extent == time)?;
    (!levels[first + 1..].contains(&time)).then_some(first)
}
