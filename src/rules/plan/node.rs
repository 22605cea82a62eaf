//! A TOML value that knows its place in the file, for errors that name both.
//!
//! The tree is walked by hand because serde's errors quote the value that they found, and here that
//! can be a password or a customer's key.

use std::fmt::Display;
use std::time::Duration;

use toml::Spanned;
use toml::de::{DeTable, DeValue};
use toml_datetime::{Datetime, Offset};

use crate::ConfigError;
use crate::quota::parse::parse_period;
use crate::request::quoted;
use crate::time::{Nanos, nanos};

/// Far more than any time needs.
const MAX_TIME_BYTES: usize = 64;

#[derive(Clone)]
pub(crate) struct Node<'a> {
    file: &'a str,
    /// As in `limits.per_user.quota`.
    path: String,
    offset: usize,
    value: &'a DeValue<'a>,
}

/// A table whose fields all have known names.
pub(crate) struct Fields<'a>(Vec<(&'a str, Node<'a>)>);

/// Parses `file`, and gives `read` its top-level table.
pub(super) fn read<T>(
    file: &str,
    read: impl FnOnce(Node<'_>) -> Result<T, ConfigError>,
) -> Result<T, ConfigError> {
    let table = DeTable::parse(file).map_err(|error| match error.span() {
        Some(span) => error_at(file, span.start, syntax_error(file, span.start, error.message())),
        None => ConfigError::new(error.message()),
    })?;
    read(Node { file, path: String::new(), offset: 0, value: &DeValue::Table(table.into_inner()) })
}

/// Names a no-break space or a curly quote on the line, which looks right and is not.
fn syntax_error(file: &str, offset: usize, message: &str) -> String {
    let start = file.get(..offset).and_then(|before| before.rfind('\n')).map_or(0, |end| end + 1);
    let mut line = file[start..].chars().take_while(|&c| c != '\n' && c != '#');
    match line.find(|&c| !c.is_ascii() && (c.is_whitespace() || "‘’“”".contains(c))) {
        Some(c) => {
            format!("{message}; the line has U+{:04X}, not a plain space or quote", c as u32)
        }
        None => message.into(),
    }
}

fn error_at(file: &str, offset: usize, message: impl Display) -> ConfigError {
    let line = 1 + file.bytes().take(offset).filter(|&byte| byte == b'\n').count();
    ConfigError::new(format!("line {line}: {message}"))
}

impl<'a> Node<'a> {
    /// Counts the lines before this node, so make an error only to return it.
    pub(crate) fn error(&self, message: impl Display) -> ConfigError {
        match self.path.as_str() {
            "" => error_at(self.file, self.offset, message),
            path => error_at(self.file, self.offset, format_args!("{path}: {message}")),
        }
    }

    /// Puts this node's place on an error from elsewhere.
    pub(crate) fn check<T>(&self, result: Result<T, ConfigError>) -> Result<T, ConfigError> {
        result.map_err(|error| self.error(error))
    }

    pub(crate) fn expected(&self, what: &str) -> ConfigError {
        let found = self.value.type_str();
        let article = if found.starts_with(['a', 'i']) { "an" } else { "a" };
        self.error(format_args!("expected {what}, found {article} {found}"))
    }

    pub(crate) fn is_table(&self) -> bool {
        self.value.is_table()
    }

    pub(crate) fn as_text(&self) -> Option<&'a str> {
        self.value.as_str()
    }

    /// Trimmed. `what` describes it, with an example.
    pub(crate) fn text(&self, what: &str) -> Result<&'a str, ConfigError> {
        self.as_text().map(str::trim).ok_or_else(|| self.expected(&format!("{what}, in quotes")))
    }

    pub(crate) fn flag(&self) -> Result<bool, ConfigError> {
        self.value.as_bool().ok_or_else(|| self.expected("`true` or `false`, without quotes"))
    }

    pub(crate) fn number<T: TryFrom<u64>>(&self) -> Result<T, ConfigError> {
        let integer = self.value.as_integer();
        let integer = integer.ok_or_else(|| self.expected("a whole number, without quotes"))?;
        let number = u64::from_str_radix(integer.as_str(), integer.radix()).ok();
        number.and_then(|number| number.try_into().ok()).ok_or_else(|| {
            let (bits, found) = (8 * size_of::<T>(), quoted(&integer.to_string()));
            self.error(format_args!("expected a number from 0 to 2^{bits} - 1, found {found}"))
        })
    }

    pub(crate) fn fraction(&self) -> Result<f64, ConfigError> {
        match self.value.as_float() {
            Some(float) => float.as_str().parse().map_err(|_| self.expected("a number")),
            None => self.number::<u32>().map(f64::from),
        }
    }

    pub(crate) fn duration(&self) -> Result<Duration, ConfigError> {
        const WHAT: &str = "a time such as \"500ms\" or \"2min\"";
        let text = self.text(WHAT)?;
        let time = match text.trim_end_matches(|c: char| c.is_alphabetic() || c == ' ') {
            "0" => Some(Duration::ZERO),
            number if number.is_empty() || text.len() > MAX_TIME_BYTES => None,
            _ => parse_period(text).ok(),
        };
        time.ok_or_else(|| self.error(format_args!("expected {WHAT}, found `{}`", quoted(text))))
    }

    /// A date, or a date and time, since the Unix epoch. It is in UTC unless it has an offset.
    pub(crate) fn date(&self) -> Result<Nanos, ConfigError> {
        let quoted = || self.as_text()?.trim().parse::<Datetime>().ok();
        let since_epoch = |Datetime { date, time, offset }: Datetime| {
            let [hour, minute, second] =
                time.map_or([0; 3], |time| [time.hour, time.minute, time.second.unwrap_or(0)]);
            let as_utc =
                humantime::parse_rfc3339(&format!("{}T{hour:02}:{minute:02}:{second:02}Z", date?))
                    .ok()?;
            let ahead =
                if let Some(Offset::Custom { minutes }) = offset { i64::from(minutes) } else { 0 };
            let seconds = as_utc.duration_since(std::time::UNIX_EPOCH).ok()?.as_secs();
            Some(nanos(Duration::from_secs(seconds.saturating_add_signed(-60 * ahead))))
        };
        let found = self.value.as_datetime().copied().or_else(quoted).and_then(since_epoch);
        found.ok_or_else(|| {
            self.error("expected a date such as 2030-01-31 or 2030-01-31T18:00:00+01:00")
        })
    }

    /// Reads one value, or each of a list of them. An empty list would silently match nothing.
    pub(crate) fn each<T>(
        &self,
        read: impl Fn(&Self) -> Result<T, ConfigError>,
    ) -> Result<Vec<T>, ConfigError> {
        match self.value.is_array().then(|| self.list("a list")).transpose()? {
            Some(items) if items.is_empty() => {
                Err(self.error("expected at least one item; or leave the field out"))
            }
            Some(items) => items.iter().map(read).collect(),
            None => Ok(vec![read(self)?]),
        }
    }

    /// One of `choices`, in any letter case, and with `-`, `_`, a space or nothing between words.
    pub(crate) fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T, ConfigError> {
        let plain = |text: &str| text.to_ascii_lowercase().replace(['-', '_', ' '], "");
        let what = one_of(choices.iter().map(|(name, _)| *name));
        let text = self.text(&what)?;
        let found = choices.iter().find(|(name, _)| plain(name) == plain(text));
        found.map(|(_, choice)| *choice).ok_or_else(|| {
            let fix = suggestion(text, choices.iter().map(|(name, _)| *name));
            self.error(format_args!("expected {what}, found `{}`{fix}", quoted(text)))
        })
    }

    pub(crate) fn list(&self, what: &str) -> Result<Vec<Self>, ConfigError> {
        let items = self.value.as_array().ok_or_else(|| self.expected(what))?;
        Ok(items.iter().map(|item| self.child(self.path.clone(), item, item)).collect())
    }

    /// A table's entries, in the order of the file.
    pub(crate) fn entries(&self) -> Result<Vec<(&'a str, Self)>, ConfigError> {
        let dot = if self.path.is_empty() { "" } else { "." };
        self.entries_at(|name| format!("{}{dot}{}", self.path, quoted(name)))
    }

    /// As `entries`, for a table whose names errors must not repeat.
    pub(crate) fn secret_entries(&self) -> Result<Vec<(&'a str, Self)>, ConfigError> {
        self.entries_at(|_| self.path.clone())
    }

    pub(crate) fn fields(&self, known: &[&str]) -> Result<Fields<'a>, ConfigError> {
        let entries = self.entries()?;
        match entries.iter().find(|(name, _)| !known.contains(name)) {
            Some((name, unknown)) => Err(match suggestion(name, known.iter().copied()) {
                fix if fix.is_empty() => unknown.error(format_args!(
                    "unknown field; expected {}",
                    one_of(known.iter().copied())
                )),
                fix => unknown.error(format_args!("unknown field{fix}")),
            }),
            None => Ok(Fields(entries)),
        }
    }

    fn entries_at(
        &self,
        path: impl Fn(&str) -> String,
    ) -> Result<Vec<(&'a str, Self)>, ConfigError> {
        let table = self.value.as_table().ok_or_else(|| self.expected("a table"))?;
        let mut entries: Vec<_> = table
            .iter()
            .map(|(name, value)| (&**name.get_ref(), self.child(path(name.get_ref()), name, value)))
            .collect();
        entries.sort_by_key(|(_, node)| node.offset);
        Ok(entries)
    }

    fn child<T>(&self, path: String, place: &Spanned<T>, value: &'a Spanned<DeValue<'a>>) -> Self {
        Self { file: self.file, path, offset: place.span().start, value: value.get_ref() }
    }
}

impl<'a> Fields<'a> {
    pub(crate) fn get(&self, name: &str) -> Option<&Node<'a>> {
        self.0.iter().find(|(field, _)| *field == name).map(|(_, node)| node)
    }

    /// Reads the field, if it is there.
    pub(crate) fn read<T>(
        &self,
        name: &str,
        read: impl FnOnce(&Node<'a>) -> Result<T, ConfigError>,
    ) -> Result<Option<T>, ConfigError> {
        self.get(name).map(read).transpose()
    }

    pub(crate) fn flag(&self, name: &str) -> Result<bool, ConfigError> {
        Ok(self.read(name, Node::flag)?.unwrap_or(false))
    }

    /// A field that would do nothing is a mistake, so it is an error unless `applies`.
    pub(crate) fn only_if(
        &self,
        applies: bool,
        names: &[&str],
        condition: &str,
    ) -> Result<(), ConfigError> {
        match names.iter().find_map(|name| self.get(name)) {
            Some(node) if !applies => Err(node.error(format_args!("applies only {condition}"))),
            _ => Ok(()),
        }
    }
}

pub(crate) fn at_least_one<T: TryFrom<u64>>(node: &Node<'_>) -> Result<T, ConfigError> {
    if node.number::<u64>()? == 0 {
        Err(node.error("expected at least 1, found 0"))
    } else {
        node.number()
    }
}

fn one_of<'a>(names: impl Iterator<Item = &'a str>) -> String {
    format!("one of `{}`", names.collect::<Vec<_>>().join("`, `"))
}

/// The end of an error that names the closest of `known`, or nothing if none is close.
pub(super) fn suggestion<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let typed: String = typed.chars().take(64).flat_map(char::to_lowercase).collect();
    let scored =
        known.into_iter().map(|name| (strsim::jaro_winkler(&typed, &name.to_lowercase()), name));
    let closest = scored.filter(|&(score, _)| score > 0.85).max_by(|a, b| a.0.total_cmp(&b.0));
    closest.map_or_else(String::new, |(_, name)| format!("; did you mean `{name}`?"))
}
