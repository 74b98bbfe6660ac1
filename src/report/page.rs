//! Renders a report. The page has no script and loads nothing, and every text in it passes through `escape`.

use wavefold_codegen::PRELUDE_START;
use wavefold_ir::join;

use super::contest::{Entrant, Side, Timing};
use super::highlight::{escape, highlight};
use super::roofline::{Roofline, scaled, significant};
use super::{Report, TYPICAL_ARCH};
use crate::run::{bytes, percent};

const STYLE: &str = include_str!("style.css");
/// How each kernel starts, on the line after its comment.
const KERNEL_START: &str = "\nextern \"C\" __global__";

pub(super) fn render(report: &Report) -> String {
    let (title, profile) = (escape(&report.title), &report.profile);
    let roofline =
        report.peaks.as_ref().and_then(|peaks| Roofline::new(peaks, report.work, profile.median_ms));
    let arrays = report.arrays.iter().map(|(name, shape)| format!("<code>{} {shape:?}</code>", escape(name)));
    let sections = [
        (if report.is_gpu { "Strategies" } else { "Threads" }, contest(report)),
        ("Kernels", kernels(report)),
        ("Roofline", roof(report, roofline.as_ref())),
        ("Wavefront", format!("<div class=\"scroll wavefront\">{}</div>", report.wavefront)),
        ("CUDA", source(report)),
    ];
    let sections = sections.map(|(name, body)| format!("<section><h2>{name}</h2>\n{body}</section>"));
    format!(
        "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\"/>\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\"/>\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\"/>\n\
         <title>{title}: wavefold profile</title>\n<style>\n{STYLE}</style></head>\n\
         <body><h1>{title}</h1>\n<p>{}, in {}. Profiled by wavefold {}.</p>\n<p class=\"arrays\">{}</p>\n{}\n{}\n\
         </body></html>\n",
        escape(&profile.device),
        profile.precision,
        env!("CARGO_PKG_VERSION"),
        join(arrays, " "),
        headlines(report, roofline.as_ref()),
        sections.join("\n")
    )
}

fn headlines(report: &Report, roofline: Option<&Roofline>) -> String {
    let profile = &report.profile;
    let peers = report.entrants.iter().filter(|entrant| entrant.side == Side::Peer);
    let best_peer = peers.filter_map(|peer| Some(peer.timing.as_ref().ok()?.ms)).reduce(f64::min);
    let figures = [
        Some(("Median call", duration(profile.median_ms))),
        best_peer
            .map(|ms| ("Speed against cuDNN's best", format!("{}×", significant(ms / profile.median_ms)))),
        roofline.map(|roofline| ("Of the roofline", percent(roofline.fraction()))),
        report.is_gpu.then(|| ("Launches", profile.launches.to_string())),
        Some(("Peak memory", bytes(profile.peak_bytes()))),
        Some(("Compiled in", duration(profile.compile_ms))),
    ];
    definitions("headlines", figures.into_iter().flatten())
}

fn contest(report: &Report) -> String {
    let times = report.entrants.iter().filter_map(|entrant| Some(entrant.timing.as_ref().ok()?.ms));
    let slowest = times.fold(f64::MIN_POSITIVE, f64::max);
    let row = |Entrant { name, side, timing }: &Entrant| {
        let (class, remark) = match side {
            Side::Profiled => ("profiled", " (profiled)"),
            Side::Alternative => ("alternative", ""),
            Side::Peer => ("peer", ""),
        };
        let cells = match timing {
            Err(reason) => format!("<td colspan=\"4\" class=\"reason\">Not run: {}</td>", escape(reason)),
            &Ok(Timing { ms, difference }) => format!(
                "<td class=\"bar\"><div style=\"width:{:.1}%\"></div></td><td>{}</td><td>{}×</td><td>{}</td>",
                100.0 * ms / slowest,
                duration(ms),
                significant(ms / report.profile.median_ms),
                if difference == 0.0 { "0".into() } else { format!("{difference:.0e}") }
            ),
        };
        format!("<tr class=\"{class}\"><th>{}{remark}</th>{cells}</tr>", escape(name))
    };
    table("contest", &["", "", "time", "ratio", "differs by"], report.entrants.iter().map(row))
        + "<p class=\"note\">Medians of warm calls whose inputs are already on the device. The last column is the \
           relative L2 distance of the outputs from those of the profiled call.</p>"
}

fn kernels(report: &Report) -> String {
    let mut rows = report.profile.rows().into_iter().map(|mut row| {
        row.truncate(if report.is_gpu { usize::MAX } else { 3 });
        row
    });
    let header = rows.next().unwrap_or_default();
    let rows = rows.zip(&report.profile.kernels).map(|(row, kernel)| {
        let name = escape(&row[0]);
        let name = if kernel.resources.is_some() { format!("<a href=\"#{name}\">{name}</a>") } else { name };
        let cells: String = row[1..].iter().map(|cell| format!("<td>{cell}</td>")).collect();
        format!("<tr><th>{name}</th>{cells}</tr>")
    });
    let note = match report.is_gpu {
        true => {
            "Timing each launch alone inflates short kernels, so the rows add up to more than the whole call."
        }
        false => "The CPU runs the schedule tile by tile, so its time is divided only by the kind of work.",
    };
    let [weights, activations] = [report.profile.weight_bytes, report.profile.activation_bytes].map(bytes);
    table("kernels", &header, rows)
        + &format!("<p class=\"note\">{note} Weights take {weights}, and activations {activations}.</p>")
}

fn roof(report: &Report, roofline: Option<&Roofline>) -> String {
    let (work, ms) = (report.work, report.profile.median_ms);
    let mut figures = vec![
        ("Products", scaled(work.operations, "FLOP")),
        ("Inputs, outputs and weights", bytes(work.bytes as usize)),
        (
            "Hyperplanes in sequence",
            format!("{}, at {} each", work.steps, duration(ms / work.steps.max(1.0))),
        ),
    ];
    let Some(roofline) = roofline else {
        let why = if report.peaks.is_some() {
            "the call has no products"
        } else {
            "this device's peaks are unknown"
        };
        return definitions("figures", figures)
            + &format!("<p class=\"note\">There is no roofline: {why}.</p>");
    };
    let (peaks, fraction) = (roofline.peaks, roofline.fraction());
    figures.extend([
        ("Achieved", scaled(roofline.achieved, "FLOP/s")),
        ("Peak arithmetic", scaled(peaks.operations_per_second, "FLOP/s")),
        ("Peak memory traffic", scaled(peaks.bytes_per_second, "B/s")),
    ]);
    format!(
        "<p>At {} FLOP per byte the roof is set by {}. The call reaches {} of it; at the roof it would take {}.</p>\n\
         <div class=\"beside\">{}{}</div>\n<p class=\"note\">{} The roof ignores that each hyperplane waits for \
         the one before, which is what limits a narrow recurrence. The products include the padding of ragged rows.</p>",
        significant(roofline.intensity),
        if roofline.intensity < roofline.ridge() { "memory" } else { "arithmetic" },
        percent(fraction),
        duration(ms * fraction),
        roofline.svg(),
        definitions("figures", figures),
        escape(&peaks.basis)
    )
}

fn source(report: &Report) -> String {
    let (plan, cuda) = match &report.code {
        Ok(code) => code,
        Err(reason) => {
            return format!("<p>There is no plan for a typical {TYPICAL_ARCH}: {}</p>", escape(reason));
        }
    };
    let mut html = match report.is_gpu {
        true => String::new(),
        false => format!(
            "<p>This did not run. It is what a typical {TYPICAL_ARCH} card would get for the same call.</p>\n"
        ),
    };
    let mut fold = |name: &str, is_open: bool, body: String| {
        let (name, open) = (escape(name), if is_open { " open=\"\"" } else { "" });
        // A link to something inside a fold opens it.
        html +=
            &format!("<details{open}><summary>{name}</summary><pre id=\"{name}\">{body}</pre></details>\n");
    };
    fold("plan", true, escape(plan));
    let (kernels, prelude) = cuda.split_at(cuda.find(PRELUDE_START).unwrap_or(cuda.len()));
    // Each kernel's comment follows a blank line.
    let starts = kernels.match_indices(KERNEL_START).map(|(at, _)| kernels[..at].rfind("\n\n").unwrap_or(0));
    let starts = Vec::from_iter(starts.chain([kernels.len()]));
    fold("header", false, highlight(kernels[..starts[0]].trim()));
    let slowest = report.profile.kernels.iter().max_by(|a, b| a.total_ms.total_cmp(&b.total_ms));
    for range in starts.windows(2) {
        let kernel = kernels[range[0]..range[1]].trim();
        let name = kernel_name(kernel);
        fold(name, slowest.is_some_and(|slowest| slowest.name == name), highlight(kernel));
    }
    fold("prelude", false, highlight(prelude.trim()));
    html
}

/// The word that starts the line after `__global__`.
fn kernel_name(kernel: &str) -> &str {
    let line = kernel.lines().skip_while(|line| !line.contains("__global__")).nth(1);
    line.and_then(|line| line.split('(').next()).unwrap_or("kernel")
}

fn table(class: &str, header: &[impl AsRef<str>], rows: impl Iterator<Item = String>) -> String {
    let header: String = header.iter().map(|name| format!("<th>{}</th>", name.as_ref())).collect();
    let rows = join(rows, "\n");
    format!(
        "<div class=\"scroll\"><table class=\"{class}\"><thead><tr>{header}</tr></thead>\n<tbody>{rows}</tbody></table></div>\n"
    )
}

fn definitions<'a>(class: &str, figures: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let figures =
        figures.into_iter().map(|(name, value)| format!("<div><dt>{name}</dt><dd>{value}</dd></div>"));
    format!("<dl class=\"{class}\">{}</dl>", join(figures, ""))
}

fn duration(ms: f64) -> String {
    let (value, unit) = match ms {
        ..0.001 => (ms * 1e6, "ns"),
        ..1.0 => (ms * 1e3, "µs"),
        ..1000.0 => (ms, "ms"),
        _ => (ms / 1e3, "s"),
    };
    format!("{} {unit}", significant(value))
}
