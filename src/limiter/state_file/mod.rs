//! The file that keeps what was spent across a restart. docs/state-file.md gives its format.

mod bytes;
mod records;
mod setting;

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use bytes::{Reader, Writer};
use records::in_file;
pub(crate) use records::{LiveLimit, SavedLimit};
use xxhash_rust::xxh3::xxh3_64;

use crate::error::ConfigError;

const MAGIC: &[u8; 8] = b"TICKGATE";
const VERSION: u64 = 1;

#[derive(Clone, PartialEq)]
pub(crate) struct StateFile {
    path: PathBuf,
    /// What the file is for, such as `keys of type u64`. A file for anything else is refused.
    purpose: String,
}

impl StateFile {
    pub(crate) fn new(path: &Path, purpose: String) -> Result<Self, ConfigError> {
        // So that a later change of directory does not move it.
        let path = std::path::absolute(path).map_err(|error| in_file(path, error))?;
        Ok(Self { path, purpose })
    }

    /// Gives `restore` the saved limits, of which there are none if there is no file.
    pub(crate) fn load<T>(
        &self,
        restore: impl FnOnce(&[SavedLimit<'_>]) -> Result<T, ConfigError>,
    ) -> Result<T, ConfigError> {
        let bytes = match self.read() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return restore(&[]),
            read => read.map_err(|error| in_file(&self.path, error))?,
        };
        restore(&self.split(&bytes).map_err(|error| in_file(&self.path, error))?)
    }

    /// Replaces the file in one step, once all of the new one is on disk.
    pub(crate) fn save<'a>(
        &self,
        limits: impl IntoIterator<Item = LiveLimit<'a>>,
    ) -> io::Result<()> {
        self.write(limits).map_err(|error| io::Error::new(error.kind(), in_file(&self.path, error)))
    }

    fn read(&self) -> io::Result<Vec<u8>> {
        let (mut file, mut bytes) = (File::open(&self.path)?, Vec::new());
        // A path to something else may be of any size.
        (&mut file).take(MAGIC.len() as u64).read_to_end(&mut bytes)?;
        if bytes == MAGIC {
            file.read_to_end(&mut bytes)?;
        }
        Ok(bytes)
    }

    fn split<'a>(&'a self, bytes: &'a [u8]) -> Result<Vec<SavedLimit<'a>>, String> {
        const ADVICE: &str = "restore it from a backup, or delete it to start afresh";
        let damaged = || format!("it is damaged or cut short; {ADVICE}");
        let rest = bytes.strip_prefix(MAGIC);
        let mut reader = Reader(rest.ok_or(format!("it is not a tickgate state file; {ADVICE}"))?);
        let version = reader.number().ok_or_else(damaged)?;
        let (rest, checksum) = reader.0.split_last_chunk().ok_or_else(damaged)?;
        if xxh3_64(&bytes[..bytes.len() - checksum.len()]) != u64::from_le_bytes(*checksum) {
            return Err(damaged());
        } else if version != VERSION {
            return Err(format!("expected format {VERSION}, found {version}, of a later release"));
        }
        let mut reader = Reader(rest);
        let purpose = reader.text().ok_or_else(damaged)?;
        if purpose != self.purpose {
            let found: String = purpose.chars().take(200).flat_map(char::escape_debug).collect();
            return Err(format!("expected one for {}, found one for {found}", self.purpose));
        }
        let limits = std::iter::from_fn(|| {
            (!reader.0.is_empty()).then(|| SavedLimit::read(&mut reader, &self.path))
        });
        limits.collect::<Option<_>>().ok_or_else(damaged)
    }

    fn write<'a>(&self, limits: impl IntoIterator<Item = LiveLimit<'a>>) -> io::Result<()> {
        let directory = self.path.parent().unwrap_or(&self.path);
        fs::create_dir_all(directory)?;
        // Taken first, so that of two threads or processes the later one's figures stay.
        let turn = private().create(true).open(self.beside(".lock"))?;
        turn.lock()?;

        let mut out = Writer(MAGIC.to_vec());
        out.number(VERSION);
        out.text(&self.purpose);
        limits.into_iter().for_each(|limit| records::write(&mut out, limit));
        out.number(xxh3_64(&out.0));

        let draft = self.beside(".new");
        // A crash may have left one. If it cannot be removed, `create_new` says so.
        _ = fs::remove_file(&draft);
        let mut file = private().create_new(true).open(&draft)?;
        file.write_all(&out.0)?;
        file.sync_all()?;
        fs::rename(&draft, &self.path)?;
        #[cfg(unix)]
        File::open(directory)?.sync_all()?;
        Ok(())
    }

    fn beside(&self, suffix: &str) -> PathBuf {
        let mut name = self.path.clone().into_os_string();
        name.push(suffix);
        name.into()
    }
}

/// For writing a file that only its owner can read.
fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.write(true);
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options
}
