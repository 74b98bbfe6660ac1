//! The waits, signals and slots of resident and persistent kernels, checked without a GPU.

mod common;
mod interleave;

use std::collections::HashSet;
use std::fmt;
use std::sync::Mutex;

use common::failures::{Outcome, check_all};
use common::suites::{self, hopper};
use common::trial::{ANY, Exchange, Trial, Way};
use common::{backward, mixed, shapes, wide};
use interleave::Kind::{DeadBarrier, Deadlock, OverwriteBeforeRead, ReadBeforeWrite};
use interleave::{Guard, Launch};
use wavefold::models::{Kind, Stack};
use wavefold::{Precision, Strategy};
use wavefold_codegen::phases::Phases;
use wavefold_codegen::protocol::{Action, Layer, ProducerAction, Protocol};
use wavefold_codegen::{Engine, Plan, Scope, Target};

fn protocols(trial: &Trial) -> Outcome<Vec<Protocol>> {
    let protocols = trial.plan(&hopper())?.protocols();
    if protocols.is_empty() { Err("it has no protocol".into()) } else { Ok(protocols) }
}

/// Races show sooner among few warps, and three layers have a bottom, a middle and a top.
fn shrunk(mut protocol: Protocol) -> Protocol {
    protocol.layers.truncate(3);
    let groups = protocol.layers.len();
    Protocol { blocks: protocol.blocks.min(3), octets: protocol.octets.min(2), groups, ..protocol }
}

/// Checks the protocol as it is, and in short passes of one group.
fn check_in_passes_too(protocol: &Protocol) -> Outcome {
    interleave::check(&Launch::new(protocol.clone()), 8)?;
    Ok(interleave::check(&Launch { steps: 2, ..Launch::new(Protocol { groups: 1, ..protocol.clone() }) }, 8)?)
}

#[test]
fn every_kind_of_layout_is_safe_at_full_size() {
    let trials = [Kind::Lstm, Kind::LayerNormLstm].map(|kind| suites::every_layout(&hopper(), kind, 1));
    check_all(trials.concat(), |trial| {
        Ok(protocols(trial)?.into_iter().try_for_each(|it| interleave::check(&Launch::new(it), 4))?)
    });
}

#[test]
fn library_and_random_cells_are_safe() {
    let seen = Mutex::new(HashSet::new());
    let trials = suites::resident_cells().chain(suites::library_cells()).chain(suites::stacks_with_options());
    check_all(trials, |trial| {
        let is_new = |protocol: &Protocol| seen.lock().unwrap().insert(format!("{protocol:?}"));
        let mut protocols = protocols(trial)?.into_iter().map(shrunk).filter(is_new);
        protocols.try_for_each(|protocol| check_in_passes_too(&protocol))
    });
}

#[test]
fn batches_of_several_subtiles_are_safe() {
    let cells = [Kind::Lstm, Kind::GruResetFirst, Kind::LayerNormLstm];
    let trials = cells.into_iter().flat_map(|cell| EXCHANGES.map(|exchange| (cell, exchange)));
    let trials = trials.flat_map(|(cell, exchange)| {
        let trial = Trial::of_kind(cell, [32, exchange.hidden_size(), 1, 3]);
        let counts = [2, if exchange == Exchange::BulkCopies { 4 } else { 3 }];
        counts.map(|count| trial.laid_out_so(&hopper(), exchange, ANY.subtiles(count)))
    });
    check_all(trials, |trial| check_in_passes_too(&shrunk(protocols(trial)?.remove(0))));
}

#[test]
fn the_layouts_of_wide_layers_are_safe() {
    let trials = wide::all(&hopper()).into_iter();
    check_all(trials.filter(|trial| trial.strategy == Strategy::Resident), |trial| {
        protocols(trial)?.into_iter().try_for_each(|protocol| check_in_passes_too(&shrunk(protocol)))
    });
}

const EXCHANGES: [Exchange; 4] =
    [Exchange::SharedMemory, Exchange::Cluster, Exchange::L2, Exchange::BulkCopies];

/// A launch whose shape is chosen here, so that it does not depend on the cost model.
#[derive(Clone)]
struct Case {
    exchange: Exchange,
    launch: Launch,
}

impl Case {
    /// One pass of three layers under each kind of exchange, with each size of producer set.
    fn all(cell: Kind) -> Vec<Self> {
        let cases = EXCHANGES.map(|exchange| {
            // A single row leaves no choice of sub-tiles.
            let trial = Trial::of_kind(cell, [1, exchange.hidden_size(), 1, 3]);
            let trial = trial.laid_out_so(&hopper(), exchange, ANY.by(Engine::Warp).split_k(1));
            let protocol = shrunk(protocols(&trial).unwrap().remove(0));
            [(1, 4), (2, 2), (protocol.producers, 3)].map(|(producer_set, inbox)| {
                // A warp that is alone in its block has nobody to race with.
                let protocol = Protocol { octets: 2, producer_set, inbox, groups: 3, ..protocol.clone() };
                Self { exchange, launch: Launch::new(protocol) }
            })
        });
        cases.concat()
    }

    /// With a layer for each character: `+` is fed from below, `-` is not.
    fn in_passes(&self, groups: usize, layers: &str, steps: usize) -> Self {
        let protocol = &self.launch.protocol;
        let layers = layers.chars().map(|sign| Layer { is_fed: sign == '+', ..protocol.layers[1].clone() });
        let protocol = Protocol { groups, layers: layers.collect(), ..protocol.clone() };
        Self { exchange: self.exchange, launch: Launch { steps, ..Launch::new(protocol) } }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Launch { protocol: Protocol { producer_set, groups, layers, .. }, steps, .. } = &self.launch;
        let layers: String = layers.iter().map(|layer| if layer.is_fed { '+' } else { '-' }).collect();
        write!(
            f,
            "{:?}, producer sets of {producer_set}, {groups} groups for {layers}, {steps} steps",
            self.exchange
        )
    }
}

/// For two groups, of which the last depends on nothing and so can run whole passes ahead.
const RUNAWAY: &str = "--+-+-+";

#[test]
fn backward_passes_are_safe() {
    check_all(backward::layouts(&hopper()), |trial| {
        check_in_passes_too(&shrunk(protocols(trial)?.pop().ok_or("it has no backward pass")?))
    });
}

#[test]
fn uneven_cells_and_heads_are_safe() {
    check_all(shapes::in_every_way(&hopper()), |trial| {
        protocols(trial)?.into_iter().try_for_each(|protocol| check_in_passes_too(&shrunk(protocol)))
    });
}

#[test]
fn passes_are_safe() {
    let stacks = [
        (1, "-+++"),
        (1, "-+-++"),
        (2, "-++++++"),
        (2, RUNAWAY),
        (2, "-+-+-+-+"),
        (3, "-+++++++++"),
        (3, "-+-++-+-+++"),
    ];
    let mut cases = Vec::new();
    for case in [Kind::Lstm, Kind::GruResetFirst].into_iter().flat_map(Case::all) {
        for (groups, layers) in stacks {
            // Passes of seven iterations wrap the rings only together, and leave them at odd slots.
            cases.extend([1, 2, 7, case.launch.steps].map(|steps| case.in_passes(groups, layers, steps)));
        }
    }
    check_all(cases, |case| Ok(interleave::check(&case.launch, 4)?));
}

#[test]
fn rings_wrap_around_over_many_short_passes() {
    let layers = format!("-{}", "+".repeat(40));
    let cases =
        Case::all(Kind::Lstm).into_iter().flat_map(|it| [1, 2].map(|steps| it.in_passes(2, &layers, steps)));
    check_all(cases, |case| Ok(interleave::check(&case.launch, 8)?));
}

/// Fails unless every case is safe, and has a fault of one of these kinds once it is damaged.
#[track_caller]
fn assert_caught_in(cases: Vec<Case>, kinds: &[interleave::Kind], damage: impl Fn(&mut Launch) + Sync) {
    check_all(cases, |case| {
        let mut launch = case.launch.clone();
        interleave::check(&launch, 4)?;
        damage(&mut launch);
        match interleave::check(&launch, 1000) {
            Err(fault) if kinds.contains(&fault.kind) => Ok(()),
            Err(fault) => Err(format!("expected one of {kinds:?}, but found {fault}").into()),
            Ok(()) => Err("the damage went unnoticed".into()),
        }
    });
}

#[track_caller]
fn assert_caught(cell: Kind, kinds: &[interleave::Kind], damage: impl Fn(&mut Protocol) + Sync) {
    assert_caught_in(Case::all(cell), kinds, |launch| damage(&mut launch.protocol));
}

fn short_passes(groups: usize, layers: &str) -> Vec<Case> {
    Case::all(Kind::Lstm).iter().map(|case| case.in_passes(groups, layers, 2)).collect()
}

fn omit(guard: Guard) -> impl Fn(&mut Launch) + Sync {
    move |launch| launch.omitted = Some(guard)
}

fn in_every_layer(damage: impl Fn(&mut Layer) + Sync) -> impl Fn(&mut Protocol) + Sync {
    move |protocol| protocol.layers.iter_mut().for_each(&damage)
}

fn without(unwanted: fn(&Action) -> bool) -> impl Fn(&mut Protocol) + Sync {
    in_every_layer(move |layer| layer.compute.retain(|action| !unwanted(action)))
}

fn producers_without(unwanted: ProducerAction) -> impl Fn(&mut Protocol) + Sync {
    in_every_layer(move |layer| layer.producer.retain(|&action| action != unwanted))
}

#[test]
fn a_removed_wait_for_data_is_caught() {
    assert_caught(Kind::Lstm, &[ReadBeforeWrite], without(|it| matches!(it, Action::AwaitInbox)));
    assert_caught(Kind::Lstm, &[ReadBeforeWrite], without(|it| matches!(it, Action::AwaitPrevious(_))));
    assert_caught(Kind::GruResetFirst, &[ReadBeforeWrite], without(|it| matches!(it, Action::Await(_))));
}

#[test]
fn a_removed_wait_for_room_is_caught() {
    assert_caught(Kind::Lstm, &[OverwriteBeforeRead], producers_without(ProducerAction::AwaitRoom));
    // Producers that run ahead also end the inbox's rounds early, which can show first.
    let kinds = [OverwriteBeforeRead, ReadBeforeWrite, Deadlock];
    assert_caught(Kind::Lstm, &kinds, producers_without(ProducerAction::AwaitSlot));
}

#[test]
fn a_removed_signal_is_a_deadlock() {
    assert_caught(Kind::Lstm, &[Deadlock], producers_without(ProducerAction::Report));
    assert_caught(Kind::Lstm, &[Deadlock], without(|it| matches!(it, Action::ReleaseInbox)));
}

#[test]
fn too_few_slots_are_caught() {
    let fewer = in_every_layer(|layer| layer.exchanges.iter_mut().for_each(|(slots, _)| *slots -= 1));
    // A copied exchange has only one.
    let cases = Case::all(Kind::Lstm).into_iter().filter(|case| case.exchange != Exchange::BulkCopies);
    assert_caught_in(cases.collect(), &[OverwriteBeforeRead], |launch| fewer(&mut launch.protocol));
    assert_caught(Kind::Lstm, &[Deadlock], |protocol| protocol.ring = protocol.inbox - 1);
    assert_caught_in(short_passes(1, "-++"), &[Deadlock], |launch| launch.buffers = 1);
}

#[test]
fn a_removed_meeting_between_passes_is_caught() {
    let cases = short_passes(1, "-++");
    assert_caught_in(cases.clone(), &[DeadBarrier, OverwriteBeforeRead], omit(Guard::MeetBeforeReset));
    assert_caught_in(cases.clone(), &[DeadBarrier, ReadBeforeWrite], omit(Guard::MeetAfterReset));
    // Within one block, the first iteration's own meeting does as well.
    let spread = cases.into_iter().filter(|case| case.exchange != Exchange::SharedMemory);
    assert_caught_in(spread.collect(), &[ReadBeforeWrite], omit(Guard::MeetAfterState));
}

#[test]
fn a_removed_wait_for_the_cluster_is_caught() {
    // A single pass shows that a block must also outlive what is sent to it.
    for layers in ["-", "-++"] {
        let mut cases = short_passes(1, layers);
        cases.retain(|case| case.exchange == Exchange::Cluster);
        assert_caught_in(cases.clone(), &[DeadBarrier, ReadBeforeWrite], omit(Guard::MeetCluster));
        assert_caught_in(cases, &[DeadBarrier], omit(Guard::AwaitLastRound));
    }
}

#[test]
fn a_broken_copy_of_an_exchange_is_caught() {
    let mut cases = Case::all(Kind::Lstm);
    cases.retain(|case| case.exchange == Exchange::BulkCopies);
    assert_caught_in(cases.clone(), &[ReadBeforeWrite], omit(Guard::AwaitFlags));
    assert_caught_in(cases, &[OverwriteBeforeRead], omit(Guard::SecondSlotInL2));
}

#[test]
fn a_removed_meeting_of_k_slices_is_caught() {
    // A GRU reduces K slices twice in an iteration, with no exchange between.
    let trial = Trial::of_kind(Kind::Gru, [16, 100, 1, 1]);
    let cases = [Exchange::Cluster, Exchange::L2, Exchange::BulkCopies].map(|exchange| {
        let protocol = protocols(&trial.laid_out_so(&hopper(), exchange, ANY.split_k(2))).unwrap().remove(0);
        Case { exchange, launch: Launch::new(shrunk(protocol)) }
    });
    assert_caught_in(cases.to_vec(), &[OverwriteBeforeRead], omit(Guard::MeetBeforeReducing));
    assert_caught_in(cases.to_vec(), &[ReadBeforeWrite], omit(Guard::MeetAfterReducing));
}

/// The last recurrence of a trial, in one way.
fn case_of(trial: &Trial, exchange: Exchange, way: Way) -> Case {
    let protocol = protocols(&trial.laid_out_so(&hopper(), exchange, way)).unwrap().pop().unwrap();
    Case { exchange, launch: Launch::new(Protocol { octets: 2, ..shrunk(protocol) }) }
}

#[test]
fn a_removed_meeting_of_a_rescaling_is_caught() {
    let cases = EXCHANGES.map(|exchange| {
        let trial = Trial::of_kind(Kind::RnnRelu, [8, exchange.hidden_size(), 1, 1]);
        case_of(&trial, exchange, ANY.rescaled().split_k(1).gathered())
    });
    let (within_block, across_blocks) = cases.split_at(1);
    let damages = [
        (within_block, Action::Measure(0)),
        (across_blocks, Action::FindLargest(0)),
        (across_blocks, Action::Rescale(0)),
    ];
    for (cases, before) in damages {
        let remove = in_every_layer(|layer| {
            let at = layer.compute.iter().position(|&action| action == before).unwrap();
            assert_eq!(layer.compute.remove(at + 1), Action::Meet);
        });
        assert_caught_in(cases.to_vec(), &[ReadBeforeWrite], |launch| remove(&mut launch.protocol));
    }
}

#[test]
fn a_broken_exchange_of_partial_sums_is_caught() {
    let trial = Trial::of_kind(Kind::Lstm, [16, 104, 1, 1]).precision(Precision::F16).gradient();
    let [cluster, l2] = [Exchange::Cluster, Exchange::L2]
        .map(|exchange| [1, 2].map(|parts| case_of(&trial, exchange, ANY.scattered().split_k(parts))));
    let both = [cluster.clone(), l2].concat();
    let no_wait = without(|it| matches!(it, Action::AwaitSums(_)));
    assert_caught_in(cluster.to_vec(), &[ReadBeforeWrite], |launch| no_wait(&mut launch.protocol));
    let no_meeting = without(|it| matches!(it, Action::Await(_)));
    assert_caught_in(both.clone(), &[ReadBeforeWrite], |launch| no_meeting(&mut launch.protocol));
    // A block that is a round ahead also ends the barrier's round early, which can show first.
    let one_slot = in_every_layer(|layer| layer.exchanges[0].0 = 1);
    let kinds = [OverwriteBeforeRead, ReadBeforeWrite, Deadlock];
    assert_caught_in(both, &kinds, |launch| one_slot(&mut launch.protocol));
}

#[test]
fn a_broken_hand_over_between_passes_is_caught() {
    assert_caught_in(short_passes(2, RUNAWAY), &[OverwriteBeforeRead], omit(Guard::AwaitBuffer));
    assert_caught_in(short_passes(2, RUNAWAY), &[Deadlock], omit(Guard::ReportEarlierPasses));
}

/// Whether some block of a launch waits for one outside its cluster, which the GPU need not have started.
fn waits_beyond_cluster(protocol: &Protocol) -> bool {
    let Protocol { blocks, scope, groups, layers, .. } = protocol;
    let is_fed = layers.iter().any(|layer| layer.is_fed);
    let for_own_group = match scope {
        Scope::Cluster => false,
        Scope::ThroughL2 | Scope::Copied => true,
        // Such blocks exchange nothing, but a later pass reads what all of them handed over.
        Scope::OneBlock => *blocks > 1 && is_fed,
    };
    for_own_group || is_fed && *groups > 1
}

fn is_cooperative_if_it_must_be(plan: &Plan) -> Outcome {
    for work in plan.work() {
        let is_cooperative = work.kernels().into_iter().any(|kernel| plan.kernels[kernel].blocks.cooperative);
        if work.protocol.as_ref().is_some_and(waits_beyond_cluster) && !is_cooperative {
            return Err(format!("this is not launched cooperatively: {:?}", work.layout).into());
        }
    }
    Ok(())
}

#[test]
fn blocks_that_wait_beyond_their_cluster_are_launched_cooperatively() {
    let target = hopper();
    let trials =
        [suites::deep_stacks(&target), suites::every_way(&target), wide::separate_heads(&target)].concat();
    let trials = trials.into_iter().chain(suites::library_cells()).chain(suites::stacks_with_options());
    check_all(trials.chain(backward::library_cells()), |trial| {
        is_cooperative_if_it_must_be(&trial.plan(&target)?)
    });
}

#[test]
fn so_are_blocks_that_hold_whole_heads_and_take_several_passes() {
    // There is room for one layer's three heads, so no other layer is there to be waited for.
    let small = Target { sm_count: 4, resident_clusters: Vec::new(), ..hopper() };
    let trial = Trial::of_stack(&Stack::new(Kind::Slstm, 192, 5).heads(3), 8, 4).precision(Precision::F16);
    let plan = trial.laid_out_so(&small, Exchange::SharedMemory, ANY).plan(&small).unwrap();
    let [protocol] = &plan.protocols()[..] else { panic!("{plan}") };
    assert_eq!((protocol.blocks, protocol.groups, protocol.layers.len()), (3, 1, 5), "{plan}");
    assert!(waits_beyond_cluster(protocol));
    is_cooperative_if_it_must_be(&plan).unwrap();

    let every_rank = (0..60).map(|rank| Trial { rank, ..trial.clone() });
    check_all(every_rank, |trial| is_cooperative_if_it_must_be(&trial.plan(&small)?));
}

/// Those of every layout of some persistent kernels and their gradients, on a GPU with few blocks.
fn persistent_phases(trial: &Trial) -> Outcome<Vec<Phases>> {
    let (small, mut found) = (Target { sm_count: 12, ..hopper() }, Vec::new());
    for trial in [trial.clone(), trial.gradient()].iter().flat_map(|trial| mixed::layouts(trial, &small)) {
        let plan = trial.plan(&small)?;
        for (work, phases) in plan.work().into_iter().filter_map(|work| Some((work, work.phases.clone()?))) {
            if phases.has_barriers
                && !work.kernels().iter().any(|&kernel| plan.kernels[kernel].blocks.cooperative)
            {
                return Err("its blocks wait for others, but are not launched together".into());
            }
            found.push(phases);
        }
    }
    if found.is_empty() { Err("it has no phases".into()) } else { Ok(found) }
}

#[test]
fn the_phases_of_persistent_kernels_are_safe() {
    let trials = mixed::families([2, 192, 1]).into_iter().chain(mixed::random().take(6));
    check_all(trials.chain([mixed::sampler([3, 192, 4], 1)]), |trial| {
        Ok(persistent_phases(trial)?.iter().try_for_each(|phases| interleave::phases::check(phases, 6))?)
    });
}

#[test]
fn their_barriers_slots_and_marks_are_all_needed() {
    let trials = mixed::families([2, 192, 1]);
    let fault = |damage: fn(&mut Phases)| {
        let mut all = trials.iter().flat_map(|trial| persistent_phases(trial).unwrap());
        all.find_map(|mut phases| {
            damage(&mut phases);
            interleave::phases::check(&phases, 6).err().map(|fault| fault.kind)
        })
    };
    assert_eq!(fault(|phases| phases.has_barriers = false), Some(ReadBeforeWrite));
    assert_eq!(
        fault(|phases| phases.slots.iter_mut().for_each(|slots| *slots = 1)),
        Some(OverwriteBeforeRead)
    );
    let unmark = |phases: &mut Phases| {
        phases.jobs.iter_mut().flat_map(|job| &mut job.reads).for_each(|it| it.is_marked = false)
    };
    assert_eq!(fault(unmark), Some(ReadBeforeWrite));
}
