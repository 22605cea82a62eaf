//! The `tickgate` command: checks a rules file, and tries it on an access log.

mod check;
mod input;
mod log;
mod player;
mod replay;
mod report;
mod rules_file;
mod tally;

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use clap::Parser;

/// Checks a tickgate rules file, and tries it on an access log. Never contacts Redis, and never
/// touches a state file.
#[derive(Parser)]
#[command(name = "tickgate", version)]
enum Command {
    /// Check a rules file, and show which limits apply to a request
    Check(check::Args),
    /// Report what the limits would have refused in an access log
    Replay(replay::Args),
}

fn main() -> ExitCode {
    let output = match Command::parse() {
        Command::Check(args) => check::run(&args),
        Command::Replay(args) => replay::run(args),
    };
    let printed = output.and_then(|output| match io::stdout().write_all(output.as_bytes()) {
        // As after `| head`.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    });
    let Err(error) = printed else { return ExitCode::SUCCESS };
    eprintln!("error: {}", report::printable(&format!("{error:#}")));
    ExitCode::FAILURE
}
