//! Turns a counter CSV or a kernel trace into dispatches.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use csv::StringRecord;
use wavetile::Arch;

use super::{Counter, number, traced::Traced};
use crate::Error;

/// One run of one kernel.
pub(super) struct Dispatch {
    pub id: u64,
    pub kernel: String,
    pub counts: BTreeMap<Counter, u64>,
    /// `None` if the file lacks the columns.
    pub launch: Option<Traced>,
}

pub(super) struct Table {
    pub dispatches: Vec<Dispatch>,
    /// Whether it is a counter CSV, and not a kernel trace.
    pub has_counters: bool,
    /// The counters that it holds and wavetile has no use for.
    pub other_counters: BTreeSet<String>,
}

pub(super) fn read(arch: Arch, text: &str) -> Result<Table, Error> {
    let (mut columns, mut rows) = header(text)?;
    let has_counters = columns.find("Counter_Name").is_some();
    let mut table = Table {
        dispatches: Vec::new(),
        has_counters,
        other_counters: BTreeSet::new(),
    };
    let mut places = HashMap::new();
    let mut sums = HashMap::new();
    let mut record = StringRecord::new();
    while (rows.read_record(&mut record)).map_err(|error| Error::Csv(error.to_string()))? {
        if record.iter().all(str::is_empty) {
            continue;
        }
        // Files that were joined repeat their header, and each pass numbers its dispatches anew.
        if let Some(repeated) = Columns::new(&record) {
            columns = repeated.distinct()?;
            places.clear();
            continue;
        }
        let row = Row::new(&columns, &record, text)?;
        let id = row.count("Dispatch_Id")?;
        // Pasted text brings no-break spaces, which would split one kernel into two.
        let kernel = row.text("Kernel_Name")?.replace(char::is_whitespace, " ");
        // A kernel trace has no process id, so in concatenated traces only the launch's sizes
        // distinguish two rows.
        let traced = if has_counters { None } else { row.launch()? };
        let key = (row.optional("Process_Id")?, id, kernel.clone(), traced);
        let place = *places.entry(key).or_insert(table.dispatches.len());
        if place == table.dispatches.len() {
            table.dispatches.push(Dispatch {
                id,
                kernel,
                counts: BTreeMap::new(),
                launch: row.launch()?,
            });
        }
        if !has_counters {
            continue;
        }
        let name = row.text("Counter_Name")?;
        let base = name.strip_suffix("_sum").unwrap_or(name);
        let named = |c: &Counter| c.name(arch).is_some_and(|n| n.eq_ignore_ascii_case(base));
        if let Some(counter) = Counter::ALL.into_iter().find(named) {
            // Some releases write one row for each instance of a hardware block.
            let total: &mut u64 = if base == name {
                table.dispatches[place].counts.entry(counter).or_default()
            } else {
                sums.entry((place, counter)).or_default()
            };
            *total = total.saturating_add(row.count("Counter_Value")?);
        } else {
            table.other_counters.insert(name.to_owned());
        }
    }
    // `X_sum` is the total of the rows of `X`, so it takes their place.
    for ((place, counter), sum) in sums {
        table.dispatches[place].counts.insert(counter, sum);
    }
    Ok(table)
}

/// Finds the header row, and the separator, which depends on a spreadsheet's locale.
fn header(text: &str) -> Result<(Columns, csv::Reader<&[u8]>), Error> {
    const ROWS_SEARCHED: usize = 50;
    for separator in *b",;\t" {
        let mut rows = csv::ReaderBuilder::new()
            .delimiter(separator)
            .has_headers(false)
            .flexible(true)
            .trim(csv::Trim::All)
            .from_reader(text.as_bytes());
        let top = rows.records().take(ROWS_SEARCHED).flatten();
        if let Some(columns) = { top }.find_map(|record| Columns::new(&record)) {
            return Ok((columns.distinct()?, rows));
        }
    }
    Err(Error::Csv(
        "no row names a Kernel_Name column; give the counter_collection.csv or kernel_trace.csv \
         of rocprofv3, separated by commas, semicolons or tabs"
            .to_owned(),
    ))
}

struct Columns(Vec<String>);

impl Columns {
    /// The columns that `record` names, if it is a header.
    fn new(record: &StringRecord) -> Option<Self> {
        let is_header = record.iter().any(|n| n.eq_ignore_ascii_case("Kernel_Name"));
        is_header.then(|| Columns(record.iter().map(str::to_owned).collect()))
    }

    fn distinct(self) -> Result<Self, Error> {
        let mut seen = BTreeSet::new();
        if let Some(name) = (self.0.iter()).find(|name| !name.is_empty() && !seen.insert(*name)) {
            return Err(Error::Csv(format!("two columns are named `{name}`")));
        }
        Ok(self)
    }

    fn find(&self, name: &str) -> Option<usize> {
        self.0.iter().position(|n| n.eq_ignore_ascii_case(name))
    }
}

struct Row<'a> {
    columns: &'a Columns,
    record: &'a StringRecord,
    file: &'a str,
}

impl<'a> Row<'a> {
    /// Refuses a row whose cells may have slid under the wrong columns.
    fn new(columns: &'a Columns, record: &'a StringRecord, file: &'a str) -> Result<Self, Error> {
        let row = Row {
            columns,
            record,
            file,
        };
        let named = columns.0.iter().rposition(|name| !name.is_empty());
        let named = named.map_or(0, |last| last + 1);
        if record.len() < named || record.iter().skip(columns.0.len()).any(|c| !c.is_empty()) {
            let cells = record.len();
            return Err(row.error(format!("{cells} cells, where the header names {named}")));
        }
        Ok(row)
    }

    fn error(&self, reason: String) -> Error {
        // The reader's position lies before any line ends that it skipped to reach the row.
        let position = self.record.position().map_or(0, csv::Position::byte);
        let (before, after) = self.file.as_bytes().split_at(position as usize);
        let skipped = after.iter().take_while(|byte| b"\r\n".contains(byte));
        let (mut line, mut previous) = (1, 0);
        for &byte in before.iter().chain(skipped) {
            line += u64::from(byte == b'\r' || (byte == b'\n' && previous != b'\r'));
            previous = byte;
        }
        Error::CsvLine { line, reason }
    }

    fn text(&self, column: &str) -> Result<&'a str, Error> {
        let index = self.columns.find(column);
        let index = index.ok_or_else(|| Error::Csv(format!("the {column} column is missing")))?;
        let cell = self.record.get(index).filter(|cell| !cell.is_empty());
        cell.ok_or_else(|| self.error(format!("{column} is empty")))
    }

    fn count(&self, column: &str) -> Result<u64, Error> {
        number::count(self.text(column)?).map_err(|reason| self.error(format!("{column} {reason}")))
    }

    fn optional(&self, column: &str) -> Result<Option<usize>, Error> {
        let count = self.columns.find(column).map(|_| self.count(column));
        Ok(count.transpose()?.map(|count| count as usize))
    }

    fn launch(&self) -> Result<Option<Traced>, Error> {
        let mut threads = self.optional("Workgroup_Size")?;
        if let (None, Some(x)) = (threads, self.optional("Workgroup_Size_X")?) {
            let (y, z) = (
                self.count("Workgroup_Size_Y")?,
                self.count("Workgroup_Size_Z")?,
            );
            threads = Some(x.saturating_mul(y.saturating_mul(z) as usize));
        }
        let (Some(threads), Some(lds), Some(vgprs), Some(sgprs)) = (
            threads,
            self.optional("LDS_Block_Size")?,
            self.optional("VGPR_Count")?,
            self.optional("SGPR_Count")?,
        ) else {
            return Ok(None);
        };
        Ok(Some(Traced {
            threads,
            lds,
            vgprs,
            agprs: self.optional("Accum_VGPR_Count")?,
            sgprs,
            from_rocpd: self.columns.find("Guid").is_some(),
        }))
    }
}
