//! The shuffles that are benchmarked: CK Tile's 72, their wave32 equivalents, and tiles of realistic
//! size.

use wavetile::{
    Accumulator::{self, Mfma4x64, Mfma16x16, Mfma32x32, Mfma64x4, Mma16x8, WmmaRdna4},
    Arch, Distribution, Error, Format, Target, WIDEST_ACCESS, Workgroup,
    target::{Fp8Family, RuntimeKind},
};

use super::Shuffle;

const WAVES: usize = 4;
const ARRANGEMENTS: [[usize; 2]; 3] = [[WAVES, 1], [2, 2], [1, WAVES]];
/// One type of each size, with CK's names.
const SIZES: [&str; 3] = ["fp32", "fp16", "fp8"];

/// The input and output types, the MFMA, and two lists of its K: for every target, and for gfx950 only.
type Row = ([&'static str; 2], Accumulator, [&'static [usize]; 2]);

const CK: [Row; 11] = [
    (["fp32", "fp32"], Mfma32x32, [&[4, 8], &[]]),
    (["fp32", "fp32"], Mfma16x16, [&[4, 8, 16], &[]]),
    (["fp16", "fp16"], Mfma32x32, [&[8, 16], &[]]),
    (["fp16", "fp16"], Mfma16x16, [&[16], &[32]]),
    (["fp16", "fp16"], Mfma4x64, [&[16], &[]]),
    (["fp16", "fp16"], Mfma64x4, [&[16], &[]]),
    (["bf16", "bf16"], Mfma16x16, [&[], &[64]]),
    (["fp8", "fp16"], Mfma32x32, [&[16], &[32, 64]]),
    (["fp8", "fp16"], Mfma16x16, [&[32], &[64, 128]]),
    (["fp8", "fp8"], Mfma32x32, [&[16], &[32, 64]]),
    (["fp8", "fp8"], Mfma16x16, [&[32], &[64, 128]]),
];

impl Shuffle {
    /// The CShuffle microbenchmarks of a device. On wave64 they are CK's, under CK's names: 72 on
    /// gfx950 and 42 elsewhere. On wave32 they use the device's own accumulator layout.
    pub fn microbenchmarks(target: &Target) -> Result<Vec<Shuffle>, Error> {
        let mut shuffles = Vec::new();
        let mut add = |[input, output]: [&str; 2], accumulator: Accumulator, depth: String| {
            let [m, n] = accumulator.shape();
            for waves @ [down, across] in ARRANGEMENTS {
                let mut name = format!("bench_lds_{input}_{m}x{n}{depth}_{down}x{across}");
                if input == "fp8" {
                    name += &format!("_{output}");
                }
                let writer = accumulator.block(waves, [1, 1])?;
                shuffles.push(epilogue(name, format(target, output), writer)?);
            }
            Ok::<_, Error>(())
        };
        match accumulator(target) {
            Mfma16x16 => {
                let lists = if target.arch.map(Arch::family) == Some(wavetile::Family::Cdna4) {
                    2
                } else {
                    1
                };
                for (types, accumulator, depths) in CK {
                    for depth in depths[..lists].concat() {
                        add(types, accumulator, format!("x{depth}"))?;
                    }
                }
            }
            own => {
                for name in SIZES {
                    add([name; 2], own, String::new())?;
                }
            }
        }
        Ok(shuffles)
    }

    /// Tiles of the size that kernels use: a GEMM's result, and a transposition.
    pub fn working_tiles(target: &Target) -> Result<Vec<Shuffle>, Error> {
        let workgroup = Workgroup {
            wave_size: target.wave_size,
            waves: WAVES,
        };
        let mut shuffles = Vec::new();
        for name in SIZES {
            let (format, accumulator) = (format(target, name), accumulator(target));
            let repeats = accumulator.shape().map(|length| 32 / length);
            let writer = accumulator.block([2, 2], repeats)?;
            shuffles.push(epilogue(format!("result_{name}_64x64"), format, writer)?);

            // A lane reads one word from each of `vector` rows, so that each transposed row is a
            // whole vector.
            let [vector, word] = [WIDEST_ACCESS, 4].map(|bytes| bytes / format.bytes());
            let side = (8 * vector).max(64);
            shuffles.push(Shuffle {
                name: format!("transpose_{name}_{side}x{side}"),
                format,
                writer: Distribution::raked(workgroup, [side; 2], vector)?,
                reader: Distribution::blocked(workgroup, [side; 2], [word, vector])?.transposed(),
            });
        }
        Ok(shuffles)
    }
}

fn epilogue(name: String, format: Format, writer: Distribution) -> Result<Shuffle, Error> {
    Ok(Shuffle {
        name,
        format,
        writer,
        reader: Distribution::cshuffle(writer.workgroup(), writer.shape(), format)?,
    })
}

/// The device's accumulator of 16 rows.
fn accumulator(target: &Target) -> Accumulator {
    let fits = |one: &&Accumulator| one.wave().workgroup().wave_size == target.wave_size;
    match target.runtime {
        _ if target.wave_size == Mfma16x16.wave().workgroup().wave_size => Mfma16x16,
        RuntimeKind::Cuda => Mma16x8,
        _ => {
            let own = target.arch.map_or(&[][..], Accumulator::of);
            *own.iter().find(fits).unwrap_or(&WmmaRdna4)
        }
    }
}

fn format(target: &Target, name: &str) -> Format {
    let family = target.arch.and_then(|arch| arch.info().native_fp8);
    match name {
        "fp32" => Format::F32,
        "fp16" => Format::F16,
        "bf16" => Format::Bf16,
        _ if family == Some(Fp8Family::Fnuz) => Format::E4m3Fnuz,
        _ => Format::E4m3,
    }
}
