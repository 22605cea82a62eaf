//! Rules from a file on disk, and following that file as it changes.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use notify::{Config, PollWatcher, RecursiveMode, Watcher};

use super::plan::{MAX_FILE_BYTES, too_large};
use super::{Rules, RulesBuilder};
use crate::ConfigError;
use crate::sync::lock;

const POLL: Duration = Duration::from_millis(250);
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
    /// and to [`on_reload`](RulesBuilder::on_reload). The watching ends when the
    /// rules and their middleware are dropped.
    ///
    /// # Errors
    ///
    /// If the first reload fails, or a thread cannot start.
    pub fn watch(&self, path: impl AsRef<Path>) -> Result<(), ConfigError> {
        // So that a later change of directory does not move it.
        let path = std::path::absolute(&path).unwrap_or_else(|_| path.as_ref().into());
        let error = |error: &dyn Display| ConfigError::new(format!("{}: {error}", path.display()));
        // Before the first read, so that no change is missed. That read has the better errors.
        let watching = changes_to(&path);
        self.reload_file(&path)?;
        let (watcher, changes) = watching.map_err(|it| error(&it))?;
        let (rules, file) = (Arc::downgrade(&self.0), path.clone());
        let follow = move || {
            while changes.recv().is_ok() {
                let mut text = read(&file);
                while changes.recv_timeout(QUIET).is_ok() {
                    text = read(&file);
                }
                let Some(rules) = rules.upgrade().map(Rules) else { return };
                rules.tell_of_reload(&rules.reload_read(&file, text));
            }
        };
        let thread = std::thread::Builder::new().name("tickgate-watch".into());
        thread.spawn(follow).map_err(|it| error(&it))?;
        lock(&self.0.state).watchers.push(watcher);
        Ok(())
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

/// It polls, since the system's events miss a swapped symlink further along the path, and a change on
/// a network file system. It compares contents, since a replacement can have the same time.
fn changes_to(path: &Path) -> notify::Result<(PollWatcher, Receiver<()>)> {
    let (sender, changes) = channel();
    // A file that is gone gives one event, and then an error at every poll.
    let tell = move |event: notify::Result<_>| _ = event.map(|_| sender.send(()));
    let config = Config::default().with_poll_interval(POLL).with_compare_contents(true);
    let mut watcher = PollWatcher::new(tell, config)?;
    watcher.watch(path, RecursiveMode::NonRecursive)?;
    Ok((watcher, changes))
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
