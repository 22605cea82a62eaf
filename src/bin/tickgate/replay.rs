//! `tickgate replay`: from logs to a report.

use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;
use std::{fs, io, thread};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use jiff::tz::TimeZone;
use tickgate::ManualClock;

use crate::input::{self, Input};
use crate::log::{Batch, FieldName, Parser};
use crate::player::Player;
use crate::report::{self, Context, Report};
use crate::rules_file::{self, Limit};
use crate::tally::Tally;

/// A limit that refills this soon is sensitive to when in a second each request came.
const QUICK_REFILL: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// The rules file
    rules: PathBuf,
    /// Logs in the common, combined or JSON format, plain or gzipped, in any order [default: -,
    /// which is standard input]
    #[arg(value_name = "LOG")]
    logs: Vec<PathBuf>,
    /// The resource to ask, if the file has several
    #[arg(long, value_name = "NAME")]
    resource: Option<String>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Also draw the report
    #[arg(long, value_name = "FILE.svg", value_parser = svg_path)]
    svg: Option<PathBuf>,
    /// How many of the most refused clients to list for each limit
    #[arg(long, value_name = "N", default_value_t = 5)]
    top: usize,
    /// Space the requests of each second evenly, if the log has only whole seconds
    #[arg(long)]
    spread: bool,
    /// The zone of the report, and of times that have no offset, such as Europe/Berlin [default:
    /// UTC for the report]
    #[arg(long, value_name = "ZONE", value_parser = TimeZone::get)]
    time_zone: Option<TimeZone>,
    /// The JSON field that has the time, address, method, uri, status, tier or cost
    #[arg(long = "field", value_name = "ROLE=NAME")]
    field_names: Vec<FieldName>,
    /// How much of the log to sort at a time
    #[arg(long, value_name = "SIZE", default_value = "32MiB", value_parser = sort_buffer)]
    sort_buffer: usize,
}

fn svg_path(text: &str) -> Result<PathBuf> {
    let path = Path::new(text);
    // A forgotten file name would otherwise make the next argument, a log, the file to overwrite.
    let is_svg = path.extension().is_some_and(|end| end.eq_ignore_ascii_case("svg"));
    ensure!(is_svg, "expected a name that ends in `.svg`");
    ensure!(path.with_file_name(".").is_dir(), "its folder does not exist");
    Ok(path.into())
}

fn sort_buffer(text: &str) -> Result<usize> {
    let size = text.parse::<ByteSize>().map_err(|error| anyhow!(error))?;
    ensure!(size >= ByteSize::kib(64), "expected at least 64KiB");
    Ok(size.as_u64().try_into()?)
}

pub fn run(mut args: Args) -> Result<String> {
    // Checked on its own first, so that a mistake shows before a long log is read.
    let rules = rules_file::load(&args.rules, ManualClock::new())?;
    let resource = match &rules_file::resources(&rules, args.resource.as_deref())?[..] {
        [only] => only.clone(),
        all => bail!("expected `--resource` with one of: {}", all.join(", ")),
    };
    if args.logs.is_empty() {
        ensure!(
            !io::IsTerminal::is_terminal(&io::stdin()),
            "expected a log, as a file or on standard input"
        );
        args.logs.push("-".into());
    }
    let parser = Parser::new(args.time_zone.clone(), args.field_names.clone());
    let input = Input::open(&args.logs, parser, args.sort_buffer)?;
    let tally = replay(input, &args, &resource)?;

    let context = Context {
        notes: notes(&rules_file::limits(&rules, &resource)?, &tally, args.spread),
        resource,
        log_names: args.logs.iter().map(|path| input::name(path)).collect(),
        zone: args.time_zone.unwrap_or(TimeZone::UTC),
        top: args.top,
    };
    let report = Report::new(&tally, context).map_err(|skipped| match skipped.first() {
        Some(_) => {
            let causes: Vec<_> = skipped.iter().map(ToString::to_string).collect();
            anyhow!("no line could be replayed. {}", causes.join(". "))
        }
        None => anyhow!("the log is empty"),
    })?;
    if let Some(path) = &args.svg {
        fs::write(path, report.svg()?).with_context(|| path.display().to_string())?;
    }
    Ok(if args.json { report.json()? } else { report.to_string() })
}

/// Reads on one thread, and asks the limits on another.
fn replay(mut input: Input, args: &Args, resource: &str) -> Result<Tally> {
    let Some(mut batch) = input.next_batch(Batch::default())? else {
        return Ok(Tally { skipped: input.skipped, ..Tally::default() });
    };
    let mut player = Player::new(&args.rules, resource, args.spread, batch.lines[0].entry.time)?;
    let (full, to_replay) = mpsc::sync_channel::<Batch>(0);
    let (used, spares) = mpsc::channel();
    let reader = thread::spawn(move || {
        while let Some(batch) = input.next_batch(spares.try_recv().unwrap_or_default())? {
            full.send(batch)?;
        }
        anyhow::Ok(input.skipped)
    });
    loop {
        player.play(&batch)?;
        // The reader may have ended.
        let _ = used.send(batch);
        let Ok(next) = to_replay.recv() else { break };
        batch = next;
    }
    let unread = reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    player.tally.skipped.0.extend(unread.0);
    Ok(player.tally)
}

/// Where the log knows too little for the figures to be taken as they stand.
fn notes(limits: &[Limit], tally: &Tally, is_spread: bool) -> Vec<String> {
    let mut notes = Vec::new();
    for (Limit { name, quota, is_concurrency }, counted) in limits.iter().zip(&tally.limits) {
        let refill = quota.period().as_secs_f64() * quota.burst() as f64 / quota.count() as f64;
        // A quota of zero never refills.
        let refills_quickly = refill > 0.0 && refill <= QUICK_REFILL.as_secs_f64();
        let has_refused = counted.timeline.refusal_span.is_some();
        if *is_concurrency {
            notes.push(format!("`{name}` limits work in flight, which a replay cannot judge."));
        } else if has_refused && refills_quickly && !tally.has_fractions && !is_spread {
            notes.push(format!(
                "the log has only whole seconds, so `{name}` saw each second's requests at once, \
                 and may refuse fewer in life. Compare with `--spread`."
            ));
        }
        for (count, did) in
            [(counted.keyless, "limited by address"), (counted.refused_keyless, "refused")]
        {
            if count > 0 {
                let requests = report::counted(count, "request");
                notes.push(format!("`{name}` {did} {requests} for which the log lacks its key."));
            }
        }
    }
    notes
}
