//! Rules from a file on disk, and following that file as it changes.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::plan::{MAX_FILE_BYTES, too_large};
use super::{Rules, RulesBuilder};
use crate::ConfigError;

const POLL: Duration = Duration::from_millis(100);
/// Half of a file can be valid, so a file must stay the same for this long before it is loaded.
const QUIET: Duration = Duration::from_secs(1);

impl RulesBuilder {
    /// Builds the rules in a file.
    ///
    /// # Errors
    ///
    /// As [`Rules::reload_file`].
    pub fn load(self, path: impl AsRef<Path>) -> Result<Rules, ConfigError> {
        let rules = Rules::empty(self);
        rules.reload_file(path).map(|()| rules)
    }
}

impl Rules {
    /// Builds the rules in a file.
    ///
    /// # Errors
    ///
    /// As [`reload_file`](Self::reload_file).
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        Self::builder().load(path)
    }

    /// As [`reload`](Self::reload), from a file in UTF-8.
    ///
    /// # Errors
    ///
    /// Also if the file cannot be read. The message starts with the path.
    pub fn reload_file(&self, path: impl AsRef<Path>) -> Result<(), ConfigError> {
        self.reload_read(path.as_ref(), read(path.as_ref()))
    }

    /// Reloads the file now, and then whenever it has changed and stayed the same for a second. It
    /// may be written in place, renamed over, or swapped behind a symlink as a Kubernetes ConfigMap is.
    ///
    /// A file with a mistake leaves the old rules in force, and is reported through the `log` crate
    /// and to [`on_reload`](RulesBuilder::on_reload). A thread does the watching, and ends when the
    /// rules and their middleware are dropped.
    ///
    /// # Errors
    ///
    /// If the first reload fails, or the thread cannot start.
    pub fn watch(&self, path: impl AsRef<Path>) -> Result<(), ConfigError> {
        // So that a later change of directory does not move it.
        let path = std::path::absolute(&path).unwrap_or_else(|_| path.as_ref().into());
        let mut tried = Stamp::of(&path);
        self.reload_file(&path)?;
        let rules = Arc::downgrade(&self.0);
        // Polling sees through any chain of symlinks and any file system, as change events do not.
        let follow = move || {
            let (mut seen, mut since) = (tried.clone(), Instant::now());
            loop {
                std::thread::sleep(POLL);
                let Some(rules) = rules.upgrade().map(Rules) else { return };
                let stamp = Stamp::of(&path);
                if stamp != seen {
                    (seen, since) = (stamp, Instant::now());
                } else if stamp != tried && since.elapsed() >= QUIET {
                    let text = read(&path);
                    // Otherwise another write began during the read.
                    if Stamp::of(&path) == stamp {
                        rules.tell_of_reload(&rules.reload_read(&path, text));
                        tried = stamp;
                    }
                }
            }
        };
        let thread = std::thread::Builder::new().name("tickgate-watch".into()).spawn(follow);
        thread
            .map(drop)
            .map_err(|error| ConfigError::new(format!("cannot start a thread: {error}")))
    }

    fn reload_read(
        &self,
        path: &Path,
        text: Result<String, ConfigError>,
    ) -> Result<(), ConfigError> {
        text.and_then(|text| self.reload_in(path.parent(), &text))
            .map_err(|error| ConfigError::new(format!("{}: {error}", path.display())))
    }

    fn tell_of_reload(&self, result: &Result<(), ConfigError>) {
        match result {
            Ok(()) => log::info!("reloaded the rules"),
            Err(error) => log::error!("keeping the old rules: {error}"),
        }
        self.0.options.on_reload.as_ref().inspect(|hook| hook(result.as_ref().copied()));
    }
}

/// What tells one version of a file from another.
#[derive(Clone, PartialEq)]
struct Stamp {
    len: u64,
    modified: Option<SystemTime>,
    /// A file that is put in another's place can have its length and time.
    #[cfg(unix)]
    inode_and_change: (u64, i64, i64),
}

impl Stamp {
    /// `None` if there is no such file.
    fn of(path: &Path) -> Option<Self> {
        #[cfg(unix)]
        use std::os::unix::fs::MetadataExt;

        let file = std::fs::metadata(path).ok()?;
        Some(Self {
            len: file.len(),
            modified: file.modified().ok(),
            #[cfg(unix)]
            inode_and_change: (file.ino(), file.ctime(), file.ctime_nsec()),
        })
    }
}

fn read(path: &Path) -> Result<String, ConfigError> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| ConfigError::new(error.to_string()))?;
    if bytes.len() > MAX_FILE_BYTES {
        return Err(too_large());
    }
    String::from_utf8(bytes)
        .map_err(|error| ConfigError::new(format!("expected a file saved as UTF-8: {error}")))
}
