//! Conversions that nothing was tuned for, drawn from a seed.

use anyhow::Result;
use fastrand::Rng;
use wavetile::{Descriptor, Format};

use crate::{convert, timing::Bench};

type Family = fn(&mut Rng, usize) -> Result<[Descriptor; 2]>;

const FAMILIES: [(&str, Family); 8] = [
    ("prime", |rng, elements| {
        let rows = prime_from(rng.usize(1000..20_000));
        matrices(rng.bool(), [rows, prime_from(elements / rows)], [0, 0])
    }),
    ("few rows", |rng, elements| {
        let rows = rng.usize(1..=64);
        matrices(rng.bool(), [rows, elements / rows], [rng.usize(0..9), 0])
    }),
    ("pitched", |rng, elements| {
        let columns = rng.usize(100..10_000);
        matrices(
            rng.bool(),
            [elements / columns, columns],
            [1 + 2 * rng.usize(0..8), rng.usize(0..16)],
        )
    }),
    ("off alignment", |rng, elements| {
        let [read, written] = matrices(rng.bool(), [elements / 4096, 4096], [0, 0])?;
        Ok([
            read.offset_by(rng.usize(1..16))?,
            written.offset_by(rng.usize(0..16))?,
        ])
    }),
    ("thin", |rng, elements| {
        let columns = rng.usize(2..=48);
        matrices(
            rng.usize(0..4) > 0,
            [elements / columns, columns],
            [rng.usize(0..2), 0],
        )
    }),
    ("permute", |rng, elements| permutation(rng, elements, 1)),
    ("permute even", |rng, elements| {
        permutation(rng, elements, 8)
    }),
    ("aligned", |rng, elements| {
        let columns = 16 * rng.usize(8..1000);
        matrices(
            rng.bool(),
            [(elements / columns).next_multiple_of(16), columns],
            [0, 0],
        )
    }),
];

pub fn run(bench: &Bench, seed: u64, cases: usize, tune: bool) -> Result<()> {
    let rng = &mut Rng::with_seed(seed);
    let mut pairs: Vec<_> = Format::ALL
        .iter()
        .flat_map(|&from| Format::ALL.map(|to| [from, to]))
        .collect();
    rng.shuffle(&mut pairs);
    for (number, formats) in pairs.iter().cycle().take(cases).enumerate() {
        let (family, draw) = FAMILIES[number % FAMILIES.len()];
        let elements = (rng.usize(64..256) << 20) / formats[0].bytes();
        time(bench, family, *formats, draw(rng, elements)?, tune)?;
    }
    for transposes in [false, true] {
        let lengths = [rng.usize(45_000..50_000), rng.usize(48_000..50_000)];
        time(
            bench,
            "over 4 GiB",
            [Format::Bf16, Format::E4m3],
            matrices(transposes, lengths, [0, 0])?,
            false,
        )?;
    }
    Ok(())
}

fn time(
    bench: &Bench,
    family: &str,
    [from, to]: [Format; 2],
    [read, written]: [Descriptor; 2],
    tune: bool,
) -> Result<()> {
    let job = format!("sweep {family}: {from} {read} to {to} {written}").replace('#', "");
    convert::time(bench, &job, [from, to], [read, written], tune)
}

/// A row-major matrix, read plain or transposed into another. Each has padding after its rows.
fn matrices(transposes: bool, lengths: [usize; 2], padding: [usize; 2]) -> Result<[Descriptor; 2]> {
    let mut read = Descriptor::new(&lengths, &[lengths[1] + padding[0], 1])?;
    if transposes {
        read = read.transpose()?;
    }
    let lengths = [read.length(0), read.length(1)];
    Ok([
        read,
        Descriptor::new(&lengths, &[lengths[1] + padding[1], 1])?,
    ])
}

/// A dense tensor of rank 3 to 6, whose lengths are multiples of `multiple`, permuted into another.
fn permutation(rng: &mut Rng, elements: usize, multiple: usize) -> Result<[Descriptor; 2]> {
    let (rank, mut left) = (rng.usize(3..=6), elements as f64);
    let length = |axis| {
        let even = left.powf(1.0 / (rank - axis) as f64);
        let spread = if axis + 1 == rank {
            1.0
        } else {
            4_f64.powf(rng.f64() - 0.5)
        };
        let length = ((even * spread / multiple as f64).round() as usize).max(1) * multiple;
        left /= length as f64;
        length
    };
    let lengths: Vec<_> = (0..rank).map(length).collect();
    let mut order: Vec<_> = (0..rank).collect();
    while order.is_sorted() {
        rng.shuffle(&mut order);
    }
    let read = Descriptor::dense(&lengths)?.permute(&order)?;
    Ok([
        read,
        Descriptor::dense(&read.lengths().collect::<Vec<_>>())?,
    ])
}

fn prime_from(start: usize) -> usize {
    let is_prime = |n: &usize| (2..=n.isqrt()).all(|factor| !n.is_multiple_of(factor));
    (start..).find(is_prime).expect("primes do not run out")
}
