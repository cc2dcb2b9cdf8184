//! The emulator's own speed and memory, with the checker off and on.

use std::{mem::MaybeUninit, time::Instant};

use anyhow::{Result, ensure};
use cubecl::{bytes::Bytes, future::block_on};
use wavetile::{Format, Overflow, TensorView};
use wavetile_kernels::convert;
use wavetile_suite::Device;

use crate::timing::{Options, median};

const ROWS: usize = 8192;
const COLUMNS: usize = 4096;
const SAMPLES: usize = 3;
const INPUT_BYTES: usize = ROWS * COLUMNS * Format::Bf16.bytes();

/// Where a job's output goes.
#[derive(Clone, Copy)]
enum Order {
    Plain,
    Transposed,
    /// The output overwrites the input, so the checker must track loads too.
    InPlace,
}

/// Each job's name, lengths, output format and order.
const JOBS: [(&str, [usize; 2], Format, Order); 5] = [
    ("bf16 to e4m3", [ROWS, COLUMNS], Format::E4m3, Order::Plain),
    (
        "transpose bf16 to e4m3",
        [ROWS, COLUMNS],
        Format::E4m3,
        Order::Transposed,
    ),
    (
        "transpose bf16 to e4m3, odd",
        [ROWS - 1, COLUMNS - 3],
        Format::E4m3,
        Order::Transposed,
    ),
    (
        "transpose bf16",
        [ROWS, COLUMNS],
        Format::Bf16,
        Order::Transposed,
    ),
    (
        "bf16 to f16 in place",
        [ROWS, COLUMNS],
        Format::F16,
        Order::InPlace,
    ),
];

/// The CPU seconds of all this process's threads, and its peak memory in bytes.
fn usage() -> Result<(f64, usize)> {
    let mut usage = MaybeUninit::uninit();
    // SAFETY: the pointer is to space for one `rusage`.
    ensure!(unsafe { libc::getrusage(libc::RUSAGE_SELF, usage.as_mut_ptr()) } == 0);
    // SAFETY: the call succeeded, so it filled that space.
    let usage = unsafe { usage.assume_init() };
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    Ok((
        seconds(usage.ru_utime) + seconds(usage.ru_stime),
        usage.ru_maxrss as usize * 1024,
    ))
}

/// Values of either sign, from 2^-7 to 2^9.
fn random_input() -> Bytes {
    let mut random = fastrand::Rng::with_seed(0);
    let codes = (0..ROWS * COLUMNS).map(|_| (random.u16(..) & 0x87ff) + 0x3c00);
    Bytes::from_elems(codes.collect())
}

pub fn run(options: &Options) -> Result<()> {
    println!(
        "{:<42} {:>9} {:>9} {:>12} {:>9}",
        "million elements", "checker", "a second", "a CPU second", "slowdown"
    );
    for device in Device::BOTH_WAVE_SIZES {
        for (name, lengths @ [rows, columns], format, order) in JOBS {
            let job = format!("{device} {name}");
            if !options.wants(&job) {
                continue;
            }
            let mut unchecked = None;
            for (checker, open) in [
                ("off", Device::open_unchecked as fn(_) -> _),
                ("on", Device::open),
            ] {
                let client = open(device)?;
                let (input, output) = (
                    client.create(random_input()),
                    client.empty(rows * columns * format.bytes()),
                );
                let source = TensorView::dense(&input, Format::Bf16, &lengths)?;
                let destination = match order {
                    Order::Transposed => {
                        TensorView::dense(&output, format, &[columns, rows])?.transpose()?
                    }
                    Order::Plain => TensorView::dense(&output, format, &lengths)?,
                    Order::InPlace => source.with_format(format)?,
                };
                let sample = |_| {
                    let (start, (cpu, _)) = (Instant::now(), usage()?);
                    convert(&client, &source, &destination, Overflow::Saturate)?;
                    block_on(client.sync())?;
                    Ok((start.elapsed().as_secs_f64(), usage()?.0 - cpu))
                };
                // The first run compiles the kernel.
                sample(0)?;
                let (wall, cpu) = (0..SAMPLES).map(sample).collect::<Result<(_, _)>>()?;
                let (wall, cpu, millions) =
                    (median(wall), median(cpu), (rows * columns) as f64 / 1e6);
                let slowdown = cpu / *unchecked.get_or_insert(cpu);
                println!(
                    "{job:<42} {checker:>9} {:9.0} {:12.0} {slowdown:9.2}",
                    millions / wall,
                    millions / cpu
                );
            }
        }
    }
    let peak = usage()?.1;
    println!(
        "peak memory: {} MiB, {:.1} times the input",
        peak >> 20,
        peak as f64 / INPUT_BYTES as f64
    );
    Ok(())
}
