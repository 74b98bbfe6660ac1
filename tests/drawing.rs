//! The pictures of schedules and nests.

mod common;

use common::suites;
use regex::Regex;
use roxmltree::Document;
use wavefold::models::{Direction, Kind, Stack};
use wavefold::{List, Model, PictureFormat, Scenario, Stage, Tensor, dims};

fn model(stack: Stack) -> Model {
    stack.model(&stack.random_weights(1).unwrap()).unwrap()
}

fn svg(model: &Model, sizes: &[(&str, usize)]) -> String {
    let scenario = sizes.iter().fold(Scenario::new(), |scenario, &(name, size)| scenario.size(name, size));
    model.draw(Stage::Schedule, PictureFormat::Svg, &scenario).unwrap()
}

fn count(svg: &str, tag: &str) -> usize {
    Document::parse(svg).unwrap().descendants().filter(|node| node.has_tag_name(tag)).count()
}

/// The hyperplane that each point shows, row by row.
fn steps(svg: &str) -> Vec<i64> {
    let document = Document::parse(svg).unwrap();
    let points = document.descendants().filter(|node| node.has_tag_name("circle"));
    points
        .map(|point| point.next_sibling_element().unwrap().text().unwrap().trim().parse().unwrap())
        .collect()
}

/// The graph, which must be made of plain statements whose only free text is inside quotes.
fn dot(model: &Model) -> String {
    let dot = model.draw(Stage::Nests, PictureFormat::Dot, &Scenario::new()).unwrap();
    let attribute = r#"\w+=(\w+|"([^"\\\n]|\\["\\n])*")"#;
    let grammar = format!(r"^digraph \{{\n(  \w+( -> \w+)? \[{attribute}(, {attribute})*\]\n)+\}}\n$");
    assert!(Regex::new(&grammar.replace(r"\w", "[a-z0-9]")).unwrap().is_match(&dot), "{dot}");
    dot
}

#[test]
fn a_stack_has_diagonal_hyperplanes() {
    let picture = svg(&model(Stack::new(Kind::Lstm, 8, 3)), &[("length", 4)]);
    assert_eq!(steps(&picture), [0, 1, 2, 3, 1, 2, 3, 4, 2, 3, 4, 5]);
    assert_eq!(count(&picture, "line"), 6);
    assert_eq!(count(&picture, "polygon"), 2);
    assert!(picture.contains("wavefront of 6 hyperplanes") && !picture.contains('…'));
}

#[test]
fn a_grid_has_a_plane_for_each_layer() {
    let (grid, _) = common::gallery::grid::example().unwrap();
    let steps = steps(&svg(&grid, &[("source length", 2), ("target length", 2)]));
    assert!(steps.windows(12).any(|it| it == [0, 1, 1, 2, 1, 2, 2, 3, 2, 3, 3, 4]), "{steps:?}");
}

#[test]
fn arrows_show_only_the_dilation_of_their_own_layer() {
    let (dilated, _) = common::gallery::dilated::example().unwrap();
    assert_eq!(count(&svg(&dilated, &[]), "polygon"), 2);
}

#[test]
fn a_program_without_a_recurrence_has_one_hyperplane() {
    let model = Model::trace(|io| {
        let xs: List<Tensor> = io.input("xs", dims![3, 4]);
        io.output("ys", xs.map(Tensor::tanh));
    });
    let picture = svg(&model.unwrap(), &[]);
    assert!(picture.contains("all at once"));
    assert_eq!(steps(&picture), [0; 3]);
}

#[test]
fn huge_spaces_and_long_programs_are_cut_short() {
    let deep = model(Stack::new(Kind::Gru, 2, 200));
    let many = model(Stack::new(Kind::RnnTanh, 2, 20).direction(Direction::Bidirectional));
    for model in [deep, many] {
        let picture = svg(&model, &[("batch", 1000), ("length", 1_000_000)]);
        assert!(picture.len() < 150_000 && picture.contains('…'), "{} bytes", picture.len());
    }
}

#[test]
fn every_kind_of_model_can_be_drawn() {
    let random = suites::nests().take(30).chain(suites::tangles().take(20));
    for trial in suites::gallery().chain(suites::stacks_with_options().step_by(4)).chain(random) {
        // The default sizes do not suit every access operator.
        let sizes = wavefold::internal::bind(&trial.model, &trial.inputs).unwrap();
        let program = wavefold::internal::program(&trial.model);
        let given = program.sizes.iter().filter(|&(size, _)| !program.formulas.derives(size));
        let given: Vec<_> = given.map(|(size, name)| (name.as_str(), sizes[size])).collect();
        assert!(count(&svg(&trial.model, &given), "circle") > 0, "{trial}");
        assert!(dot(&trial.model).contains(" -> "), "{trial}");
    }
}

#[test]
fn the_graph_shows_what_a_recurrence_reads() {
    let graph = dot(&model(Stack::new(Kind::RnnTanh, 8, 3)));
    assert!(graph.contains(r" [i0, i1 - 1, i2] \n [i0, i1, i2 - 1] "), "{graph}");
}

#[test]
fn names_stay_text() {
    let names = ["\"]; x -> y //", "\\N\\", "&lt;門", "<b>]]>\0\n\u{ffff}"];
    let model = suites::named("</text><a href='x'>&", names).model;

    let picture = svg(&model, &[]);
    let document = Document::parse(&picture).unwrap();
    let text: String =
        document.descendants().filter(|node| node.is_text()).filter_map(|it| it.text()).collect();
    assert!(text.contains("</text><a href='x'>& = 64") && text.contains(r"<b>]]>\u{0}\n\u{ffff}"), "{text}");

    let graph = dot(&model);
    for escaped in [r#"\"]; x -> y //"#, r"\\N\\", "<a href='x'>&amp;", r"\\u{0}\\n"] {
        assert!(graph.contains(escaped), "no {escaped} in {graph}");
    }
    assert!(svg(&model.with_name(&"long".repeat(100_000)), &[]).len() < picture.len() + 1000);
}

#[test]
fn a_format_that_a_stage_lacks_is_an_error() {
    let error = model(Stack::new(Kind::Gru, 4, 1))
        .draw(Stage::Nests, PictureFormat::Svg, &Scenario::new())
        .unwrap_err();
    assert!(error.to_string().starts_with("the stage `nests` cannot be drawn as svg"), "{error}");
}
