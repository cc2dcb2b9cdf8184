//! Prints results as aligned columns, CSV or JSON, and escapes the names that come from files.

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

/// Whether a character is a control character, a line separator or a bidirectional control.
fn needs_escape(character: char) -> bool {
    character.is_control()
        || matches!(
            character,
            '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
        )
}

fn spell_out(text: &str, escape: impl Fn(char) -> String) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match needs_escape(character) {
            true => shown += &escape(character),
            false => shown.push(character),
        }
    }
    shown
}

/// Returns the text as one line, with control characters escaped, as in `\n` and `\u{1b}`.
///
/// Tables, notes and errors already call this. Call it yourself if you print a name in another way.
pub fn printable(text: &str) -> String {
    spell_out(text, |character| character.escape_default().to_string())
}

/// Formats the value, or returns `absent` if there is none.
pub fn or(value: Option<impl ToString>, absent: &str) -> String {
    value.map_or(absent.to_owned(), |value| value.to_string())
}

/// Prints JSON with every control character escaped. A parser still gets the original strings.
pub fn print_json(value: &impl Serialize, out: &mut dyn Write) -> anyhow::Result<()> {
    // serde_json escapes only the controls below U+0020.
    let escape = |character| format!("\\u{:04x}", u32::from(character));
    for line in serde_json::to_string_pretty(value)?.lines() {
        writeln!(out, "{}", spell_out(line, escape))?;
    }
    Ok(())
}
