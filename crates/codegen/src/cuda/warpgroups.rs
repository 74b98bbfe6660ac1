//! The warpgroup's matrix instruction. It names every register of its sums, so each height of tile needs its own text.

use std::fmt::{self, Display, Formatter};

use wavefold_ir::join;

use super::formats::Format;

/// The prelude's `group_mma` for one type and height.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Instruction {
    element: &'static str,
    rows: usize,
}

impl Instruction {
    pub fn new(format: Format, rows: usize) -> Self {
        let element = match format {
            Format::PlainBf16 => "Bf16",
            Format::PlainTf32 | Format::SplitTf32 => "Tf32",
            _ => "F16",
        };
        Self { element, rows }
    }
}

impl Display for Instruction {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (Self { element, rows }, count) = (self, self.rows / 2);
        let (ty, sums) =
            (element.to_lowercase(), join((0..count).map(|at| format!(r#""+f"(s[{at}])"#)), ","));
        let registers = |range: std::ops::Range<usize>| join(range.map(|at| format!("%{at}")), ",");
        // The left side comes from shared memory, where it could be transposed too, or from registers.
        let forms = [
            ("Index", format!("%{}", count + 2), r#""l"(a)"#, "0, "),
            (
                "uint4",
                format!("{{{}}}", registers(count + 2..count + 6)),
                r#""r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w)"#,
                "",
            ),
        ];
        for (kind, left, inputs, flag) in forms {
            let parameters =
                format!("{element}, float (&s)[{count}], {kind} a, Index b, Transposed<T> = {{}}");
            // Only 16-bit numbers can be transposed.
            let (depth, flags) =
                if *element == "Tf32" { (8, String::new()) } else { (16, format!(", {flag}%{}", count + 1)) };
            let operands = format!("{{{}}}, {left}, %{count}, 1, 1, 1{flags}", registers(0..count));
            writeln!(f, "template <bool T = false> WF void group_mma({parameters}) {{")?;
            writeln!(
                f,
                r#"  asm volatile("wgmma.mma_async.sync.aligned.m64n{rows}k{depth}.f32.{ty}.{ty} {operands};""#
            )?;
            writeln!(f, "               : {sums}\n               : \"l\"(b), \"n\"(int(T)), {inputs});\n}}")?;
        }
        Ok(())
    }
}
