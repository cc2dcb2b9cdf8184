//! All the choices that decide how fast a GEMM runs, as one value that can be kept as text.

use std::{fmt, str::FromStr};

use wavetile::{Error, Schedule, Tiling};

/// The tiling, schedule and repacking of a [`Gemm`](crate::Gemm). [`Gemm::tune`](crate::Gemm::tune)
/// finds the fastest.
///
/// To save a tuning, print it, and parse the text later:
///
/// ```
/// # use wavetile_kernels::Tuning;
/// let text = "tile=128x256,waves=8x1,depth=64,stages=4,parts=1,resident=1,cluster=2x1,repack=none";
/// let tuning: Tuning = text.parse()?;
/// assert_eq!((tuning.tiling.tile, tuning.to_string().as_str()), ([128, 256], text));
/// # Ok::<(), wavetile::Error>(())
/// ```
///
/// The first four fields are required. `resident` may be `auto`, and `repack` is `none`, `a`, `b`
/// or `both`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tuning {
    /// The tile size, the waves and the pipeline stages.
    pub tiling: Tiling,
    /// How the tiles are assigned to workgroups. Split-K needs a workspace.
    pub schedule: Schedule,
    /// For A and for B, whether the operand is first copied to the workspace. The copy is aligned,
    /// contiguous along K, and in the format of the matrix instruction.
    pub repacks: [bool; 2],
}

impl From<Tiling> for Tuning {
    fn from(tiling: Tiling) -> Self {
        Tuning {
            tiling,
            schedule: Schedule::default(),
            repacks: [false; 2],
        }
    }
}

const FIELDS: [&str; 8] = [
    "tile", "waves", "depth", "stages", "parts", "resident", "cluster", "repack",
];
/// The name of each value of `repacks`, with A as the low bit.
const REPACKS: [&str; 4] = ["none", "a", "b", "both"];

impl fmt::Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (
            Tuning {
                tiling,
                schedule,
                repacks,
            },
            pair,
        ) = (self, |[a, b]: [usize; 2]| format!("{a}x{b}"));
        let values = [
            pair(tiling.tile),
            pair(tiling.waves),
            tiling.depth.to_string(),
            tiling.stages.to_string(),
            schedule.parts.to_string(),
            schedule.resident.map_or("auto".into(), |it| it.to_string()),
            pair(schedule.cluster),
            REPACKS[usize::from(repacks[0]) + 2 * usize::from(repacks[1])].into(),
        ];
        let fields = FIELDS
            .iter()
            .zip(values)
            .map(|(name, value)| format!("{name}={value}"));
        f.pad(&Vec::from_iter(fields).join(","))
    }
}

impl FromStr for Tuning {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let refuse = |fault: String| Error::Tiling {
            reason: format!("`{text}` {fault}"),
        };
        let mut values = [
            None,
            None,
            None,
            None,
            Some("1"),
            Some("auto"),
            Some("1x1"),
            Some("none"),
        ];
        let mut is_given = [false; FIELDS.len()];
        for field in text.split(',') {
            let (name, value) = field.split_once('=').unwrap_or((field, ""));
            let number = FIELDS.iter().position(|&it| it == name.trim());
            let number = number
                .ok_or_else(|| Error::unknown_name("field of a tuning", name.trim(), FIELDS))?;
            if std::mem::replace(&mut is_given[number], true) {
                return Err(refuse(format!("has `{}` twice", FIELDS[number])));
            }
            values[number] = Some(value.trim());
        }
        let value = |field: usize| {
            values[field].ok_or_else(|| refuse(format!("has no `{}`", FIELDS[field])))
        };
        let wrong =
            |field: usize, wanted: &str| refuse(format!("needs {wanted} for `{}`", FIELDS[field]));
        let number = |field| {
            value(field)?
                .parse()
                .map_err(|_| wrong(field, "a whole number"))
        };
        let pair = |field| {
            let parsed = value(field)?
                .split_once('x')
                .and_then(|(a, b)| Some([a.parse().ok()?, b.parse().ok()?]));
            parsed.ok_or_else(|| wrong(field, "two numbers, as in `2x1`,"))
        };
        let repack = REPACKS.iter().position(|&it| Some(it) == values[7]);
        let repack = repack.ok_or_else(|| wrong(7, "`none`, `a`, `b` or `both`"))?;
        Ok(Tuning {
            tiling: Tiling {
                tile: pair(0)?,
                waves: pair(1)?,
                depth: number(2)?,
                stages: number(3)?,
            },
            schedule: Schedule {
                parts: number(4)?,
                resident: (value(5)? != "auto").then(|| number(5)).transpose()?,
                cluster: pair(6)?,
            },
            repacks: [repack & 1 != 0, repack & 2 != 0],
        })
    }
}
