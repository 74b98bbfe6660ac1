//! Damaged graphs give an error or a result: never a panic, a hang or a huge allocation.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use wavefold::{Device, Options, internal};

use super::reference::fixtures;
use super::writer::{field, number, open_in};
use crate::allocator::watched;

const LARGEST_ALLOCATION: usize = 1 << 28;
/// A sound model with a larger list is imported, but not run.
const LARGEST_RUN: usize = 1 << 16;
const EDGES: [i64; 14] = [0, 1, 2, 3, 4, 7, -1, -2, 1 << 16, 1 << 24, 1 << 31, 1 << 40, i64::MAX, i64::MIN];

/// A protobuf field, parsed without a schema: whatever parses as a message counts as one.
#[derive(Clone)]
enum Field {
    Number(u64, i64),
    Float(u64, Vec<u8>),
    Bytes(u64, Vec<u8>),
    Message(u64, Vec<Field>),
}

fn parse(mut bytes: &[u8]) -> Option<Vec<Field>> {
    let (mut fields, varint) = (Vec::new(), |bytes: &mut &[u8]| prost::decode_length_delimiter(bytes).ok());
    while !bytes.is_empty() {
        let key = varint(&mut bytes).filter(|&key| key < 256)? as u64;
        fields.push(match key & 7 {
            0 => Field::Number(key >> 3, varint(&mut bytes)? as i64),
            5 => Field::Float(key, bytes.split_off(..4)?.into()),
            2 => {
                let length = varint(&mut bytes)?;
                let content = bytes.split_off(..length)?;
                let inner = parse(content)
                    .filter(|inner| encode(inner) == content && !content.iter().all(u8::is_ascii_graphic));
                inner.map_or_else(
                    || Field::Bytes(key >> 3, content.into()),
                    |inner| Field::Message(key >> 3, inner),
                )
            }
            _ => return None,
        });
    }
    Some(fields)
}

fn encode(fields: &[Field]) -> Vec<u8> {
    let encoded = fields.iter().flat_map(|one| match one {
        Field::Number(tag, value) => number(*tag, *value),
        Field::Float(key, bytes) => [&[*key as u8], &bytes[..]].concat(),
        Field::Bytes(tag, bytes) => field(*tag, bytes),
        Field::Message(tag, inner) => field(*tag, encode(inner)),
    });
    encoded.collect()
}

fn leaves<'a>(fields: &'a mut [Field], found: &mut Vec<&'a mut Field>) {
    for one in fields {
        match one {
            Field::Message(_, inner) => leaves(inner, found),
            leaf => found.push(leaf),
        }
    }
}

/// Changes one number or name and keeps the file well formed, so that the damage reaches the operators.
fn mutate(fields: &mut [Field], rng: &mut SmallRng) {
    let mut all = Vec::new();
    leaves(fields, &mut all);
    let names = all.iter().filter_map(|leaf| {
        if let Field::Bytes(tag, name) = leaf { Some((*tag, name.clone())) } else { None }
    });
    let names: Vec<_> = names.collect();
    let at = rng.random_range(0..all.len());
    match &mut *all[at] {
        Field::Number(_, value) => *value = *EDGES.choose(rng).unwrap(),
        Field::Float(_, bytes) => {
            *bytes = [0.0, -1.0, f32::NAN, f32::INFINITY].choose(rng).unwrap().to_le_bytes().into()
        }
        Field::Bytes(tag, name) => {
            let alike = Vec::from_iter(names.iter().filter(|(other, _)| other == tag));
            *name = if rng.random_bool(0.1) { Vec::new() } else { alike.choose(rng).unwrap().1.clone() };
        }
        Field::Message(..) => unreachable!(),
    }
}

#[test]
fn a_damaged_graph_gives_an_error_or_a_result() {
    let rounds = std::env::var("WAVEFOLD_MUTATIONS").map_or(40, |rounds| rounds.parse().unwrap());
    let (folder, mut counts, mut failures) = (tempfile::tempdir().unwrap(), [0; 2], Vec::new());
    for (number, fixture) in (0..).zip(fixtures()) {
        let original = parse(&std::fs::read(&fixture.path).unwrap()).unwrap();
        for seed in (0..rounds).map(|round: u64| round << 8 | number) {
            let (mut rng, mut fields) = (SmallRng::seed_from_u64(seed), original.clone());
            (0..rng.random_range(1..4)).for_each(|_| mutate(&mut fields, &mut rng));
            let mut bytes = encode(&fields);
            if rng.random_bool(0.2) {
                let at = rng.random_range(0..bytes.len());
                bytes[at] = rng.random();
            }
            let start = Instant::now();
            let attempt = AssertUnwindSafe(|| {
                let model = open_in(folder.path(), &bytes).ok()?;
                let sizes = internal::bind(&model, &fixture.inputs).ok()?;
                let is_small = internal::program(&model)
                    .values
                    .values()
                    .all(|value| value.ty.elements(&sizes) <= LARGEST_RUN);
                is_small.then(|| {
                    model.load(&Device::cpu(), &Options::new().threads(1)).ok()?.run(&fixture.inputs).ok()
                })?
            });
            let (outcome, largest) = watched(|| catch_unwind(attempt));
            match outcome {
                Ok(result) if largest <= LARGEST_ALLOCATION && start.elapsed() < Duration::from_secs(60) => {
                    counts[usize::from(result.is_some())] += 1;
                }
                _ => failures.push((seed, largest, start.elapsed())),
            }
        }
    }
    assert_eq!(failures, [], "the seeds that failed, with their largest allocation and their time");
    assert!(counts.iter().all(|&count| count > rounds), "{counts:?} were refused and ran");
}
