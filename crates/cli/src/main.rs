//! The `wavetile` program.

fn main() -> std::process::ExitCode {
    wavetile_cli::run(std::env::args_os())
}
