//! The rule in force, kept in atomics so that it can change while checks go on.
//!
//! A reader loads the version, then the word and the rule, and then the version again: a seqlock.
//! Each word is stored XORed with its version's tag, so a CAS that was worked out under an earlier
//! rule fails once the word has been converted.

use crate::algorithm::{Algorithm, Bucket, MAX_WORD, Pack, Packed, Params, Steady, Word};
use crate::clock::Clock;
use crate::raw::cold;
use crate::sync::{Acquire, AtomicU64, Mutex, MutexGuard, Relaxed, Release, fence, lock, try_lock};
use crate::time::Nanos;

/// The top bit of a stored value, which no word uses: the key has an entry among the blocks.
pub(super) const BLOCKED: u64 = !MAX_WORD;

/// Names a rule, and says which paths may use it. From the lowest byte up it holds a bucket's
/// fraction and shift, the flags, and a serial number.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Version(u64);

impl Version {
    /// The rule is no `Bucket`, or is one that admits nothing.
    const OTHER_RULE: u8 = 1;
    /// The clock is not the TSC, or decisions are counted.
    pub(super) const OUT_OF_LINE: u8 = 2;
    /// Only the general path knows what to do after an op.
    pub(super) const GENERAL: u8 = 4;
    /// Some shards still hold words of the rule before.
    pub(super) const CONVERTING: u8 = 8;
    /// The rule is being overwritten.
    const WRITING: u8 = 16;
    /// Some tokens may be in stripes, so the word alone cannot refuse.
    pub(super) const STRIPED: u8 = 32;
    /// Beside the shift: the rule follows the wall clock.
    const FOLLOWS_WALL: u64 = 1 << 15;
    /// Where the flags start.
    const FLAGS: u32 = 16;

    fn new(serial: u64, params: &Params, flags: u8) -> Self {
        let bucket = <Bucket>::unpack(params.rule).filter(|bucket| bucket.fits_gate(1));
        let (shift, fraction) = bucket.map_or((0, 0), |bucket| bucket.shift_and_fraction());
        let flags = flags & !Self::OTHER_RULE | if bucket.is_none() { Self::OTHER_RULE } else { 0 };
        let wall = if params.wall_offset.is_some() { Self::FOLLOWS_WALL } else { 0 };
        // Spread out, so that no two tags differ by as little as two words are likely to.
        let serial = (serial + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15 << 24) & MAX_WORD;
        Self(serial | wall | u64::from_le_bytes([fraction, shift, flags, 0, 0, 0, 0, 0]))
    }

    #[inline(always)]
    fn flags(self) -> u8 {
        (self.0 >> Self::FLAGS) as u8
    }

    #[inline(always)]
    pub(super) fn has(self, flags: u8) -> bool {
        self.flags() & flags != 0
    }

    #[inline(always)]
    pub(super) fn follows_wall(self) -> bool {
        self.0 & Self::FOLLOWS_WALL != 0
    }

    /// The flags that another tier of the same limiter starts with.
    pub(super) fn kept_flags(self) -> u8 {
        self.flags() & (Self::OUT_OF_LINE | Self::GENERAL)
    }

    /// What the words of this version are XORed with.
    #[inline(always)]
    pub(super) fn tag(self) -> u64 {
        self.0 & !(0xff << Self::FLAGS)
    }

    /// The word in a stored value, without the mark of a block.
    #[inline(always)]
    pub(super) fn word(self, value: u64) -> Word {
        (value ^ self.tag()) & MAX_WORD
    }
}

/// The first integer of a packed rule.
#[derive(Clone, Copy)]
pub(crate) struct RuleType(u64);

impl RuleType {
    #[inline(always)]
    pub(crate) fn is<R: Pack>(self) -> bool {
        R::unpack([self.0, 0, 0, 0, 0, 0, 0]).is_some()
    }
}

/// All that a check on a bucket reads is in the 64 bytes from `word` on.
#[repr(C)]
pub(super) struct VersionedParams {
    /// Its lock is held to write `parts`. It is a cache line long, so it also keeps the rest apart
    /// from the reference counts of an `Arc`.
    setting: Mutex<Algorithm>,
    /// A direct limiter's budget or an override's. In a tier, what each new key starts from.
    pub(super) word: AtomicU64,
    version: AtomicU64,
    /// After this reading, an admission takes the general path, which does the upkeep.
    /// Relaxed throughout: a time that publishes nothing else.
    renew_at: AtomicU64,
    pub(super) tsc_scale: u64,
    /// The packed rule without its first integer; then that, the count, the period and the wall offset.
    parts: [AtomicU64; 10],
}

fn parts_of(params: &Params) -> [u64; 10] {
    let [head, a, b, c, d, e, f] = params.rule;
    let wall_offset = params.wall_offset.unwrap_or(0).cast_unsigned();
    [a, b, c, d, e, f, head, params.count, params.period, wall_offset]
}

impl VersionedParams {
    /// Its word is yet to be stored. No two versions that can meet one key may share a `serial`.
    pub(super) fn new(
        setting: Algorithm,
        params: &Params,
        (serial, flags): (u64, u8),
        clock: &Clock,
        now: Nanos,
    ) -> Self {
        let tsc_scale = clock.tsc_scale();
        let flags = flags | if tsc_scale == 0 { Version::OUT_OF_LINE } else { 0 };
        Self {
            word: AtomicU64::new(0),
            version: AtomicU64::new(Version::new(serial, params, flags).0),
            renew_at: AtomicU64::new(now),
            tsc_scale,
            parts: parts_of(params).map(AtomicU64::new),
            setting: Mutex::new(setting),
        }
    }

    #[inline(always)]
    pub(super) fn version(&self) -> Version {
        // Acquire: pairs with the Release in `publish` and `set_flags`, and shows the rule and words.
        Version(self.version.load(Acquire))
    }

    /// The version, if it has no flags but some of `allowed`.
    #[inline(always)]
    pub(super) fn version_with_only(&self, allowed: u8) -> Option<Version> {
        let version = self.version();
        if version.has(!allowed) {
            cold();
            return None;
        }
        Some(version)
    }

    /// The version, if a quick path for any rule may use it.
    #[inline(always)]
    pub(super) fn quick_version(&self) -> Option<Version> {
        self.version_with_only(Version::OTHER_RULE | Version::OUT_OF_LINE)
    }

    /// If so, the rule and words that were read since `version` are whole, and of that version.
    #[inline(always)]
    pub(super) fn is_current(&self, version: Version) -> bool {
        // Acquire fence: pairs with the Release fence in `publish`. Relaxed after it.
        fence(Acquire);
        self.version.load(Relaxed) == version.0
    }

    /// As much of a bucket as lies beside the word, and its supply, if it began by `now`.
    /// `is_current` must vouch for them.
    #[inline(always)]
    pub(super) fn hot_bucket(&self, version: Version, now: Nanos) -> Option<(Bucket, u64)> {
        let origin = self.part(0);
        if now.wrapping_sub(origin).cast_signed() < 0 {
            cold();
            return None;
        }
        let [fraction, shift, ..] = version.0.to_le_bytes();
        let supply = Steady { origin, multiplier: self.part(1), shift, step: self.part(2) };
        let supplied = supply.after(now.wrapping_sub(origin));
        Some((Bucket::from_hot_parts(supply, fraction, self.part(3)), supplied))
    }

    /// Whether the rule seems to be an `R`.
    #[inline(always)]
    pub(super) fn is<R: Pack>(&self) -> bool {
        self.rule_type().is::<R>()
    }

    #[inline(always)]
    pub(super) fn rule_type(&self) -> RuleType {
        RuleType(self.part(6))
    }

    /// `is_current` must vouch for it.
    #[inline(always)]
    pub(super) fn packed(&self) -> Packed {
        let part = |nth| self.part(nth);
        [part(6), part(0), part(1), part(2), part(3), part(4), part(5)]
    }

    /// The parameters in force. It waits while they are being overwritten.
    #[inline(always)]
    pub(super) fn read(&self) -> (Params, Version) {
        loop {
            let version = self.version();
            if version.has(Version::WRITING) {
                drop(self.lock());
                continue;
            }
            let (rule, count, period) = (self.packed(), self.part(7), self.part(8));
            let wall_offset = version.follows_wall().then(|| self.part(9).cast_signed());
            if self.is_current(version) {
                return (Params { rule, count, period, wall_offset }, version);
            }
        }
    }

    /// The setting, and the right to write.
    pub(super) fn lock(&self) -> MutexGuard<'_, Algorithm> {
        lock(&self.setting)
    }

    pub(super) fn try_lock(&self) -> Option<MutexGuard<'_, Algorithm>> {
        try_lock(&self.setting)
    }

    /// Puts a rule in force. `convert` gets the new version, and must bring `word` over to it.
    pub(super) fn publish(
        &self,
        _locked: &MutexGuard<'_, Algorithm>,
        params: &Params,
        (serial, flags): (u64, u8),
        convert: impl FnOnce(Version),
    ) {
        let old =
            Version(self.version.fetch_or(u64::from(Version::WRITING) << Version::FLAGS, Relaxed));
        // Release fence: a reader that sees any write below sees the flag, past its own fence.
        fence(Release);
        let version = Version::new(serial, params, old.flags() | flags);
        self.store(params);
        convert(version);
        self.version.store(version.0, Release);
    }

    /// Changes the rule with no new version. That is safe only if it reads the same words, and
    /// differs in just one integer.
    pub(super) fn adjust(&self, _locked: &MutexGuard<'_, Algorithm>, params: &Params) {
        self.store(params);
    }

    pub(super) fn set_flags(&self, _locked: &MutexGuard<'_, Algorithm>, flags: u8, is_on: bool) {
        // Relaxed: the lock orders the writers. Release: publishes the words that were converted.
        let (old, flags) = (self.version.load(Relaxed), u64::from(flags) << Version::FLAGS);
        self.version.store(if is_on { old | flags } else { old & !flags }, Release);
    }

    #[inline(always)]
    pub(super) fn renew_at(&self) -> Nanos {
        self.renew_at.load(Relaxed)
    }

    pub(super) fn set_renew_at(&self, reading: Nanos) {
        self.renew_at.store(reading, Relaxed);
    }

    fn store(&self, params: &Params) {
        for (place, part) in self.parts.iter().zip(parts_of(params)) {
            // Relaxed: ordered by the version, or else whole by itself. Each store doubles the
            // torn readings that a model must try, so one that changes nothing is left out.
            if place.load(Relaxed) != part {
                place.store(part, Relaxed);
            }
        }
    }

    #[inline(always)]
    fn part(&self, nth: usize) -> u64 {
        // Relaxed: `is_current` vouches for it afterwards.
        self.parts[nth].load(Relaxed)
    }
}

#[cfg(all(test, target_os = "linux", target_pointer_width = "64"))]
mod tests {
    /// Only speed depends on it, and the size of a lock differs between systems.
    #[test]
    fn the_word_starts_the_second_cache_line() {
        assert_eq!(std::mem::offset_of!(super::VersionedParams, word), 64);
    }
}
