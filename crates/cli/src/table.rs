//! Prints results as aligned columns, CSV or JSON.

use std::io::{self, Write};

use serde::Serialize;

/// Rows of cells under a header. The last column is not padded, so long names belong there.
pub struct Table(Vec<Vec<String>>);

impl Table {
    pub fn new(header: &[&str]) -> Self {
        Table(vec![header.iter().map(|&name| name.to_owned()).collect()])
    }

    pub fn row(&mut self, cells: &[&dyn std::fmt::Display]) {
        self.0.push(cells.iter().map(ToString::to_string).collect());
    }

    pub fn print(&self, out: &mut dyn Write) -> io::Result<()> {
        let width = |column: usize| self.0.iter().map(|row| row[column].chars().count()).max();
        let widths: Vec<_> = (0..self.0[0].len() - 1).filter_map(width).collect();
        for row in &self.0 {
            let mut line = String::new();
            for (cell, width) in row.iter().zip(widths.iter().chain([&0])) {
                line += &format!("{:width$}  ", printable(cell));
            }
            writeln!(out, "{}", line.trim_end())?;
        }
        Ok(())
    }

    pub fn print_csv(&self, out: &mut dyn Write) -> anyhow::Result<()> {
        let mut writer = csv::Writer::from_writer(out);
        for row in &self.0 {
            // A spreadsheet would run such a cell as a formula.
            writer.write_record(row.iter().map(|cell| match cell.as_bytes() {
                [b'=' | b'+' | b'-' | b'@' | b'\t' | b'\r', ..] => format!("'{cell}"),
                _ => cell.clone(),
            }))?;
        }
        Ok(writer.flush()?)
    }
}

/// Text from a file, with the characters that would steer a terminal spelled out.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// The value, or `absent` in its place.
pub fn or(value: Option<impl ToString>, absent: &str) -> String {
    value.map_or(absent.to_owned(), |value| value.to_string())
}

pub fn print_json(value: &impl Serialize, out: &mut dyn Write) -> anyhow::Result<()> {
    serde_json::to_writer_pretty(&mut *out, value)?;
    Ok(writeln!(out)?)
}
