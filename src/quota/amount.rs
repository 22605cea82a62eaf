//! A count or a burst as people type it: a number, then perhaps a scale, then perhaps a noun.

use bytesize::Unit;

use super::expected;
use crate::error::ConfigError;

/// Words that change what a number means, and so must not be passed over as nouns.
const NOT_NOUNS: [&str; 22] = [
    "dozen", "hundred", "thousand", "million", "billion", "trillion", "lakh", "crore", "kilo",
    "meg", "mega", "gig", "giga", "kk", "mm", "mn", "mil", "mio", "mln", "bn", "per", "burst",
];
/// A prefix before one of `SCALED_NOUNS` hides a scale in a noun, as in `Mbit` or `kreq`.
const PREFIXES: [&str; 14] =
    ["k", "m", "g", "t", "ki", "mi", "gi", "kilo", "mega", "giga", "tera", "kibi", "mebi", "gibi"];
const SCALED_NOUNS: [&str; 6] = ["bit", "byte", "req", "tok", "ops", "msg"];

/// An exact fraction, in its lowest terms.
pub(super) struct Amount {
    pub(super) numerator: u64,
    pub(super) denominator: u64,
}

impl Amount {
    /// Reads `1_000`, `1.5`, `10k calls` or `64KiB`. Errors call it `name`.
    pub(super) fn parse(text: &str, name: &str) -> Result<Self, ConfigError> {
        let error = |form: &str| {
            expected(&format!("the {name} {form}"), text, "1500/s`, `1.5k/s` or `10MB/s burst 1MB")
        };
        let trimmed = text.trim();
        let (number, words) =
            trimmed.split_at(trimmed.find(char::is_alphabetic).unwrap_or(trimmed.len()));
        let number = number.trim_end().replace('_', "");
        let number = number.strip_prefix('+').unwrap_or(&number);
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits = [whole, fraction].concat();
        if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(error("as a number in plain digits"));
        }
        if (1..=3).contains(&whole.len()) && !whole.starts_with('0') && fraction.len() == 3 {
            return Err(error("without exactly three decimals, which could be thousands"));
        }
        let scale = scale(words).map_err(error)?;
        Self::reduced(&digits, fraction.len(), scale)
            .ok_or_else(|| error("under 2^64, and with at most 19 decimals"))
    }

    fn reduced(digits: &str, decimals: usize, scale: u64) -> Option<Self> {
        let numerator = digits.parse::<u128>().ok()?.checked_mul(scale.into())?;
        let denominator = u128::from(10u64.checked_pow(decimals as u32)?);
        let (mut divisor, mut rest) = (denominator, numerator);
        while rest != 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        Some(Self {
            numerator: (numerator / divisor).try_into().ok()?,
            denominator: (denominator / divisor) as u64,
        })
    }
}

/// What the words after a number multiply it by, or else the form that they should have had.
fn scale(words: &str) -> Result<u64, &'static str> {
    let words: Vec<_> = words.split_whitespace().collect();
    let Some((&first, rest)) = words.split_first() else { return Ok(1) };
    let lower = first.to_ascii_lowercase();
    let is_bits = first.starts_with(char::is_uppercase) && first.ends_with('b') && first.len() <= 3;
    let (scale, nouns) = match (first, &*lower) {
        (_, "k" | "thousand") => (1_000, rest),
        ("M", _) | (_, "million") => (1_000_000, rest),
        ("G", _) | (_, "billion") => (1_000_000_000, rest),
        ("m", _) => return Err("with `M` for a million, since `m` could mean milli"),
        (_, "b") if !rest.is_empty() => return Err("with `billion`, since `B` could mean bytes"),
        _ => match first.parse::<Unit>() {
            Ok(_) if is_bits => return Err(IN_BYTES),
            Ok(unit) if first.len() > 1 || unit == Unit::Byte => (unit.bytes(), rest),
            _ => (1, &words[..]),
        },
    };
    nouns.iter().try_for_each(|noun| check_noun(&noun.to_ascii_lowercase()))?;
    Ok(scale)
}

const IN_BYTES: &str = "in bytes with a capital `B`, since a small `b` could mean bits";

fn check_noun(word: &str) -> Result<(), &'static str> {
    if word.ends_with("bps") {
        return Err(IN_BYTES);
    }
    let is_word = word.chars().all(|c| c.is_alphabetic() || c == '-');
    let is_letter = word.len() == 1 && word != "r";
    let hides_scale = (PREFIXES.iter().filter_map(|prefix| word.strip_prefix(prefix)))
        .any(|rest| rest == "r" || SCALED_NOUNS.iter().any(|noun| rest.starts_with(noun)));
    let is_scale = NOT_NOUNS.contains(&word.trim_end_matches('s')) || word.parse::<Unit>().is_ok();
    if !is_word || is_letter || hides_scale || is_scale {
        return Err("as a number, then `k`, `M` or a unit such as `MiB`, then a plain noun");
    }
    Ok(())
}
