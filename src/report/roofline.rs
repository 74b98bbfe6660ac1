//! A call's place under the roof that its device's arithmetic and memory make.

use super::peaks::Peaks;
use super::work::Work;

const WIDTH: f64 = 420.0;
const HEIGHT: f64 = 280.0;
/// The room for the axes' labels.
const LEFT: f64 = 64.0;
const BELOW: f64 = 42.0;
const MARGIN: f64 = 20.0;

pub(super) struct Roofline<'a> {
    pub peaks: &'a Peaks,
    /// Operations per byte.
    pub intensity: f64,
    /// Operations per second.
    pub achieved: f64,
}

impl<'a> Roofline<'a> {
    /// None for a call without products, which has no place on it.
    pub fn new(peaks: &'a Peaks, work: Work, ms: f64) -> Option<Self> {
        let (intensity, achieved) = (work.operations / work.bytes, work.operations / ms * 1e3);
        (intensity.is_normal() && achieved.is_normal()).then_some(Self { peaks, intensity, achieved })
    }

    /// The intensity from which arithmetic is the limit.
    pub fn ridge(&self) -> f64 {
        self.peaks.operations_per_second / self.peaks.bytes_per_second
    }

    fn roof_at(&self, intensity: f64) -> f64 {
        self.peaks.operations_per_second.min(intensity * self.peaks.bytes_per_second)
    }

    pub fn fraction(&self) -> f64 {
        self.achieved / self.roof_at(self.intensity)
    }

    /// The picture, on logarithmic axes that span whole decades. The page's style colours it.
    pub fn svg(&self) -> String {
        let (ridge, peak) = (self.ridge(), self.peaks.operations_per_second);
        let across = Decades::around(self.intensity.min(ridge) / 3.0, self.intensity.max(ridge) * 3.0);
        let [least, most] = [across.first, across.last].map(|decade| 10_f64.powi(decade));
        let up = Decades::around(self.achieved.min(self.roof_at(least)) / 2.0, self.achieved.max(peak) * 2.0);
        let (right, bottom) = (WIDTH - MARGIN, HEIGHT - BELOW);
        let x = |intensity| across.place(intensity, LEFT, right);
        let y = |rate| up.place(rate, bottom, MARGIN / 2.0);
        let text = |x: f64, y: f64, anchor: &str, text: &str| {
            format!("<text x=\"{x:.0}\" y=\"{y:.0}\" text-anchor=\"{anchor}\">{text}</text>")
        };

        let mut parts = Vec::new();
        for value in across.values() {
            parts.push(format!("<path class=\"grid\" d=\"M{:.0} {}V{bottom}\"/>", x(value), MARGIN / 2.0));
            parts.push(text(x(value), bottom + 16.0, "middle", &scaled(value, "")));
        }
        for value in up.values() {
            parts.push(format!("<path class=\"grid\" d=\"M{LEFT} {:.0}H{right}\"/>", y(value)));
            parts.push(text(LEFT - 6.0, y(value) + 4.0, "end", &scaled(value, "")));
        }
        parts.push(text((LEFT + right) / 2.0, HEIGHT - 6.0, "middle", "FLOP per byte"));
        parts.push(format!(
            "<g transform=\"rotate(-90)\">{}</g>",
            text(-bottom / 2.0, 10.0, "middle", "FLOP/s")
        ));
        let corners = [least, ridge, most].map(|at| format!("{:.1},{:.1}", x(at), y(self.roof_at(at))));
        parts.push(format!("<polyline class=\"roof\" points=\"{}\"/>", corners.join(" ")));
        let (at, height, roof) = (x(self.intensity), y(self.achieved), y(self.roof_at(self.intensity)));
        parts.push(format!("<path class=\"gap\" d=\"M{at:.1} {height:.1}V{roof:.1}\"/>"));
        parts.push(format!("<circle cx=\"{at:.1}\" cy=\"{height:.1}\" r=\"5\"/>"));
        parts.push(text(at, height + 19.0, "middle", "this call"));
        format!(
            "<svg class=\"roofline\" viewBox=\"0 0 {WIDTH} {HEIGHT}\" role=\"img\" aria-label=\"The roofline\">{}</svg>",
            parts.concat()
        )
    }
}

/// A logarithmic axis, by the exponents of its ends.
#[derive(Clone, Copy)]
struct Decades {
    first: i32,
    last: i32,
}

impl Decades {
    fn around(least: f64, most: f64) -> Self {
        Self { first: least.log10().floor() as i32, last: most.log10().ceil() as i32 }
    }

    fn values(self) -> impl Iterator<Item = f64> {
        (self.first..=self.last).map(|decade| 10_f64.powi(decade))
    }

    fn place(self, value: f64, from: f64, to: f64) -> f64 {
        from + (to - from) * (value.log10() - f64::from(self.first)) / f64::from(self.last - self.first)
    }
}

/// A quantity with an SI prefix and three significant digits at most, such as `3.35 TB/s`.
pub(super) fn scaled(value: f64, unit: &str) -> String {
    let prefixes = [(1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")];
    let (size, prefix) = prefixes.into_iter().find(|&(size, _)| value >= 0.9995 * size).unwrap_or((1.0, ""));
    let digits = significant(value / size);
    let digits =
        if digits.contains('.') { digits.trim_end_matches('0').trim_end_matches('.') } else { &digits };
    format!("{digits} {prefix}{unit}").trim_end().into()
}

/// Three significant digits, or all those before the point.
pub(super) fn significant(value: f64) -> String {
    let decimals = if value.is_normal() { (2.0 - value.log10().floor()).clamp(0.0, 9.0) as usize } else { 0 };
    format!("{value:.decimals$}")
}
