//! The pieces that a state file is made of: bytes, numbers, strings and keys.

use crate::key::{Fingerprint, Width};

pub(super) struct Writer(pub(super) Vec<u8>);

/// Each of its methods returns `None` if the bytes run out or make no sense.
pub(super) struct Reader<'a>(pub(super) &'a [u8]);

/// In the order of their numbers in the file, which start at 1.
const WIDTHS: [Width; 3] = [Width::Narrow, Width::Digest, Width::Wide];

impl Writer {
    #[inline]
    pub(super) fn byte(&mut self, byte: u8) {
        self.0.push(byte);
    }

    #[inline]
    pub(super) fn number(&mut self, number: u64) {
        self.0.extend_from_slice(&number.to_le_bytes());
    }

    /// Writes what `contents` does, after its length.
    pub(super) fn block(&mut self, contents: impl FnOnce(&mut Self)) {
        self.number(0);
        let start = self.0.len();
        contents(self);
        let length = ((self.0.len() - start) as u64).to_le_bytes();
        self.0[start - length.len()..start].copy_from_slice(&length);
    }

    pub(super) fn text(&mut self, text: &str) {
        self.block(|out| out.0.extend_from_slice(text.as_bytes()));
    }

    #[inline]
    pub(super) fn key(&mut self, key: Option<Fingerprint>) {
        let Some(Fingerprint { hash, rest, width }) = key else { return self.byte(0) };
        self.byte(WIDTHS.iter().position(|&it| it == width).map_or(0, |nth| nth as u8 + 1));
        self.number(hash);
        if width != Width::Narrow {
            self.number(rest);
        }
    }
}

impl<'a> Reader<'a> {
    #[inline]
    pub(super) fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    #[inline]
    pub(super) fn number(&mut self) -> Option<u64> {
        let (number, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(u64::from_le_bytes(*number))
    }

    pub(super) fn block(&mut self) -> Option<&'a [u8]> {
        let length = usize::try_from(self.number()?).ok()?;
        self.0.split_off(..length)
    }

    pub(super) fn text(&mut self) -> Option<&'a str> {
        str::from_utf8(self.block()?).ok()
    }

    #[inline]
    pub(super) fn key(&mut self) -> Option<Option<Fingerprint>> {
        let Some(nth) = self.byte()?.checked_sub(1) else { return Some(None) };
        let (width, hash) = (*WIDTHS.get(usize::from(nth))?, self.number()?);
        let rest = match width {
            Width::Narrow => 0,
            Width::Digest => u32::try_from(self.number()?).ok()?.into(),
            Width::Wide => self.number()?,
        };
        Some(Some(Fingerprint { hash, rest, width }))
    }
}
