//! Reading several logs as one, in order of time and in bounded memory.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::mem;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::log::{Batch, Parser, Problem, SECOND, UnixNanos};
use crate::tally::Skipped;

const MAX_LINE: usize = 64 << 10;
/// Requests read from one log before looking for the log that is furthest behind.
const TURN: usize = 64;
const GZIP_FIRST_BYTE: u8 = 0x1f;

pub fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

pub fn name(path: &Path) -> String {
    if is_stdin(path) { "standard input".into() } else { path.display().to_string() }
}

struct Log {
    name: String,
    index: usize,
    reader: Box<dyn BufRead + Send>,
    lines_read: u64,
    /// The earliest time of its last turn, so that one wrong date does not hold it back.
    reached: UnixNanos,
}

impl Log {
    fn open(index: usize, path: &Path, progress: &ProgressBar) -> io::Result<Self> {
        let source: Box<dyn Read + Send> =
            if is_stdin(path) { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        let mut plain = BufReader::with_capacity(MAX_LINE, progress.wrap_read(source));
        let reader: Box<dyn BufRead + Send> = match plain.fill_buf()?.first() {
            Some(&GZIP_FIRST_BYTE) => {
                Box::new(BufReader::with_capacity(MAX_LINE, MultiGzDecoder::new(plain)))
            }
            _ => Box::new(plain),
        };
        Ok(Self { name: name(path), index, reader, lines_read: 0, reached: 0 })
    }

    /// Gives the next line to `parse`, unless the log has ended.
    fn read_line<T>(
        &mut self,
        parse: impl FnOnce(&[u8]) -> Result<T, Problem>,
    ) -> io::Result<Option<Result<T, Problem>>> {
        let buffered = self.reader.fill_buf()?;
        if buffered.is_empty() {
            return Ok(None);
        } else if let Some(end) = memchr::memchr(b'\n', buffered) {
            let parsed = parse(&buffered[..end]);
            self.reader.consume(end + 1);
            return Ok(Some(parsed));
        }
        // The line runs past the buffer, and has to be copied.
        let mut line = Vec::new();
        (&mut self.reader).take(MAX_LINE as u64).read_until(b'\n', &mut line)?;
        if line.len() == MAX_LINE && !line.ends_with(b"\n") {
            self.reader.skip_until(b'\n')?;
            return Ok(Some(Err(Problem::TooLong)));
        }
        Ok(Some(parse(&line)))
    }
}

/// The logs that have not ended, and the requests that wait to be sorted.
pub struct Input {
    logs: Vec<Log>,
    parser: Parser,
    pending: Batch,
    sort_buffer: usize,
    pub skipped: Skipped,
}

impl Input {
    pub fn open(paths: &[PathBuf], parser: Parser, sort_buffer: usize) -> Result<Self> {
        let stdins = paths.iter().filter(|path| is_stdin(path)).count();
        ensure!(stdins <= 1, "expected `-` at most once, since standard input can be read once");
        let progress = progress_bar(paths)?;
        let open = |(index, path): (_, &PathBuf)| {
            Log::open(index, path, &progress).with_context(|| name(path))
        };
        let logs = paths.iter().enumerate().map(open).collect::<Result<_>>()?;
        Ok(Self {
            logs,
            parser,
            pending: Batch::default(),
            sort_buffer,
            skipped: Skipped::default(),
        })
    }

    /// The earliest requests, sorted, in the memory of `spare`. The later half of the buffer stays
    /// behind, to be sorted with what comes next.
    pub fn next_batch(&mut self, mut spare: Batch) -> Result<Option<Batch>> {
        while !self.logs.is_empty() && self.pending.bytes() < self.sort_buffer {
            self.take_turn()?;
        }
        if let Some(name) = self.parser.unseen_field().filter(|_| self.logs.is_empty()) {
            bail!("no line has the JSON field `{name}`, which `--field` names");
        }
        let lines = &mut self.pending.lines;
        if lines.is_empty() {
            return Ok(None);
        }
        // Stable, since the order of lines is all that a log says of times within a second.
        lines.sort_by_key(|line| line.entry.time);
        let mut cut = lines.len();
        if !self.logs.is_empty() {
            // Between seconds, so that `--spread` sees each second whole.
            let second = lines[cut / 2].entry.time / SECOND;
            cut = match lines.partition_point(|line| line.entry.time / SECOND < second) {
                start if start > cut / 4 => start,
                _ => cut.div_ceil(2),
            };
        }
        self.pending.move_tail(cut, &mut spare);
        Ok(Some(mem::replace(&mut self.pending, spare)))
    }

    /// Reads a few lines of the log that is furthest behind.
    fn take_turn(&mut self) -> Result<()> {
        let behind = (0..self.logs.len()).min_by_key(|&at| self.logs[at].reached).unwrap_or(0);
        let log = &mut self.logs[behind];
        let mut earliest = None;
        for _ in 0..TURN {
            log.lines_read += 1;
            let origin = (log.index, log.lines_read);
            let read = log.read_line(|line| self.parser.parse(line, origin, &mut self.pending));
            let Some(parsed) = read.with_context(|| log.name.clone())? else {
                self.logs.remove(behind);
                return Ok(());
            };
            match parsed {
                Ok(Some(time)) => earliest = Some(time.min(earliest.unwrap_or(time))),
                Ok(None) => {}
                Err(problem) => self.skipped.add(problem, origin),
            }
        }
        log.reached = earliest.unwrap_or(log.reached);
        Ok(())
    }
}

/// Drawn on standard error if that is a terminal, and cleared when the last log is closed.
fn progress_bar(paths: &[PathBuf]) -> Result<ProgressBar> {
    let len = |path: &PathBuf| {
        let file = path.metadata().ok().filter(|file| file.is_file() && !is_stdin(path));
        file.map(|file| file.len())
    };
    let total: Option<u64> = paths.iter().map(len).sum();
    let template = match total {
        Some(_) => "{wide_bar} {bytes} of {total_bytes}, {eta} left",
        None => "{spinner} {bytes} read",
    };
    let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new);
    Ok(bar
        .with_style(ProgressStyle::with_template(template)?)
        .with_finish(ProgressFinish::AndClear))
}
