//! A key as text for people, from nothing but its `Hash`.

use std::fmt::{Display, Write};
use std::hash::{Hash, Hasher};

/// Adds the strings and numbers that `key` hashes, each as a part.
pub(super) fn write_hashed(key: &(impl Hash + ?Sized), text: &mut String) {
    key.hash(&mut Parts { text, length: None });
}

/// Parts are joined by `|`.
pub(super) fn write_part(part: impl Display, text: &mut String) {
    let separator = if text.is_empty() { "" } else { "|" };
    // Writing to memory cannot fail.
    _ = write!(text, "{separator}{part}");
}

struct Parts<'a> {
    text: &'a mut String,
    /// The latest part, if that may be the length of a slice, and where it starts.
    length: Option<(usize, usize)>,
}

macro_rules! numbers {
    ($($method:ident($type:ty)),*) => {$(
        fn $method(&mut self, number: $type) {
            self.length = None;
            write_part(number, self.text);
        }
    )*};
}

impl Hasher for Parts<'_> {
    numbers!(write_u16(u16), write_u32(u32), write_u64(u64), write_u128(u128));
    numbers!(write_i8(i8), write_i16(i16), write_i32(i32), write_i64(i64), write_i128(i128));

    fn write_u8(&mut self, byte: u8) {
        // Every string ends with this byte.
        if byte != 0xff {
            self.write_u16(byte.into());
        }
    }

    fn write_usize(&mut self, number: usize) {
        self.length = Some((number, self.text.len()));
        write_part(number, self.text);
    }

    fn write(&mut self, bytes: &[u8]) {
        if let Some((_, start)) = self.length.take().filter(|&(length, _)| length == bytes.len()) {
            self.text.truncate(start);
        }
        write_part(String::from_utf8_lossy(bytes), self.text);
    }

    fn finish(&self) -> u64 {
        0
    }
}
