//! The text of a main loop's report.

use std::fmt::{self, Display, Formatter};

use wavetile::{Arch, Family};

use super::{Class, Conflicts, LineUse, Loop, Model, Report, inside, main_of};
use crate::{
    binary::Kernel,
    compile::{Instruction, Kind},
};

const WATERFALLS: &str = "waterfall loops, where an address may differ among a wave's lanes";

/// Each distinct name with its count, in the order of first occurrence.
fn tally(names: impl Iterator<Item = String>) -> Vec<(String, usize)> {
    let mut counts: Vec<(String, usize)> = Vec::new();
    for name in names {
        match counts.iter_mut().find(|(known, _)| *known == name) {
            Some((_, count)) => *count += 1,
            None => counts.push((name, 1)),
        }
    }
    counts
}

impl Loop {
    /// The names of its instructions of one kind, the commonest first.
    fn names(&self, kind: Kind) -> String {
        const SHOWN: usize = 4;
        let mut counts = tally(self.of_kind(kind).map(|it| it.name().to_owned()));
        counts.sort_by_key(|(_, count)| usize::MAX - count);
        let shown = if kind == Kind::Matrix {
            counts.len()
        } else {
            SHOWN
        };
        let names = counts.iter().take(shown);
        let mut names: Vec<_> = names
            .map(|(name, count)| format!("{count} {name}"))
            .collect();
        let others: usize = counts.iter().skip(shown).map(|(_, count)| count).sum();
        names.extend((others > 0).then(|| format!("{others} more")));
        names.join(", ")
    }

    /// What follows the count of one kind.
    fn details(&self, kind: Kind) -> Vec<String> {
        let mut details = Vec::new();
        if self.count(kind) == 0 {
            return details;
        }
        if kind == Kind::Wait {
            let all = self.waits_for_all_loads();
            details.push(format!("waits for all outstanding global loads: {all}"));
            let counts = |wait: &Instruction| {
                let counts = wait.wait_counts().into_iter();
                let counts: Vec<_> = counts
                    .map(|(name, count)| format!("{name}({count})"))
                    .collect();
                counts.join("+")
            };
            let waits: Vec<_> = self.of_kind(kind).map(counts).collect();
            details.extend(waits.chunks(6).map(|line| line.join(" ")));
            return details;
        }
        details.push(match self.bytes(kind) {
            0 => self.names(kind),
            bytes => format!("{bytes} bytes a lane: {}", self.names(kind)),
        });
        let parts: &[(&str, usize)] = match kind {
            Kind::VectorAlu => &[
                ("AGPR moves", self.agpr_moves()),
                (
                    "dual-issue pairs, each counted once",
                    self.count_where(Instruction::is_dual_issue),
                ),
            ],
            Kind::Scalar => &[
                (
                    "branches",
                    self.count_where(|it| it.name().contains("branch")),
                ),
                (
                    "calls, whose functions are not counted",
                    self.count_where(Instruction::is_call),
                ),
            ],
            _ => &[],
        };
        let parts = parts.iter().filter(|(_, count)| *count > 0);
        details.extend(parts.map(|(what, count)| format!("{what}: {count}")));
        details
    }

    fn summary(&self) -> String {
        let (all, matrix) = (self.instructions.len(), self.count(Kind::Matrix));
        format!(
            "{}: {all} instructions, {matrix} of them matrix",
            self.label
        )
    }
}

/// One line for each kind of instruction.
impl Display for Loop {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for kind in Kind::ALL {
            let mut start = format!("  {kind:19} {:4}", self.count(kind));
            let details = self.details(kind);
            if details.is_empty() {
                writeln!(f, "{start}")?;
            }
            for line in details {
                writeln!(f, "{start:26}  {line}")?;
                start.clear();
            }
        }
        Ok(())
    }
}

impl Display for Class {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let place = if self.in_loop { "in" } else { "outside" };
        write!(f, "{}-byte {}s {place} loops", self.width, self.direction)
    }
}

impl Display for Conflicts {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "LDS, {}: ", self.class)?;
        match (self.ways, self.cycles as f64 / self.least_cycles as f64) {
            (1, _) => f.write_str("no bank conflict")?,
            (ways, cost) => write!(
                f,
                "bank conflicts up to {ways}-way, {cost:.2} times the least cycles"
            )?,
        }
        f.write_str(if self.assumed { " (assumed rule)" } else { "" })
    }
}

impl Display for LineUse {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let LineUse { class, line, .. } = self;
        let percent = 100 * self.used / self.touched;
        write!(
            f,
            "global, {class}: use {percent}% of the {line}-byte lines that they touch"
        )
    }
}

impl Display for Model {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let extent = if self.finished { "" } else { "the start of " };
        writeln!(
            f,
            "modelled on {extent}the first workgroup, with zeros in every buffer:"
        )?;
        (self.lines.iter()).try_for_each(|it| writeln!(f, "  {it}"))?;
        (self.conflicts.iter()).try_for_each(|it| writeln!(f, "  {it}"))?;
        match (self.lds_not_modelled, self.lds_accesses) {
            (_, 0) if self.conflicts.is_empty() => writeln!(f, "  LDS: the kernel has no access"),
            (0, _) => Ok(()),
            (some, all) => writeln!(
                f,
                "  not modelled: {some} of the source's {all} LDS accesses, which are atomic or were not reached"
            ),
        }
    }
}

impl Report {
    fn print_loops(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let waterfalls = self.loops.iter().filter(|it| it.is_waterfall()).count();
        let Some(index) = main_of(&self.loops) else {
            return match waterfalls {
                0 => writeln!(f, "main loop: none, the compiled kernel has no loop"),
                _ => writeln!(f, "main loop: none\n{WATERFALLS}: {waterfalls}"),
            };
        };
        let main = &self.loops[index];
        let (label, all) = (&main.label, main.instructions.len());
        write!(
            f,
            "main loop at {label}, for one wave and one turn: {all} instructions\n{main}"
        )?;
        for (place, other) in self.loops.iter().enumerate() {
            let relation = match place.abs_diff(index) {
                0 => continue,
                _ if other.is_waterfall() => continue,
                gap if gap > inside(&self.loops, place.min(index)).count() => "another loop",
                _ if place < index => "it lies in the loop",
                _ => "it includes one turn of the loop",
            };
            writeln!(f, "{relation} at {}", other.summary())?;
        }
        if waterfalls > 0 {
            let within = inside(&self.loops, index)
                .filter(|it| it.is_waterfall())
                .count();
            writeln!(
                f,
                "{WATERFALLS}: {waterfalls}, of which {within} in the main loop"
            )?;
        }
        Ok(())
    }

    fn print_registers(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Kernel {
            vgprs,
            agprs,
            sgprs,
            ..
        } = self.kernel;
        if self.kernel.target.parse().map(Arch::family) != Ok(Family::Cdna1) {
            return writeln!(
                f,
                "registers: {vgprs} VGPRs, of which {agprs} are AGPRs, and {sgprs} SGPRs"
            );
        }
        // CDNA 1 has a separate register file for AGPRs, and `vgprs` is the greater of the two
        // counts.
        let bound = if vgprs == agprs { "at most " } else { "" };
        writeln!(
            f,
            "registers: {bound}{vgprs} VGPRs, {agprs} AGPRs and {sgprs} SGPRs"
        )
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.print_loops(f)?;
        self.print_registers(f)?;
        let kernel = &self.kernel;
        writeln!(
            f,
            "spills in the whole kernel: {} VGPRs, {} SGPRs, {} bytes of scratch",
            kernel.spilled_vgprs, kernel.spilled_sgprs, kernel.scratch
        )?;
        match &self.model {
            Ok(model) => write!(f, "{model}")?,
            Err(reason) => {
                return writeln!(
                    f,
                    "bank conflicts and cache lines: not modelled, since {reason}"
                );
            }
        }
        match &self.unmodelled()[..] {
            [] => Ok(()),
            names => writeln!(
                f,
                "  not modelled: the main loop's {}, since the run saw no access of that width",
                names.join(", ")
            ),
        }
    }
}
