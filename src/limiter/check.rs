//! The way from `check` to a decision: inline if it can be, else one call to the quick path for the
//! rule in force, else the general path.

use super::answers::{Allowed, Denied};
use super::inner::LimiterInner;
#[cfg(feature = "calendar")]
use crate::algorithm::CalendarWindow;
use crate::algorithm::{LogRule, Op, Outcome, Ramp, Reason, Rule, TwoWindows, Verdict};
use crate::budget::Miss;
use crate::key::{Fingerprint, Width};
use crate::raw::cold;

type Answer = Result<Allowed, Denied>;

/// The functions below have a copy for each `SHAPE` of key: its `Width`, or this for no key. The key
/// then travels in registers, and its width is a constant. The hash goes in a late argument, whose
/// register the inline path's multiplies leave alone.
const DIRECT: usize = Width::ALL.len();

impl LimiterInner {
    #[inline(always)]
    pub(crate) fn check(&self, key: Option<Fingerprint>, cost: u64) -> Answer {
        if let Some(outcome) = self.budgets.check_inline(key, cost) {
            return self.reporting.answer_uncounted(outcome.verdict);
        }
        cold();
        if key.is_none()
            && let Some(outcome) = self.budgets.check_without_tsc(cost)
        {
            return self.reporting.answer(outcome.verdict);
        }
        self.check_out_of_line(key, cost)
    }

    #[inline(always)]
    pub(crate) fn check_out_of_line(&self, key: Option<Fingerprint>, cost: u64) -> Answer {
        let Some(Fingerprint { hash, rest, width }) = key else {
            return choose_path::<DIRECT>(self, cost, 0, 0);
        };
        match width {
            Width::Narrow => choose_path::<{ Width::Narrow as usize }>(self, cost, 0, hash),
            Width::Digest => choose_path::<{ Width::Digest as usize }>(self, cost, rest, hash),
            Width::Wide => choose_path::<{ Width::Wide as usize }>(self, cost, rest, hash),
        }
    }

    /// The verdict as the caller is to see it. A cost of zero only looks, and is not counted.
    #[inline(always)]
    pub(crate) fn answer(&self, verdict: Verdict, cost: u64) -> Answer {
        let reporting = &self.reporting;
        if cost == 0 { Ok(Allowed(reporting.named(verdict))) } else { reporting.answer(verdict) }
    }

    #[cold]
    pub(crate) fn needs_permit(&self, key: Option<Fingerprint>) -> Outcome {
        let limit = self.budgets.run(key, Op::look(0)).verdict.limit();
        Outcome::untouched(Verdict::refused(Reason::NeedsPermit, limit, None), 0)
    }
}

#[inline(always)]
fn key_of<const SHAPE: usize>(hash: u64, rest: u64) -> Option<Fingerprint> {
    Some(Fingerprint { hash, rest, width: *Width::ALL.get(SHAPE)? })
}

/// Jumps to a quick path. Each is a function of its own, which saves only the registers that it needs.
#[inline(never)]
fn choose_path<const SHAPE: usize>(
    inner: &LimiterInner,
    cost: u64,
    rest: u64,
    hash: u64,
) -> Answer {
    let rule = inner.budgets.rule_type(SHAPE != DIRECT);
    if rule.is::<TwoWindows>() {
        return check_word::<TwoWindows, SHAPE>(inner, cost, rest, hash);
    } else if rule.is::<Ramp>() {
        return check_word::<Ramp, SHAPE>(inner, cost, rest, hash);
    } else if rule.is::<LogRule>() {
        return check_log::<SHAPE>(inner, cost, rest, hash);
    } else if SHAPE == DIRECT && inner.budgets.is_striped() {
        return check_striped(inner, cost);
    }
    #[cfg(feature = "calendar")]
    if rule.is::<CalendarWindow>() {
        return check_word::<CalendarWindow, SHAPE>(inner, cost, rest, hash);
    }
    check_bucket::<SHAPE>(inner, cost, rest, hash)
}

/// Declares a function that tries one quick path, and then the slower ones.
macro_rules! quick_path {
    ($name:ident<$($rule:ident)?>($budgets:ident, $key:ident, $cost:ident) => $try:expr) => {
        #[inline(never)]
        fn $name<$($rule: Rule,)? const SHAPE: usize>(
            inner: &LimiterInner,
            $cost: u64, rest: u64, hash: u64,
        ) -> Answer {
            let ($budgets, $key) = (&inner.budgets, key_of::<SHAPE>(hash, rest));
            match if $cost == 0 { Err(Miss::Other) } else { $try } {
                Ok(outcome) => inner.reporting.answer(outcome.verdict),
                Err(Miss::Key) => check_untracked::<SHAPE>(inner, $cost, rest, hash),
                Err(Miss::Other) => check_generally::<SHAPE>(inner, $cost, rest, hash),
            }
        }
    };
}

quick_path!(check_bucket<>(budgets, key, cost) => budgets.check_bucket(key, cost));
quick_path!(check_word<R>(budgets, key, cost) => budgets.try_run::<R>(key, Op::check(cost)));
quick_path!(check_log<>(budgets, key, cost) => budgets.try_log(key, cost));

#[inline(never)]
fn check_untracked<const SHAPE: usize>(
    inner: &LimiterInner,
    cost: u64,
    rest: u64,
    hash: u64,
) -> Answer {
    if let Some(key) = key_of::<SHAPE>(hash, rest)
        && let Some(outcome) = inner.budgets.check_untracked(key, cost)
    {
        return inner.reporting.answer(outcome.verdict);
    }
    check_generally::<SHAPE>(inner, cost, rest, hash)
}

#[inline(never)]
fn check_striped(inner: &LimiterInner, cost: u64) -> Answer {
    let budgets = &inner.budgets;
    let outcome =
        budgets.spend_from_stripe(cost).unwrap_or_else(|| budgets.check_past_stripe(cost));
    inner.answer(outcome.verdict, cost)
}

#[inline(never)]
fn check_generally<const SHAPE: usize>(
    inner: &LimiterInner,
    cost: u64,
    rest: u64,
    hash: u64,
) -> Answer {
    let op = if cost == 0 { Op::look(0) } else { Op::check(cost) };
    let key = key_of::<SHAPE>(hash, rest);
    let is_rate = !inner.budgets.gives_permits() || cost == 0;
    let outcome = if is_rate { inner.budgets.run(key, op) } else { inner.needs_permit(key) };
    inner.answer(outcome.verdict, cost)
}
