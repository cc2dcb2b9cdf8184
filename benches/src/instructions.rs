//! Counts vector ALU instructions in AMD code. The kernels are compiled, and nothing is run.

use anyhow::{Result, bail, ensure};
use cubecl::{e4m3, prelude::*};
use half::bf16;
use wavetile::{
    Arch, Family,
    Format::{self, Bf16, E4m3, E4m3Fnuz, E5m2, E5m2Fnuz},
    Overflow,
};
use wavetile_inspect::compile::{Compiler, Disassembly, Launch, placeholder, record};

use crate::{timing::Options, windows::Twins};

const LENGTHS: [usize; 2] = [4096, 7168];
const ELEMENTS: usize = LENGTHS[0] * LENGTHS[1];
const FP8: [Format; 4] = [E4m3, E5m2, E4m3Fnuz, E5m2Fnuz];
/// The number of elements that a lane handles in the plain cast: 16 bytes of bf16.
const WIDTH: usize = 8;

#[cube(launch)]
fn plain_cast<A: Scalar, B: Scalar>(
    input: &[Vector<A, Const<WIDTH>>],
    output: &mut [Vector<B, Const<WIDTH>>],
) {
    output[ABSOLUTE_POS] = Vector::cast_from(input[ABSOLUTE_POS]);
}

fn launch_plain<A: Scalar, B: Scalar>(client: &Client) -> Result<()> {
    const THREADS: u32 = 256;
    let vectors = ELEMENTS / WIDTH;
    // SAFETY: each buffer holds that many vectors of either type.
    let buffer = || unsafe { BufferArg::from_raw_parts(client.empty(2 * ELEMENTS), vectors) };
    let count = CubeCount::new_1d(vectors as u32 / THREADS);
    plain_cast::launch::<A, B>(client, count, CubeDim::new_1d(THREADS), buffer(), buffer());
    Ok(())
}

fn launch_ours(client: &Client, from: Format, to: Format) -> Result<()> {
    let source = placeholder(client, from, &LENGTHS)?;
    let destination = placeholder(client, to, &LENGTHS)?;
    Ok(wavetile_kernels::convert(
        client,
        &source,
        &destination,
        Overflow::Saturate,
    )?)
}

/// One row of a table.
#[derive(Clone, Copy)]
struct Toolchain(Arch, Compiler);

impl Toolchain {
    /// The launch that `work` makes, and the instructions of its kernel.
    fn compile(self, work: impl FnOnce(&Client) -> Result<()>) -> Result<(Launch, Disassembly)> {
        let Ok([launch]) = <[Launch; 1]>::try_from(record(self.0, work)?) else {
            bail!("only a single launch can be counted");
        };
        let code = self.1.compile(&launch)?.disassemble()?;
        Ok((launch, code))
    }

    /// These kernels have no loop, so a lane runs each instruction at most once.
    fn per_element(self, work: impl FnOnce(&Client) -> Result<()>) -> Result<f64> {
        let (launch, code) = self.compile(work)?;
        let threads = launch.cube_count.iter().product::<u32>() * launch.cube_dim.num_elems();
        Ok(code.vector_alu() as f64 * f64::from(threads) / ELEMENTS as f64)
    }

    fn start_row(self) {
        print!("{:8} {:8}", self.0, self.1);
    }

    fn print_conversions(self, encodes: bool) -> Result<()> {
        self.start_row();
        for fp8 in FP8 {
            let (from, to) = if encodes { (Bf16, fp8) } else { (fp8, Bf16) };
            let count = self.per_element(|client| launch_ours(client, from, to))?;
            let is_own = fp8.fp8_family() == self.0.info().native_fp8;
            print!(" {count:8.2}{}", if is_own { '*' } else { ' ' });
        }
        let plain = match encodes {
            true => launch_plain::<bf16, e4m3>,
            false => launch_plain::<e4m3, bf16>,
        };
        match self.per_element(plain) {
            Ok(count) => println!(" {count:10.2}"),
            Err(error) if error.to_string().contains("file not found") => println!(" {:>10}", "-"),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn print_windows(self) -> Result<()> {
        self.start_row();
        let twins = Twins {
            lengths: LENGTHS,
            is_static: true,
            trips: 64,
        };
        let buffer = |client: &Client| client.empty(4 * ELEMENTS);
        let compile = |launch: fn(_, &Client, &_, &_) -> _| {
            self.compile(|client| launch(twins, client, &buffer(client), &buffer(client)))
        };
        let codes = [
            compile(Twins::launch_window)?.1,
            compile(Twins::launch_hand)?.1,
        ];
        let has_both = |code: &Disassembly| code.count("ds_") * code.global_loads().len() > 0;
        ensure!(
            codes.iter().all(has_both),
            "a kernel has no LDS access or no global load to count the addressing of"
        );
        for accesses in [&["ds_"][..], &["ds_", "global_", "buffer_"]] {
            let [ours, by_hand] = codes.each_ref().map(|code| code.addressing(accesses));
            print!(" {ours:12} {by_hand:8}");
        }
        println!();
        Ok(())
    }
}

pub fn run(options: &Options) -> Result<()> {
    let mut toolchains = Vec::new();
    for arch in (Family::ALL.into_iter().filter(|it| it.is_amd())).map(Family::example) {
        let compilers = Compiler::of_each_back_end(arch);
        toolchains.extend(compilers.map(|compiler| Toolchain(arch, compiler)));
    }
    toolchains.retain(|Toolchain(arch, compiler)| options.wants(&format!("{arch} {compiler}")));
    ensure!(
        !toolchains.is_empty(),
        "the filter matches no target and compiler"
    );
    for (direction, encodes) in [("bf16 to fp8", true), ("fp8 to bf16", false)] {
        println!("{direction}: vector ALU instructions per element, addressing included");
        let formats = FP8.map(|format| format!(" {format:>8} ")).concat();
        println!("target   compiler{formats} plain e4m3");
        toolchains
            .iter()
            .try_for_each(|it| it.print_conversions(encodes))?;
        println!();
    }
    println!("* the chip's own format");
    println!("- CubeCL's plain cast needs HIP headers that this compiler lacks\n");

    println!("a copy through LDS with static strides: vector ALU instructions that make addresses");
    println!("target   compiler LDS: windows  by hand all: windows  by hand");
    toolchains
        .into_iter()
        .try_for_each(Toolchain::print_windows)
}
