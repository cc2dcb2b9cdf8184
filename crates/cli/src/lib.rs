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
/// On a GPU, `check` starts its workers by running the current executable again, with the arguments
/// of the current process.
///
/// The exit status is 0 on success, 1 when a check failed or the input was refused, and 2 for bad usage.
pub fn run(arguments: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> ExitCode {
    let arguments: Vec<OsString> = arguments.into_iter().map(Into::into).collect();
    let command = match Arguments::try_parse_from(&arguments) {
        Ok(arguments) => arguments.command,
        Err(usage) => {
            // clap's message quotes the arguments, which may be file names from a shell glob. Parse
            // the escaped arguments to get a message that is safe to print.
            let shown = arguments.iter().map(|it| printable(&it.to_string_lossy()));
            let usage = Arguments::try_parse_from(shown).err().unwrap_or(usage);
            // If printing fails, the exit status still reports the error.
            let _ = usage.print();
            return ExitCode::from(if usage.use_stderr() { 2 } else { 0 });
        }
    };
    let mut out = BufWriter::new(UntilClosed(io::stdout()));
    // CubeCL panics on some driver errors. The panic hook has already printed the cause.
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

/// Formats an error with its causes. Any of them may quote a name from a file, so control characters
/// are escaped. Line breaks are kept only in a report from a compiler or a device.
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

/// Marks a usage error that clap cannot detect, such as two options that conflict. It gives exit
/// status 2.
#[derive(Debug)]
struct BadUsage;

impl std::fmt::Display for BadUsage {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("bad usage")
    }
}

/// Prints one line on standard error, with its control characters escaped. Unlike `eprintln!`, it
/// does not panic if the stream is closed.
fn note(line: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "{}", printable(&line.to_string()));
}

/// A writer that ignores a broken pipe, so that piping into `head` does not change the exit status.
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
