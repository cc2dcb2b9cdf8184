//! Ranks a results file: each job of ours beside its best peer and a copy of the same size.

use std::{fmt::Write, fs, path::Path};

use anyhow::{Context, Result};

use crate::timing::{OURS, Options, Record};

const COPY: &str = "copy";

struct Row<'a> {
    ours: &'a Record,
    peer: Option<&'a Record>,
    copy: Option<&'a Record>,
}

impl Row<'_> {
    /// Our speed-up over `other`.
    fn against(&self, other: Option<&Record>) -> Option<f64> {
        other.map(|other| other.microseconds / self.ours.microseconds)
    }
}

fn gigabytes_a_second(record: &Record) -> f64 {
    record.bytes as f64 / record.microseconds / 1e3
}

pub fn run(file: &Path, options: &Options, svg: Option<&Path>) -> Result<()> {
    let text =
        fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    let records: Vec<Record> = text
        .lines()
        .map(serde_json::from_str)
        .collect::<Result<_, _>>()?;
    let row = |number: usize| {
        let ours = &records[number];
        let fastest = |wanted: &dyn Fn(&str) -> bool| {
            let same = records
                .iter()
                .filter(|it| it.job == ours.job && wanted(&it.who));
            same.min_by(|a, b| a.microseconds.total_cmp(&b.microseconds))
        };
        let peer = fastest(&|who| who != COPY && !who.starts_with(OURS));
        Row {
            ours,
            peer,
            copy: fastest(&|who| who == COPY),
        }
    };
    let mut rows: Vec<_> = (0..records.len())
        .filter(|&n| records[n].who == OURS && options.wants(&records[n].job))
        .map(row)
        .collect();
    if let Some(path) = svg {
        fs::write(path, chart(&rows)?)?;
    }
    rows.sort_by(|a, b| {
        a.against(a.copy)
            .partial_cmp(&b.against(b.copy))
            .expect("times are numbers")
    });
    println!(
        "{:>9} {:>6} {:>7} {:>7}  {:<14} job",
        "us", "GB/s", "of copy", "vs peer", "best peer"
    );
    for row in &rows {
        let share = row
            .against(row.copy)
            .map_or(String::new(), |ratio| format!("{:.1}%", ratio * 100.0));
        let lead = row
            .against(row.peer)
            .map_or(String::new(), |ratio| format!("{ratio:.3}x"));
        let peer = row.peer.map_or("", |peer| &peer.who);
        let (time, speed) = (row.ours.microseconds, gigabytes_a_second(row.ours));
        println!(
            "{time:9.1} {speed:6.0} {share:>7} {lead:>7}  {peer:<14} {}",
            row.ours.job
        );
    }
    Ok(())
}

/// Two bars for each job that has a copy, ours and the best peer's, and a tick at the copy.
fn chart(rows: &[Row<'_>]) -> Result<String> {
    const LEFT: f64 = 330.0;
    const WIDTH: f64 = 420.0;
    const PITCH: usize = 30;
    let rows: Vec<_> = rows
        .iter()
        .filter_map(|row| Some((row, row.copy?)))
        .collect();
    let scale = WIDTH
        / rows
            .iter()
            .map(|(_, copy)| gigabytes_a_second(copy))
            .fold(1.0, f64::max);
    let text = |text: &str| text.replace('&', "&amp;").replace('<', "&lt;");
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='880' height='{}' font-family='sans-serif' font-size='11'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='{LEFT}' y='18' font-size='13'>GB/s: <tspan fill='#0b6bcb'>wavetile</tspan>, \
         <tspan fill='#777'>best peer</tspan>, <tspan fill='#c2410c'>device copy</tspan></text>\n",
        40 + rows.len() * PITCH
    );
    for (number, (row, copy)) in rows.into_iter().enumerate() {
        let top = 32 + number * PITCH;
        writeln!(
            svg,
            "<text x='{}' y='{}' text-anchor='end' font-size='12'>{}</text>",
            LEFT - 8.0,
            top + 15,
            text(&row.ours.job)
        )?;
        for (record, y, colour) in [
            (Some(row.ours), top, "#0b6bcb"),
            (row.peer, top + 12, "#999"),
        ] {
            let Some(record) = record else { continue };
            let speed = gigabytes_a_second(record);
            writeln!(
                svg,
                "<rect x='{LEFT}' y='{y}' width='{:.1}' height='11' fill='{colour}'/>",
                speed * scale
            )?;
            writeln!(
                svg,
                "<text x='{}' y='{}' fill='{colour}'>{speed:.0} {}</text>",
                LEFT + WIDTH + 16.0,
                y + 10,
                text(&record.who)
            )?;
        }
        let x = LEFT + gigabytes_a_second(copy) * scale;
        writeln!(
            svg,
            "<path d='M{x:.1} {}v27' stroke='#c2410c' stroke-width='2'/>",
            top - 2
        )?;
    }
    Ok(svg + "</svg>\n")
}
