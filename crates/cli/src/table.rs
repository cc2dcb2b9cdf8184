//! Prints results as aligned columns, CSV or JSON, in which names from files stay plain text.

use std::io::{self, Write};

use serde::Serialize;

/// Rows of cells under a header. The last column is not padded, so long names belong there.
pub struct Table(Vec<Vec<String>>);

impl Table {
    pub fn new(header: &[&str]) -> Self {
        Table(vec![header.iter().map(|&name| name.to_owned()).collect()])
    }

    pub fn row(&mut self, cells: &[&dyn std::fmt::Display]) {
        let shown = cells.iter().map(|cell| printable(&cell.to_string()));
        self.0.push(shown.collect());
    }

    pub fn print(&self, out: &mut dyn Write) -> io::Result<()> {
        let width = |column: usize| self.0.iter().map(|row| row[column].chars().count()).max();
        let widths: Vec<_> = (0..self.0[0].len() - 1).filter_map(width).collect();
        for row in &self.0 {
            let mut line = String::new();
            for (cell, width) in row.iter().zip(widths.iter().chain([&0])) {
                line += &format!("{cell:width$}  ");
            }
            writeln!(out, "{}", line.trim_end())?;
        }
        Ok(())
    }

    pub fn print_csv(&self, out: &mut dyn Write) -> anyhow::Result<()> {
        let mut writer = csv::Writer::from_writer(out);
        for row in &self.0 {
            writer.write_record(row.iter().map(|cell| without_formulas(cell)))?;
        }
        Ok(writer.flush()?)
    }
}

/// Puts an apostrophe before whatever a spreadsheet would run as a formula. In many locales a
/// spreadsheet splits cells at semicolons, so a formula may also start after one.
fn without_formulas(cell: &str) -> String {
    let starts = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
    let guard = |part: &str| match part.trim_start_matches([' ', '"']).starts_with(starts) {
        true => format!("'{part}"),
        false => part.to_owned(),
    };
    cell.split_inclusive(';').map(guard).collect()
}

/// Whether a character would steer a terminal, start a line, or reorder the text around it.
fn steers(character: char) -> bool {
    character.is_control()
        || matches!(
            character,
            '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
        )
}

fn spell_out(text: &str, escape: impl Fn(char) -> String) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match steers(character) {
            true => shown += &escape(character),
            false => shown.push(character),
        }
    }
    shown
}

/// The text as one line, with control characters spelled out, such as `\n` and `\u{1b}`.
///
/// Tables, notes and errors do this by themselves. Call it for a name that is printed otherwise.
pub fn printable(text: &str) -> String {
    spell_out(text, |character| character.escape_default().to_string())
}

/// The value, or `absent` in its place.
pub fn or(value: Option<impl ToString>, absent: &str) -> String {
    value.map_or(absent.to_owned(), |value| value.to_string())
}

/// Prints JSON whose strings read back unchanged, but hold no raw control character.
pub fn print_json(value: &impl Serialize, out: &mut dyn Write) -> anyhow::Result<()> {
    // serde_json escapes only the controls below U+0020.
    let escape = |character| format!("\\u{:04x}", u32::from(character));
    for line in serde_json::to_string_pretty(value)?.lines() {
        writeln!(out, "{}", spell_out(line, escape))?;
    }
    Ok(())
}
