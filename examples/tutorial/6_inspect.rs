//! Lesson 6: what the compiler makes of a stack, from its schedule to its CUDA. None of it needs a GPU.

use std::error::Error;
use std::fs;
use std::path::Path;

use wavefold::models::{Kind, Stack};
use wavefold::{Options, PictureFormat, Precision, Scenario, Stage};

fn main() -> Result<(), Box<dyn Error>> {
    // The library's cells are written in the same language as yours.
    let stack = Stack::new(Kind::RnnTanh, 64, 4);
    let model = stack.model(&stack.random_weights(1)?)?;
    let options = Options::new().precision(Precision::F16);
    let scenario = Scenario::new().arch("sm_90a").options(&options).size("batch", 32).size("length", 10);
    let inspect = |stage| model.inspect(stage, &scenario);

    // The three loops became one nest, over the batch (i0), the layers (i1) and time (i2). A point reads only
    // the layer below and the step before, so all points with the same k = i1 + i2 can run at once.
    let schedule = inspect(Stage::Schedule)?;
    println!("{schedule}");
    assert!(schedule.contains("on k = i1 + i2"));

    // The plan says which kernels run those hyperplanes. It is made for a typical length, and serves any.
    println!("{}", inspect(Stage::Plan)?);

    // The source starts with the kernel that does most of the work. A value marked with `named("h")` is called `h` there.
    let cuda = inspect(Stage::Cuda)?;
    assert!(cuda.contains("__global__"));

    let folder = Path::new("target").join("tutorial");
    fs::create_dir_all(&folder)?;
    fs::write(folder.join("kernels.cu"), cuda)?;
    fs::write(folder.join("schedule.svg"), model.draw(Stage::Schedule, PictureFormat::Svg, &scenario)?)?;
    fs::write(folder.join("nests.dot"), model.draw(Stage::Nests, PictureFormat::Dot, &scenario)?)?;
    println!("kernels.cu, schedule.svg and nests.dot are in {}", folder.display());
    Ok(())
}
