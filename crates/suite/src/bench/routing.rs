//! Random indices for the benchmarks: orders of rows or pages, and the experts of each token.

use fastrand::Rng;

/// The most experts that a token is routed to.
pub const TOP: usize = 8;

/// The numbers up to `count` in random order.
pub fn shuffled(count: usize) -> Vec<i32> {
    let mut numbers = Vec::from_iter(0..count as i32);
    Rng::with_seed(1).shuffle(&mut numbers);
    numbers
}

/// How many of these `experts` each token is routed to.
pub fn experts_per_token(experts: usize) -> usize {
    TOP.min(experts / 2).max(1)
}

/// The tokens of each expert, `rows` in total. Expert `n` is chosen in proportion to `(n + 1)^-skew`.
pub fn route(rows: usize, experts: usize, skew: f32) -> Vec<Vec<i32>> {
    let top = experts_per_token(experts);
    // Sample without replacement: each token takes the experts with the shortest exponential waiting
    // times.
    let (mut rng, mut lists) = (Rng::with_seed(0), vec![Vec::new(); experts]);
    for token in 0..rows / top {
        let wait = |expert: usize| {
            let time = -(1.0 - rng.f32()).ln() * ((expert + 1) as f32).powf(skew);
            (time, expert)
        };
        let mut waits = Vec::from_iter((0..experts).map(wait));
        waits.sort_by(|a, b| a.0.total_cmp(&b.0));
        for &(_, expert) in &waits[..top] {
            lists[expert].push(token as i32);
        }
    }
    lists
}

/// The first row of each group, and then the end of the last.
pub fn offsets(sizes: impl IntoIterator<Item = usize>) -> Vec<i32> {
    let ends = sizes.into_iter().scan(0, |end, size| {
        *end += size as i32;
        Some(*end)
    });
    [0].into_iter().chain(ends).collect()
}
