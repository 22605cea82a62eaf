//! A TOML value that knows its place in the file, for errors that name both.
//!
//! The tree is walked by hand because serde's errors quote the value that they found, and here that
//! can be a password or a customer's key.

use std::fmt::Display;
use std::time::Duration;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::ConfigError;
use crate::quota::parse::parse_period;
use crate::request::quoted;

/// Far more than any time needs.
const MAX_TIME_BYTES: usize = 64;

#[derive(Clone)]
pub(super) struct Node<'a> {
    file: &'a str,
    /// As in `limits.per_user.quota`.
    path: String,
    offset: usize,
    value: &'a DeValue<'a>,
}

/// A table whose fields all have known names.
pub(super) struct Fields<'a>(Vec<(&'a str, Node<'a>)>);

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
    pub(super) fn error(&self, message: impl Display) -> ConfigError {
        match self.path.as_str() {
            "" => error_at(self.file, self.offset, message),
            path => error_at(self.file, self.offset, format_args!("{path}: {message}")),
        }
    }

    /// Puts this node's place on an error from elsewhere.
    pub(super) fn check<T>(&self, result: Result<T, ConfigError>) -> Result<T, ConfigError> {
        result.map_err(|error| self.error(error))
    }

    pub(super) fn expected(&self, what: &str) -> ConfigError {
        let found = self.value.type_str();
        let article = if found.starts_with(['a', 'i']) { "an" } else { "a" };
        self.error(format_args!("expected {what}, found {article} {found}"))
    }

    pub(super) fn is_table(&self) -> bool {
        self.value.is_table()
    }

    pub(super) fn as_text(&self) -> Option<&'a str> {
        self.value.as_str()
    }

    /// Trimmed. `what` describes it, with an example.
    pub(super) fn text(&self, what: &str) -> Result<&'a str, ConfigError> {
        self.as_text().map(str::trim).ok_or_else(|| self.expected(&format!("{what}, in quotes")))
    }

    pub(super) fn flag(&self) -> Result<bool, ConfigError> {
        self.value.as_bool().ok_or_else(|| self.expected("`true` or `false`, without quotes"))
    }

    pub(super) fn number<T: TryFrom<u64>>(&self) -> Result<T, ConfigError> {
        let integer = self.value.as_integer();
        let integer = integer.ok_or_else(|| self.expected("a whole number, without quotes"))?;
        let number = u64::from_str_radix(integer.as_str(), integer.radix()).ok();
        number.and_then(|number| number.try_into().ok()).ok_or_else(|| {
            let (bits, found) = (8 * size_of::<T>(), quoted(&integer.to_string()));
            self.error(format_args!("expected a number from 0 to 2^{bits} - 1, found {found}"))
        })
    }

    pub(super) fn fraction(&self) -> Result<f64, ConfigError> {
        match self.value.as_float() {
            Some(float) => float.as_str().parse().map_err(|_| self.expected("a number")),
            None => self.number::<u32>().map(f64::from),
        }
    }

    pub(super) fn duration(&self) -> Result<Duration, ConfigError> {
        const WHAT: &str = "a time such as \"500ms\" or \"2min\"";
        let text = self.text(WHAT)?;
        let time = match text.trim_end_matches(|c: char| c.is_alphabetic() || c == ' ') {
            "0" => Some(Duration::ZERO),
            number if number.is_empty() || text.len() > MAX_TIME_BYTES => None,
            _ => parse_period(text).ok(),
        };
        time.ok_or_else(|| self.error(format_args!("expected {WHAT}, found `{}`", quoted(text))))
    }

    /// One of `choices`, in any letter case, and with `-`, `_`, a space or nothing between words.
    pub(super) fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T, ConfigError> {
        let plain = |text: &str| text.to_ascii_lowercase().replace(['-', '_', ' '], "");
        let what = one_of(choices.iter().map(|(name, _)| *name));
        let text = self.text(&what)?;
        let found = choices.iter().find(|(name, _)| plain(name) == plain(text));
        found
            .map(|(_, choice)| *choice)
            .ok_or_else(|| self.error(format_args!("expected {what}, found `{}`", quoted(text))))
    }

    pub(super) fn list(&self, what: &str) -> Result<Vec<Self>, ConfigError> {
        let items = self.value.as_array().ok_or_else(|| self.expected(what))?;
        Ok(items.iter().map(|item| self.child(self.path.clone(), item, item)).collect())
    }

    /// A table's entries, in the order of the file.
    pub(super) fn entries(&self) -> Result<Vec<(&'a str, Self)>, ConfigError> {
        let dot = if self.path.is_empty() { "" } else { "." };
        self.entries_at(|name| format!("{}{dot}{}", self.path, quoted(name)))
    }

    /// As `entries`, for a table whose names errors must not repeat.
    pub(super) fn secret_entries(&self) -> Result<Vec<(&'a str, Self)>, ConfigError> {
        self.entries_at(|_| self.path.clone())
    }

    pub(super) fn fields(&self, known: &[&str]) -> Result<Fields<'a>, ConfigError> {
        let entries = self.entries()?;
        match entries.iter().find(|(name, _)| !known.contains(name)) {
            Some((_, unknown)) => Err(unknown
                .error(format_args!("unknown field; expected {}", one_of(known.iter().copied())))),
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
    pub(super) fn get(&self, name: &str) -> Option<&Node<'a>> {
        self.0.iter().find(|(field, _)| *field == name).map(|(_, node)| node)
    }

    /// Reads the field, if it is there.
    pub(super) fn read<T>(
        &self,
        name: &str,
        read: impl FnOnce(&Node<'a>) -> Result<T, ConfigError>,
    ) -> Result<Option<T>, ConfigError> {
        self.get(name).map(read).transpose()
    }

    pub(super) fn flag(&self, name: &str) -> Result<bool, ConfigError> {
        Ok(self.read(name, Node::flag)?.unwrap_or(false))
    }

    /// A field that would do nothing is a mistake, so it is an error unless `applies`.
    pub(super) fn only_if(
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

fn one_of<'a>(names: impl Iterator<Item = &'a str>) -> String {
    format!("one of `{}`", names.collect::<Vec<_>>().join("`, `"))
}
