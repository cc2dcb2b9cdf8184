//! The `wavetile` command line: arguments and printing.

mod checkpoint;
mod commands;
mod device;
mod header;
mod table;

use std::{
    ffi::OsString,
    io::{self, BufWriter, Write},
    panic::{self, AssertUnwindSafe},
    process::ExitCode,
};

use clap::Parser;
use cubecl::server::ServerError;
use table::printable;

/// Tile windows and LDS primitives for wave32 and wave64.
#[derive(Parser)]
#[command(name = "wavetile", version)]
struct Arguments {
    #[command(subcommand)]
    command: commands::Command,
}

/// Runs one command line, whose first item is the program's name.
///
/// On a GPU, `check` starts this program again with the process's own arguments, for its workers.
///
/// The status is 0 when done, 1 when a check failed or the input was refused, and 2 for bad usage.
pub fn run(arguments: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> ExitCode {
    let arguments: Vec<OsString> = arguments.into_iter().map(Into::into).collect();
    let command = match Arguments::try_parse_from(&arguments) {
        Ok(arguments) => arguments.command,
        Err(usage) => {
            // The message quotes the arguments, which a shell may have taken from files' names.
            let shown = arguments.iter().map(|it| printable(&it.to_string_lossy()));
            let usage = Arguments::try_parse_from(shown).err().unwrap_or(usage);
            // With nowhere to print to, the status is all that is left to say.
            let _ = usage.print();
            return ExitCode::from(if usage.use_stderr() { 2 } else { 0 });
        }
    };
    let mut out = BufWriter::new(UntilClosed(io::stdout()));
    // CubeCL reports some faults of a driver by panicking, which has printed the cause by now.
    let result = panic::catch_unwind(AssertUnwindSafe(|| command.run(&mut out)))
        .unwrap_or_else(|_| Err(anyhow::anyhow!("stopped by the internal fault above")));
    let flushed = out.flush();
    match result.and(flushed.map_err(Into::into)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: {}", describe(&error));
            ExitCode::from(if error.is::<BadUsage>() { 2 } else { 1 })
        }
    }
}

/// An error and its causes. Any of them may quote a name from a file, so control characters are
/// spelled out. Only the report of a compiler or a device keeps its line breaks.
fn describe(error: &anyhow::Error) -> String {
    use wavetile_inspect::Error::{Compiler, Kernel, NoCompiler};
    let mut is_report = false;
    let causes = error.chain().map(|cause| {
        is_report |= cause.is::<ServerError>()
            || matches!(
                cause.downcast_ref(),
                Some(Compiler { .. } | Kernel(_) | NoCompiler { .. })
            );
        let text = cause.to_string();
        match is_report {
            true => text.lines().map(printable).collect::<Vec<_>>().join("\n"),
            false => printable(&text),
        }
    });
    causes.collect::<Vec<_>>().join(": ")
}

/// Marks an error as one of options that each parse, but that the command cannot take.
#[derive(Debug)]
struct BadUsage;

impl std::fmt::Display for BadUsage {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("bad usage")
    }
}

/// Prints one line on standard error, with its control characters spelled out. Unlike
/// `eprintln!`, it survives a closed stream.
fn note(line: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "{}", printable(&line.to_string()));
}

/// Drops what is written once a reader such as `head` has left, so the status stays true.
struct UntilClosed<W>(W);

fn unless_closed<T>(result: io::Result<T>, closed: T) -> io::Result<T> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(closed),
        result => result,
    }
}

impl<W: Write> Write for UntilClosed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        unless_closed(self.0.write(bytes), bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        unless_closed(self.0.flush(), ())
    }
}
