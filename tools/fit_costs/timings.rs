//! Measured times, with the GPU that they are of, and their file.

use anyhow::{Context, Result};
use serde_json::{Value, json};
use wavefold_codegen::{Ranked, Target};

use crate::cases::{Case, LENGTHS};

/// The model only has to tell good layouts apart, so it is not fitted to those that it expects to be this much slower.
const SLOWEST_FACTOR: f64 = 3.0;

pub struct Timings {
    pub target: Target,
    pub cases: Vec<(Case, Vec<Timing>)>,
}

/// One call.
pub struct Timing {
    /// The layout's description.
    pub layout: String,
    pub length: usize,
    pub us: f64,
}

impl Timings {
    /// `time` gives, for each of some ranks of the case, the microseconds at each of the `LENGTHS`.
    pub fn add(
        &mut self,
        case: Case,
        layouts: usize,
        time: impl FnOnce(&[usize]) -> Result<Vec<Vec<f64>>>,
    ) -> Result<()> {
        let ways = case.ways(&self.target)?;
        let ranks = varied_ranks(&ways, layouts);
        let timings = ranks.iter().zip(time(&ranks)?).flat_map(|(&rank, times)| {
            let layout = ways[rank].to_string();
            LENGTHS.into_iter().zip(times).map(move |(length, us)| Timing {
                layout: layout.clone(),
                length,
                us,
            })
        });
        self.cases.push((case, timings.collect()));
        Ok(())
    }

    pub fn to_json(&self) -> String {
        let Target { arch, sm_count, shared_bytes, resident_clusters, .. } = &self.target;
        let cases = self.cases.iter().map(|(case, timings)| {
            let timings =
                timings.iter().map(|it| json!({ "layout": it.layout, "length": it.length, "us": it.us }));
            json!({ "case": case.to_string(), "timings": Vec::from_iter(timings) })
        });
        let file = json!({
            "arch": arch,
            "sm_count": sm_count,
            "shared_bytes": shared_bytes,
            "resident_clusters": resident_clusters,
            "cases": Vec::from_iter(cases),
        });
        format!("{file:#}\n")
    }

    pub fn from_json(text: &str) -> Result<Self> {
        Self::from_value(&serde_json::from_str(text)?).context("this is not a file that `measure` wrote")
    }

    fn from_value(file: &Value) -> Option<Self> {
        let count = |value: &Value| usize::try_from(value.as_u64()?).ok();
        let target = Target {
            sm_count: count(&file["sm_count"]).filter(|&count| count > 0)?,
            shared_bytes: count(&file["shared_bytes"])?,
            resident_clusters: file["resident_clusters"]
                .as_array()?
                .iter()
                .map(count)
                .collect::<Option<_>>()?,
            arch: file["arch"].as_str()?.into(),
            // The planner knows only these facts of a GPU, so any known one serves for the constants.
            ..Target::named("sm_90a")?
        };
        let timing = |it: &Value| {
            let (length, us) = (count(&it["length"])?, it["us"].as_f64().filter(|&us| us > 0.0)?);
            Some(Timing { layout: it["layout"].as_str()?.into(), length, us })
        };
        let case = |it: &Value| {
            let timings = it["timings"].as_array()?.iter().map(timing).collect::<Option<_>>()?;
            Some((it["case"].as_str()?.parse().ok()?, timings))
        };
        Some(Self { target, cases: file["cases"].as_array()?.iter().map(case).collect::<Option<_>>()? })
    }
}

/// The ranks of some good layouts: the best with each pair of exchange and engine, then the second best, and so on.
fn varied_ranks(ways: &[Ranked], count: usize) -> Vec<usize> {
    let is_good = |way: &Ranked| way.estimate_us() <= SLOWEST_FACTOR * ways[0].estimate_us();
    let kind = |rank: usize| (ways[rank].layout().exchange, ways[rank].layout().engine);
    let good = Vec::from_iter(
        (0..ways.len()).filter(|&rank| is_good(&ways[rank]) && !ways[rank].layout().is_rewritten),
    );
    let mut ranks = good.clone();
    ranks.sort_by_cached_key(|&rank| {
        good.iter().filter(|&&better| better < rank && kind(better) == kind(rank)).count()
    });
    ranks.truncate(count);
    ranks
}
