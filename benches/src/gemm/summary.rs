//! The table that ends a run: each job beside its best peer, and each group's mean.

use super::jobs::Job;
use crate::timing::{OURS, Record};

/// Prints our speed relative to the fastest peer. A job for which we have no time counts as a
/// failure. Each group's figures say how many of its jobs they cover.
pub fn print(jobs: &[Job], records: &[Record]) {
    let width = jobs.iter().map(|job| job.name().len()).max().unwrap_or(0);
    println!(
        "\n{:width$} {:>8} {:>8} {:>6}",
        "job", "ours", "peer", "ratio"
    );
    let mut groups: Vec<(&str, Vec<Option<f64>>)> = Vec::new();
    for job in jobs {
        let name = job.name();
        let fastest = |wanted: fn(&str) -> bool| {
            let same = records
                .iter()
                .filter(|it| it.job == name && wanted(&it.who));
            same.min_by(|a, b| a.microseconds.total_cmp(&b.microseconds))
        };
        let (ours, peer) = (
            fastest(|who| who == OURS),
            fastest(|who| !who.starts_with(OURS)),
        );
        let ratio = ours.zip(peer).map(|(a, b)| b.microseconds / a.microseconds);
        let time = |record: &Record| format!("{:.1}", record.microseconds);
        let mut line = format!(
            "{name:width$} {:>8} {:>8} {:>6} {}",
            ours.map_or("FAILED".into(), time),
            peer.map_or(String::new(), time),
            ratio.map_or(String::new(), |ratio| format!("{ratio:.2}x")),
            peer.map_or("", |peer| &peer.who)
        );
        if let Some(tuned) = fastest(|who| who != OURS && who.starts_with(OURS)) {
            line += &format!(" | tuned {}{}", time(tuned), &tuned.who[OURS.len()..]);
        }
        println!("{}", line.trim_end());
        // All families of random jobs count as one group.
        let group = job.group.split(' ').next().unwrap_or_default();
        match groups.last_mut() {
            Some((last, ratios)) if *last == group => ratios.push(ratio),
            _ => groups.push((group, vec![ratio])),
        }
    }
    for (group, all) in groups {
        let ratios = Vec::from_iter(all.iter().flatten().copied());
        if let Some(worst) = ratios.iter().copied().reduce(f64::min) {
            let (count, all) = (ratios.len(), all.len());
            let mean = (ratios.iter().map(|it| it.ln()).sum::<f64>() / count as f64).exp();
            println!(
                "{group:<12} geometric mean {mean:.3}x, worst {worst:.3}x ({count} of {all} jobs)"
            );
        }
    }
}
