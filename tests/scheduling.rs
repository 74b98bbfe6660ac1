//! What the scheduler derives from a model's access maps, and what is fused on the way there.

mod common;

use std::time::{Duration, Instant};

use common::gallery::{dilated, grid};
use wavefold::models::{Direction, Kind, Stack};
use wavefold::{Array, Io, List, Model, Tensor, dims, internal};
use wavefold_ir::nests::{Access, BufferKind, Nest, lower};
use wavefold_ir::schedule::{Schedule, Stage, Wavefront, schedule};
use wavefold_ir::{Binary, Extent, Op, Sizes, join};

type Seq = List<Tensor>;

const WIDTH: usize = 8;
const BATCH: usize = 2;
const LENGTH: usize = 7;

fn schedule_of(model: &Model) -> Schedule {
    schedule(lower(internal::program(model)))
}

fn traced(define: impl FnOnce(&Io)) -> Schedule {
    schedule_of(&Model::trace(define).unwrap())
}

fn library(stack: Stack) -> Model {
    stack.model(&stack.random_weights(0).unwrap()).unwrap()
}

fn sizes(schedule: &Schedule) -> Sizes {
    schedule.nests.sizes.map(|name| if name == "batch" { BATCH } else { LENGTH })
}

fn only_wavefront(schedule: &Schedule) -> &Wavefront {
    let [Stage::Wavefront(wavefront)] = &schedule.run[..] else { panic!("not one wavefront:\n{schedule}") };
    wavefront
}

fn hyperplanes(schedule: &Schedule) -> usize {
    only_wavefront(schedule).steps(&schedule.nests, &sizes(schedule)) as usize
}

fn nests<'a>(schedule: &'a Schedule, stages: &'a [Stage]) -> Vec<&'a Nest> {
    stages.iter().flat_map(Stage::members).map(|member| &schedule.nests.nests[member.nest]).collect()
}

fn count(nests: &[&Nest], op: &Op) -> usize {
    nests.iter().flat_map(|nest| nest.cell.values()).filter(|node| node.op() == Some(op)).count()
}

/// The shape of the matrix of each product that a call computes.
fn matrices(schedule: &Schedule) -> Vec<Vec<usize>> {
    let nests = nests(schedule, &schedule.run).into_iter();
    nests.flat_map(|nest| nest.matmuls().map(|(_, _, matrix)| nest.cell[matrix].shape.0.clone())).collect()
}

fn weight(io: &Io, name: &str, shape: &[usize]) -> Tensor {
    io.weight(name, &Array::zeros(shape))
}

fn layer(xs: Seq, (w, u): (Tensor, Tensor)) -> Seq {
    recur(xs, |h, x| (x.matmul(w) + h.matmul(u)).tanh())
}

fn recur(xs: Seq, step: impl FnOnce(Tensor, Tensor) -> Tensor) -> Seq {
    let (_, hs) = xs.scan(Tensor::zeros([WIDTH]), |h, x| {
        let h = step(h, x);
        (h, h)
    });
    hs
}

fn batch(io: &Io, width: usize) -> List<Seq> {
    io.input("xss", dims!["batch", "length", width])
}

fn stacked_weights(io: &Io, depth: usize) -> List<(Tensor, Tensor)> {
    let [ws, us] = ["w", "u"].map(|name| io.weight::<Seq>(name, &Array::zeros([depth, WIDTH, WIDTH])));
    ws.zip(us)
}

fn folded(depth: usize) -> Schedule {
    traced(|io| {
        let layers = stacked_weights(io, depth);
        io.output("yss", batch(io, WIDTH).map(|xs| layers.fold(xs, layer)));
    })
}

fn host_loop(depth: usize, input_width: usize) -> Schedule {
    traced(|io| {
        let layers = (0..depth).map(|d| {
            let rows = if d == 0 { input_width } else { WIDTH };
            (weight(io, &format!("w{d}"), &[rows, WIDTH]), weight(io, &format!("u{d}"), &[WIDTH, WIDTH]))
        });
        io.output(
            "yss",
            layers.fold(batch(io, input_width), |xss, weights| xss.map(|xs| layer(xs, weights))),
        );
    })
}

/// One recurrent layer over a batch, with this step.
fn cell(step: impl FnOnce(&Io, Tensor, Tensor) -> Tensor) -> Schedule {
    traced(|io| io.output("yss", batch(io, WIDTH).map(|xs| recur(xs, |h, x| step(io, h, x)))))
}

#[test]
fn the_reference_example_has_the_published_offsets() {
    let schedule = traced(|io| {
        let layers = stacked_weights(io, 4);
        let all_layers = |xs| layers.scan(xs, |xs, weights| [layer(xs, weights); 2].into()).1;
        io.output("ysss", batch(io, WIDTH).map(all_layers).transpose().map(List::transpose));
    });
    let (sizes, wavefront) = (sizes(&schedule), only_wavefront(&schedule));
    let [member] = &wavefront.members[..] else { panic!("not one nest:\n{schedule}") };
    let (depth, time) = (1, 2);
    let mut writes = schedule.nests.nests[member.nest].writes.iter().map(|write| &write.target);
    let ysss = writes.find(|target| schedule.nests.buffers[target.buffer].name == "ysss").unwrap();

    // A read is shown as the place in `ysss` of the tensor that it needs.
    let mut dependences = schedule.nests.dependences();
    dependences.retain(|dependence| dependence.producer == member.nest);
    dependences.sort_by_key(|dependence| std::cmp::Reverse(dependence.vector()));
    let reads = dependences.iter().map(|dependence| ysss.substitute(&|axis| dependence.point[axis].clone()));
    let accesses: Vec<Access> = [ysss.clone()].into_iter().chain(reads).collect();

    let vectors = dependences.iter().map(|dependence| format!("{:?}", dependence.vector().unwrap()));
    let strides = accesses.iter().map(|access| schedule.stride(member, depth, access, &sizes).unwrap());
    let mut lines = vec![
        format!("dependences over (batch, depth, length): {}", join(vectors, ", ")),
        format!("normal: {:?}", member.normal),
        format!("strides: {}", join(strides, ", ")),
        "k | writes ysss | reads xs | reads hs".into(),
    ];
    for step in 0..wavefront.steps(&schedule.nests, &sizes) {
        let interior = (1..4).filter_map(|layer| {
            let mut point = [0, layer, 0];
            (member.place(&mut point, step, &schedule.nests, &sizes) && point[time] >= 1).then_some(point)
        });
        let points: Vec<_> = interior.collect();
        let column = |access| join(points.iter().map(|point| schedule.offset(access, point, &sizes)), ", ");
        if !points.is_empty() {
            lines.push(format!("{step} | {}", join(accesses.iter().map(column), " | ")));
        }
    }
    insta::assert_snapshot!(lines.join("\n"), @r"
    dependences over (batch, depth, length): [0, 1, 0], [0, 0, 1]
    normal: [0, 1, 1]
    strides: 12, 12, 12
    k | writes ysss | reads xs | reads hs
    2 | 16 | 2 | 14
    3 | 18, 30 | 4, 16 | 16, 28
    4 | 20, 32, 44 | 6, 18, 30 | 18, 30, 42
    5 | 22, 34, 46 | 8, 20, 32 | 20, 32, 44
    6 | 24, 36, 48 | 10, 22, 34 | 22, 34, 46
    7 | 26, 38, 50 | 12, 24, 36 | 24, 36, 48
    8 | 40, 52 | 26, 38 | 38, 50
    9 | 54 | 40 | 52
    ");
}

#[test]
fn a_stack_states_its_carries_along_layers_and_time() {
    insta::assert_snapshot!(folded(4).nests, @r#"
    weight m0 "w": List<4, Tensor[8, 8]>
    weight m1 "u": List<4, Tensor[8, 8]>
    input m2 "xss": List<batch, List<length, Tensor[8]>>
    temporary m3 "constant": Tensor[8]
    temporary m4 "tanh": List<batch, List<4, List<length, Tensor[8]>>>
    output m5 "yss": List<batch, List<length, Tensor[8]>>

    nest0 over ()
      v0: [8] = constant 0.0
      m3[] <- v0

    nest1 over (i0 < batch, i1 < 4, i2 < length)
      v0: [8] = (m2[i0, i2] if i1 = 0, else m4[i0, i1 - 1, i2])
      v1: [8, 8] = m0[i1]  # "w"
      v2: [8] = matmul v0, v1
      v3: [8] = (m3[] if i2 = 0, else m4[i0, i1, i2 - 1])
      v4: [8, 8] = m1[i1]  # "u"
      v5: [8] = matmul v3, v4
      v6: [8] = add v2, v5
      v7: [8] = tanh v6
      carry v0 <- v7 at i1 - 1, in m4, from m2[i0, i2]
      carry v3 <- v7 at i2 - 1, in m4, from m3[]
      m4[i0, i1, i2] <- v7
      m5[i0, i2] <- v7 at i1 = 3
    "#);
}

/// The axis and the distance of each carry of a call's nests.
fn carries(schedule: &Schedule) -> Vec<(usize, usize)> {
    let carries = nests(schedule, &schedule.run).into_iter().flat_map(|nest| &nest.carries);
    let mut found = Vec::from_iter(carries.map(|carry| (carry.axis, carry.distance)));
    found.sort();
    found
}

#[test]
fn carries_survive_every_pass() {
    // Rolling puts the layers after time.
    assert_eq!(carries(&host_loop(3, WIDTH)), [(1, 1), (2, 1)]);
    let both_ways = Stack::new(Kind::Lstm, WIDTH, 1).direction(Direction::Bidirectional).ragged();
    assert_eq!(carries(&schedule_of(&library(both_ways))), [(1, 1); 2]);
    // Each of a grid's two states goes to the next layer, and along its own side.
    assert_eq!(carries(&schedule_of(&grid::example().unwrap().0)), [(1, 1), (1, 1), (2, 1), (3, 1)]);
}

#[test]
fn a_dilated_scan_carries_over_its_dilation() {
    let schedule = traced(|io| {
        let step = |h: Tensor, x: Tensor| [(h + x).tanh(); 2].into();
        io.output(
            "yss",
            batch(io, WIDTH).map(|xs| -> Seq { xs.dilated_scan(3, Tensor::zeros([WIDTH]), step) }),
        );
    });
    assert_eq!(carries(&schedule), [(1, 3)]);
}

#[test]
fn a_host_loop_gets_the_wavefront_of_the_fold() {
    for depth in [1, 2, 3, 20] {
        for schedule in [folded(depth), host_loop(depth, WIDTH)] {
            assert_eq!(hyperplanes(&schedule), LENGTH + depth - 1, "{schedule}");
            assert_eq!(only_wavefront(&schedule).members.len(), 1, "{schedule}");
        }
    }
}

#[test]
fn a_first_layer_of_another_width_joins_the_wavefront() {
    for depth in [2, 3, 20] {
        let schedule = host_loop(depth, 3);
        assert_eq!(hyperplanes(&schedule), LENGTH + depth - 1, "{schedule}");
        assert_eq!(only_wavefront(&schedule).members.len(), 2, "{schedule}");
    }
}

#[test]
fn residual_layers_keep_the_wavefront() {
    let residual = |xs: Seq, weights| layer(xs, weights).zip(xs).map(|(h, x)| h + x);
    let depth = 5;
    let fold = traced(|io| {
        let layers = stacked_weights(io, depth);
        io.output("yss", batch(io, WIDTH).map(|xs| layers.fold(xs, residual)));
    });
    let host_loop = traced(|io| {
        let layers = stacked_weights(io, depth);
        io.output("yss", batch(io, WIDTH).map(|xs| (0..depth).map(|d| layers.at(d)).fold(xs, residual)));
    });
    for schedule in [fold, host_loop] {
        assert_eq!(hyperplanes(&schedule), LENGTH + depth - 1, "{schedule}");
        assert_eq!(only_wavefront(&schedule).members.len(), 1, "{schedule}");
    }
}

#[test]
fn backward_layers_keep_the_wavefront_and_copy_nothing() {
    for width in [WIDTH, 3] {
        let schedule = schedule_of(&library(
            Stack::new(Kind::Gru, WIDTH, 4).input_width(width).direction(Direction::Backward),
        ));
        assert_eq!(hyperplanes(&schedule), LENGTH + 3, "{schedule}");
    }
}

#[test]
fn two_directions_are_one_nest_whose_input_is_never_joined() {
    let schedule = schedule_of(&library(Stack::new(Kind::Gru, WIDTH, 3).direction(Direction::Bidirectional)));
    let [layers @ .., joining] = &nests(&schedule, &schedule.run)[..] else { panic!("nothing runs") };
    assert_eq!(
        (layers.len(), count(layers, &Op::Concat), count(&[joining], &Op::Concat)),
        (3, 0, 1),
        "{schedule}"
    );
    assert!(layers.iter().all(|layer| layer.extents()[2] == Extent::Fixed(2)), "{schedule}");
}

/// How many list levels each export has.
fn export_levels(schedule: &Schedule) -> Vec<usize> {
    let exports = schedule.nests.buffers.values().filter(|buffer| buffer.kind == BufferKind::Export);
    exports.map(|buffer| buffer.ty.lists.len()).collect()
}

#[test]
fn layers_share_one_export_unless_they_are_read_side_by_side() {
    let read = |finish: fn(&Io, [List<Seq>; 2])| {
        traced(|io| {
            let layers = stacked_weights(io, 2);
            let all_layers = |xs| layers.scan(xs, |xs, weights| [layer(xs, weights); 2].into()).1;
            let all: List<List<Seq>> = batch(io, WIDTH).map(all_layers);
            finish(io, [0, 1].map(|depth| all.map(|layers| layers.at(depth))));
        })
    };
    let apart = read(|io, [lower, upper]| {
        io.output("a", lower.map(|hs| hs.map(Tensor::exp)));
        io.output("b", upper.map(|hs| hs.map(Tensor::tanh)));
    });
    assert_eq!(export_levels(&apart), [3], "{}", apart.nests);
    let together = read(|io, [lower, upper]| {
        io.output("a", lower.zip(upper).map(|(lower, upper)| lower.zip(upper).map(|(a, b)| a * b)));
    });
    assert_eq!(export_levels(&together), [2, 2], "{}", together.nests);
}

#[test]
fn a_ragged_nest_shows_where_its_rows_end() {
    for (direction, is_forward) in [(Direction::Forward, true), (Direction::Bidirectional, false)] {
        let schedule = schedule_of(&library(Stack::new(Kind::Lstm, WIDTH, 2).direction(direction).ragged()));
        for member in schedule.run.iter().flat_map(Stage::members) {
            let found = schedule.nests.row_length(member.nest).map(|row| row.is_forward);
            assert_eq!(found, member.sweep.map(|_| is_forward), "{}", schedule.nests);
        }
    }
}

#[test]
fn dilated_layers_share_one_wavefront() {
    let schedule = schedule_of(&dilated::example().unwrap().0);
    assert_eq!(
        (hyperplanes(&schedule), only_wavefront(&schedule).members.len()),
        (LENGTH + dilated::DEPTH - 1, 1)
    );
    assert!(schedule.rings.values().flatten().all(|ring| ring.window == (1 << (dilated::DEPTH - 1)) + 1));
}

#[test]
fn a_grid_has_one_hyperplane_with_two_strides() {
    let schedule = schedule_of(&grid::example().unwrap().0);
    let [member] = &only_wavefront(&schedule).members[..] else { panic!("not one nest:\n{schedule}") };
    assert_eq!((&member.normal[..], member.rows_and_cells(&schedule.nests).1.len()), (&[0, 1, 1, 1][..], 2));
    assert_eq!(hyperplanes(&schedule), grid::DEPTH + 2 * LENGTH - 2);
}

#[test]
fn every_library_cell_is_one_fused_wavefront_that_stores_only_rings() {
    let shapes = [1, 2, 5].into_iter().flat_map(|depth| [(depth, None), (depth, Some(3))]);
    for (kind, (depth, input_width)) in
        shapes.flat_map(|shape| Kind::ALL.iter().map(move |&kind| (kind, shape)))
    {
        let stack = Stack::new(kind, WIDTH, depth);
        let model = library(input_width.into_iter().fold(stack, Stack::input_width));
        let schedule = schedule_of(&model);
        let context = format!("{kind} of depth {depth}:\n{}\n{schedule}", schedule.nests);
        assert_eq!(hyperplanes(&schedule), LENGTH + depth - 1, "{context}");

        // With no other nest, these also compute the input's product and write the outputs.
        let nests = nests(&schedule, &schedule.run);
        assert_eq!(nests.len(), if input_width.is_some() { depth.min(2) } else { 1 }, "{context}");
        for nest in nests {
            let buffers = &schedule.nests.buffers;
            let written = || nest.writes.iter().map(|write| write.target.buffer);
            let is_output = |buffer| matches!(buffers[buffer].kind, BufferKind::Output(_));
            let is_short_ring = |buffer| schedule.rings[buffer].as_ref().is_some_and(|ring| ring.window == 2);
            assert!(nest.matmuls().count() >= 2 && written().any(is_output), "{context}");
            assert!(written().all(|buffer| is_output(buffer) || is_short_ring(buffer)), "{context}");
        }
    }
}

#[test]
fn the_librarys_two_biases_are_added_once() {
    let add = Op::Binary(Binary::Add);
    // A GRU's reset gate comes between its biases, and the sLSTM has only one.
    let has_two = |kind: &&Kind| !matches!(kind, Kind::Gru | Kind::GruResetFirst | Kind::Slstm);
    for &kind in Kind::ALL.iter().filter(has_two) {
        for depth in [1, 2, 5] {
            let schedule = schedule_of(&library(Stack::new(kind, WIDTH, depth)));
            assert_eq!(count(&nests(&schedule, &schedule.prepare), &add), 1, "{kind}:\n{}", schedule.nests);
            let mut read = nests(&schedule, &schedule.run)[0].sources().flat_map(|source| source.accesses());
            let is_raw = |name: &str| ["bias_ih", "bias_hh"].contains(&name);
            assert!(!read.any(|access| is_raw(&schedule.nests.buffers[access.buffer].name)), "{kind}");
        }
    }
}

#[test]
fn biases_written_apart_are_folded() {
    let schedule = cell(|io, h, x| {
        let [w, u] = ["w", "u"].map(|name| weight(io, name, &[WIDTH, WIDTH]));
        let [a, b] = ["a", "b"].map(|name| weight(io, name, &[WIDTH]));
        ((x.matmul(w) + a) + (h.matmul(u) + b)).tanh()
    });
    let adds = |stages| count(&nests(&schedule, stages), &Op::Binary(Binary::Add));
    assert_eq!((adds(&schedule.prepare), adds(&schedule.run)), (1, 2), "{}", schedule.nests);
}

#[test]
fn products_of_one_operand_are_merged() {
    let schedule = cell(|io, h, x| {
        let [a, b, c] = ["a", "b", "c"].map(|gate| {
            let [w, u] = ["w", "u"].map(|side| weight(io, &format!("{side}{gate}"), &[WIDTH, WIDTH]));
            x.matmul(w) + h.matmul(u)
        });
        a.sigmoid() * b.tanh() + c.sigmoid() * h
    });
    assert_eq!(matrices(&schedule), [[WIDTH, 3 * WIDTH]; 2], "{}", schedule.nests);
    assert_eq!(count(&nests(&schedule, &schedule.prepare), &Op::Concat), 2);
}

#[test]
fn columns_that_a_split_drops_are_never_computed() {
    let schedule = cell(|io, h, x| {
        let [w, u] = ["w", "u"].map(|name| weight(io, name, &[WIDTH, 4 * WIDTH]));
        let [a, _, b, _] = (x.matmul(w) + h.matmul(u) + weight(io, "b", &[4 * WIDTH])).split();
        a.sigmoid() * b.tanh()
    });
    assert_eq!(matrices(&schedule), [[WIDTH, 2 * WIDTH]; 2], "{}", schedule.nests);
}

#[test]
fn a_deep_host_loop_is_scheduled_quickly() {
    let model = library(Stack::new(Kind::Lstm, WIDTH, 64).input_width(3));
    let schedule = schedule_of(&model);
    assert_eq!(hyperplanes(&schedule), LENGTH + 63);
    assert!(nests(&schedule, &schedule.run)[1].extents().contains(&Extent::Fixed(63)));
    // The best of several tries, since other tests share the processor.
    let tries = (0..20).map(|_| {
        let start = Instant::now();
        schedule_of(&model);
        start.elapsed()
    });
    let best = tries.min().unwrap();
    assert!(best < Duration::from_millis(50), "took {best:?}");
}
