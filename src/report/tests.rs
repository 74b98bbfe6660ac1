//! The page from made-up measurements, and the parts of measuring that need no GPU.

use roxmltree::{Document, ParsingOptions};
use wavefold_runtime::cuda::Properties;

use super::contest::{Side, Timing};
use super::*;
use crate::models::{Direction, Kind, Layout, Stack};
use crate::{Array, KernelProfile, KernelResources, Precision, Role};

const HOSTILE: &str = "</title><script>alert(\"&\")</script>";

fn card() -> Properties {
    Properties {
        name: "A card".into(),
        compute_capability: (9, 0),
        sm_count: 100,
        shared_bytes_per_block: 0,
        l2_bytes: 0,
        max_threads_per_sm: 0,
        memory_bytes: 0,
        clock_khz: 2_000_000,
        memory_clock_khz: 2_500_000,
        memory_bus_bits: 4096,
    }
}

fn model(stack: &Stack) -> Model {
    stack.model(&stack.random_weights(1).unwrap()).unwrap()
}

#[test]
fn a_gradient_of_everything_is_three_times_the_work() {
    let forward = model(&Stack::new(Kind::Lstm, 16, 2));
    let all = crate::Gradient::of_outputs(["output"]).inputs(["input", "h_0"]);
    let operations = |model: &Model| {
        let given = model.inputs().into_iter().filter(|port| !port.is_optional).map(|port| port.name);
        let sizes = model.bind(Vec::from_iter(given).iter().map(|name| (&**name, &[5, 3, 16][..]))).unwrap();
        Work::of(model, &sizes, Precision::F32, 0).operations
    };
    assert_eq!(operations(&forward.gradient(&all).unwrap()), 3.0 * operations(&forward));
}

/// A real plan and picture, with times that a GPU might give.
fn gpu_report(name: &str) -> Report {
    let model = model(&Stack::new(Kind::Lstm, 128, 4)).with_name(name);
    let sizes = model.bind([("input", &[50, 64, 128][..])]).unwrap();
    let request = pipeline::request(&model, &Options::new(), Target::named("sm_90a").unwrap());
    let plan = pipeline::plan(&model, &request, &sizes).unwrap();
    let kernel = KernelProfile {
        name: plan.kernels.values().last().unwrap().name.clone(),
        role: Role::Fused,
        calls: 1,
        total_ms: 0.1,
        min_ms: 0.1,
        max_ms: 0.1,
        resources: Some(KernelResources {
            registers: 168,
            spilled_bytes: 0,
            shared_bytes: 40960,
            occupancy: 0.2,
        }),
    };
    let entrant = |name: &str, side, ms| Entrant {
        name: name.into(),
        side,
        timing: Ok(Timing { ms, difference: 2e-7 }),
    };
    Report {
        title: name.into(),
        is_gpu: true,
        arrays: vec![(name.into(), vec![50, 64, 128])],
        profile: Profile {
            device: name.into(),
            precision: Precision::F32,
            median_ms: 0.1,
            launches: 1,
            compile_ms: 1500.0,
            weight_bytes: 4 << 20,
            activation_bytes: 3 << 20,
            kernels: vec![kernel],
        },
        entrants: vec![
            entrant("auto", Side::Profiled, 0.1),
            entrant("stepped", Side::Alternative, 0.3),
            Entrant { name: "cublas-fused".into(), side: Side::Alternative, timing: Err(name.into()) },
            entrant("cuDNN static graph (its best)", Side::Peer, 0.5),
            entrant("cuDNN standard eager", Side::Peer, 2.0),
        ],
        work: Work::of(&model, &sizes, Precision::F32, 3 << 20),
        peaks: Peaks::of_gpu(&card(), Precision::F32),
        wavefront: draw::space::draw(name, model.schedule(), &sizes),
        code: Ok((plan.to_string(), plan.cuda())),
    }
}

/// The page is also well-formed XML, so nothing can hide in it.
fn parse(page: &str) -> Document<'_> {
    Document::parse_with_options(page, ParsingOptions { allow_dtd: true, ..Default::default() }).unwrap()
}

fn texts(page: &Document, tag: &str) -> Vec<String> {
    let elements = page.descendants().filter(|node| node.tag_name().name() == tag);
    elements
        .map(|it| it.descendants().filter(|node| node.is_text()).filter_map(|node| node.text()).collect())
        .collect()
}

#[test]
fn a_gpu_page_compares_with_the_best_peer_and_links_each_kernel_to_its_source() {
    let report = gpu_report("model.safetensors");
    let html = page::render(&report);
    let page = parse(&html);
    assert_eq!(texts(&page, "h2"), ["Strategies", "Kernels", "Roofline", "Wavefront", "CUDA"]);
    // 3.36 GFLOP in 0.1 ms, of a third of 100 * 2 GHz * 4096.
    assert_eq!(texts(&page, "dd")[..4], ["100 µs", "5.00×", "12.3%", "1"]);
    let link = page.descendants().find_map(|node| node.attribute("href")).unwrap();
    assert!(page.descendants().any(|node| node.attribute("id") == link.strip_prefix('#')));
    let words = |text: &str| text.split_whitespace().collect::<String>();
    assert_eq!(words(&texts(&page, "pre")[1..].concat()), words(&report.code.unwrap().1));
    assert!(html.contains("<i class=\"special\">__global__</i>"));
}

#[test]
fn names_stay_text() {
    let html = page::render(&gpu_report(HOSTILE));
    let page = parse(&html);
    assert!(texts(&page, "script").is_empty());
    assert_eq!(texts(&page, "h1"), [HOSTILE]);
}

#[test]
fn a_page_says_why_it_lacks_a_part() {
    let html = page::render(&Report { peaks: None, code: Err("too wide".into()), ..gpu_report("m") });
    assert!(html.contains("peaks are unknown") && html.contains("too wide"));
    let report = gpu_report("m");
    let html = page::render(&Report { work: Work { operations: 0.0, ..report.work }, ..report });
    assert!(html.contains("the call has no products"));
}

#[test]
fn peaks_follow_from_the_attributes() {
    let peaks = Peaks::of_gpu(&card(), Precision::F16).unwrap();
    assert_eq!((peaks.operations_per_second, peaks.bytes_per_second), (819.2e12, 2.56e12));
    assert_eq!(Peaks::of_gpu(&Properties { clock_khz: 0, ..card() }, Precision::F16), None);
    assert_eq!(Peaks::of_gpu(&Properties { compute_capability: (99, 0), ..card() }, Precision::F16), None);
}

#[test]
fn work_counts_each_product_of_a_call() {
    let model = model(&Stack::new(Kind::Gru, 8, 3).input_width(5));
    let work = Work::of(&model, &model.bind([("input", &[10, 2, 5][..])]).unwrap(), Precision::F16, 1000);
    let matrices = 24 * (5 + 8) + 2 * 24 * (8 + 8);
    assert_eq!(work.operations, f64::from(2 * 10 * 2 * matrices));
    assert_eq!(work.bytes, f64::from(1000 + 2 * (matrices + 6 * 24)));
    assert_eq!(work.steps, 12.0);
}

#[test]
fn cudnn_gets_the_same_call_with_time_first_and_every_state() {
    let stack = Stack::new(Kind::Lstm, 4, 2).input_width(3).direction(Direction::Bidirectional).ragged();
    let weights = stack.random_weights(1).unwrap();
    let input = |shape: &[usize]| Array::from_fn(shape, |at| (at as f32).sin());
    let calls = [
        (Layout::BatchFirst, input(&[2, 5, 3]), Array::new([2], [5.0, 3.0])),
        (Layout::Unbatched { is_length_scalar: true }, input(&[5, 3]), Array::new([], [4.0])),
    ];
    for (layout, input, lengths) in calls {
        let dict = StateDict {
            stack: stack.clone().layout(layout),
            weights: weights.clone(),
            keys: Default::default(),
            ignored_tensors: Vec::new(),
        };
        let inputs = Arrays::from([("input", input), ("lengths", lengths.unwrap())]);
        let wanted =
            cudnn::time_first(&dict.stack.model(&dict.weights).unwrap().interpret(&inputs).unwrap(), layout);
        let job = cudnn::job(dict, &inputs, &wanted, Precision::F32).unwrap();
        assert_eq!(job.inputs.len(), 4);
        assert_eq!(stack.model(&job.weights).unwrap().interpret(&job.inputs).unwrap(), wanted);
    }
}
