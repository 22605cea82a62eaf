//! The processor's counter, and the switch to the OS clock when it proves unsound.
//!
//! quanta trusts any counter that the processor calls invariant. Two more things are checked here:
//! the kernel's verdict at the start, and later that no core reads a time before one that another
//! core has already used.

use std::fs;
use std::sync::OnceLock;
use std::time::Instant;

use crate::raw;
use crate::sync::{Acquire, AtomicU64, Relaxed, Release};
use crate::time::{Nanos, nanos};

/// A limiter that is admitting tells the clock of a reading at least this often.
pub(crate) const MARK_EVERY: Nanos = 100_000_000;

/// How far an unfenced read can run ahead of a load before it: a few cache misses.
pub(super) const MAX_LAG: Nanos = 1_000;
/// How often the mark moves, and how far behind it a core must be to be called unsound.
const MARK_STEP: Nanos = 10_000_000;
/// Fraction bits of `scale`: good to one part in 10^11, for counters down to 1 kHz.
const SCALE_BITS: u32 = 40;
const CLOCK_SOURCES: &str = "/sys/devices/system/clocksource/clocksource0/available_clocksource";

#[repr(align(128))] // Read by every check, so it shares no cache line with anything that is written.
pub(super) struct Tsc {
    counter: quanta::Clock,
    /// Nanoseconds in a tick, or zero once the OS clock has taken over.
    scale: AtomicU64,
    /// A time that some core has read.
    mark: AtomicU64,
    os_origin: Instant,
    /// The time at `os_origin`, set so that the switch does not turn time back.
    os_offset: AtomicU64,
}

impl Tsc {
    pub(super) fn shared() -> &'static Self {
        static SHARED: OnceLock<Tsc> = OnceLock::new();
        SHARED.get_or_init(|| {
            let x86 = cfg!(target_arch = "x86_64");
            let rejected =
                x86 && fs::read_to_string(CLOCK_SOURCES).is_ok_and(|s| kernel_rejects(&s));
            Self::new(quanta::Clock::new(), !rejected)
        })
    }

    fn new(counter: quanta::Clock, trusted: bool) -> Self {
        // quanta reads the OS clock itself if the processor's counter is not invariant.
        let ticks = || raw::ticks().unwrap_or_else(|| counter.raw());
        let is_on_counter = [ticks(), counter.raw(), ticks()].is_sorted();
        let scale =
            if trusted && is_on_counter { counter.delta_as_nanos(0, 1 << SCALE_BITS) } else { 0 };
        Self {
            counter,
            scale: AtomicU64::new(scale),
            mark: AtomicU64::new(0),
            os_origin: Instant::now(),
            os_offset: AtomicU64::new(0),
        }
    }

    /// The scale with 64 fraction bits, or zero if a tick is a nanosecond or more.
    #[inline]
    pub(super) fn wide_scale(&self) -> u64 {
        self.scale().checked_mul(1 << (u64::BITS - SCALE_BITS)).unwrap_or(0)
    }

    /// Nanoseconds in a tick, for `scaled`; zero once the OS clock has taken over.
    #[inline]
    fn scale(&self) -> u64 {
        // Acquire: a zero comes with the `os_offset` written before it in `fresh`.
        self.scale.load(Acquire)
    }

    #[inline(always)]
    pub(super) fn now(&self) -> Nanos {
        let now = self.read();
        if self.is_behind(now) { self.fresh() } else { now }
    }

    #[inline(always)]
    fn read(&self) -> Nanos {
        match self.scale() {
            0 => self.os_now(),
            scale => scaled(raw::ticks().unwrap_or_else(|| self.counter.raw()), scale),
        }
    }

    #[cold]
    fn os_now(&self) -> Nanos {
        // Relaxed: ordered by `scale`.
        self.os_offset.load(Relaxed) + nanos(self.os_origin.elapsed())
    }

    pub(super) fn fresh(&self) -> Nanos {
        // Relaxed: the fence keeps the reading after it, so on a sound counter it is the later.
        let mark = self.mark.load(Relaxed);
        raw::finish_loads();
        let now = self.read();
        if now + MARK_STEP >= mark || !self.is_trusted() {
            return now;
        }
        // The leading core may have used times a little past the mark. Relaxed: published by
        // the Release store below, which pairs with the Acquire load in `scale`.
        let offset =
            (mark + MARK_STEP + MARK_EVERY).saturating_sub(nanos(self.os_origin.elapsed()));
        self.os_offset.fetch_max(offset, Relaxed);
        self.scale.store(0, Release);
        self.read()
    }

    #[inline(always)]
    pub(super) fn mark(&self, reading: Nanos) {
        // Relaxed: any time that was really read will do, even if a later one is overwritten.
        if reading > self.mark.load(Relaxed) + MARK_STEP {
            raw::cold();
            self.mark.store(reading, Relaxed);
        }
    }

    /// Whether `reading` is from a core that lags, or merely old. `fresh` tells which.
    #[inline]
    fn is_behind(&self, reading: Nanos) -> bool {
        // Relaxed: only a hint.
        reading + MARK_STEP < self.mark.load(Relaxed)
    }

    pub(super) fn is_trusted(&self) -> bool {
        self.scale() != 0
    }
}

/// The same as `scaled`, in one instruction, with a scale from `Tsc::wide_scale`.
#[inline(always)]
pub(super) fn scaled_widely(ticks: u64, wide_scale: u64) -> Nanos {
    ((u128::from(ticks) * u128::from(wide_scale)) >> u64::BITS) as Nanos
}

#[inline(always)]
fn scaled(ticks: u64, scale: u64) -> Nanos {
    ((u128::from(ticks) * u128::from(scale)) >> SCALE_BITS) as Nanos
}

/// Linux stops offering the TSC once it finds it unstable. Which source it prefers says nothing.
fn kernel_rejects(available: &str) -> bool {
    !available.split_whitespace().any(|source| source.starts_with("tsc"))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::{Clock, Source};
    use super::*;
    use crate::{CircuitBreaker, KeyedLimiter, Limiter, Quota};

    fn clock_on(counter: quanta::Clock, trusted: bool) -> Clock {
        Clock(Source::Tsc(Box::leak(Box::new(Tsc::new(counter, trusted)))).into())
    }

    #[test]
    fn the_kernel_rejects_only_a_counter_that_it_does_not_offer() {
        assert!(!kernel_rejects("kvm-clock tsc acpi_pm \n"));
        assert!(!kernel_rejects("xen tsc\n"));
        assert!(kernel_rejects("kvm-clock hpet acpi_pm \n"));
    }

    #[test]
    fn a_rejected_counter_is_never_read() {
        let (counter, ticks) = quanta::Clock::mock();
        let clock = clock_on(counter, false);
        let limiter = Limiter::builder(Quota::per_hour(1)).clock(clock.clone()).build();
        limiter.check().unwrap();
        ticks.increment(Duration::from_secs(7200));
        assert!(limiter.check().is_err());
        assert_eq!(format!("{clock:?}"), "Clock(os)");
    }

    #[test]
    fn a_core_that_is_behind_locks_nobody_out() {
        let (counter, ticks) = quanta::Clock::mock();
        let clock = clock_on(counter, true);
        let limiter = Limiter::builder(Quota::per_second(10)).clock(clock.clone()).build();
        ticks.increment(Duration::from_secs(100));
        limiter.check().unwrap();
        assert_eq!(format!("{clock:?}"), "Clock(tsc)");

        ticks.decrement(Duration::from_millis(1600));
        assert!(limiter.check_n(9).is_ok());
        assert_eq!(format!("{clock:?}"), "Clock(os)");
    }

    #[test]
    fn a_counter_that_is_reset_stops_neither_a_new_key_nor_a_breaker() {
        type Wait = Box<dyn Fn() -> Option<Duration>>;
        let reset_after_use = |prepare: &dyn Fn(&Clock) -> Wait| {
            let (counter, ticks) = quanta::Clock::mock();
            let clock = clock_on(counter, true);
            ticks.increment(Duration::from_secs(6_000));
            let wait = prepare(&clock);
            ticks.decrement(Duration::from_secs(5_999));
            assert!(wait().unwrap() <= Duration::from_millis(250));
            assert_eq!(format!("{clock:?}"), "Clock(os)");
        };
        reset_after_use(&|clock| {
            let users = KeyedLimiter::<u64>::builder(Quota::per_second(10)).clock(clock.clone());
            let users = users.build();
            Box::new(move || (0..).find_map(|_| users.check(7).err())?.retry_after())
        });
        reset_after_use(&|clock| {
            let breaker = CircuitBreaker::builder().open_for(Duration::from_millis(250));
            let breaker = breaker.min_calls(1).clock(clock.clone()).build();
            breaker.try_call().unwrap().failure();
            Box::new(move || {
                breaker.try_call().map_or_else(|open| open.retry_after(), |_| Some(Duration::ZERO))
            })
        });
    }

    #[test]
    fn debt_and_jitter_are_no_reason_to_distrust_the_counter() {
        let (counter, ticks) = quanta::Clock::mock();
        let clock = clock_on(counter, true);
        let limiter = Limiter::builder(Quota::per_second(10)).clock(clock.clone()).build();
        ticks.increment(Duration::from_secs(100));
        limiter.charge(1_000);
        ticks.decrement(Duration::from_millis(1));
        assert!(limiter.check().is_err());
        assert_eq!(format!("{clock:?}"), "Clock(tsc)");
    }
}
