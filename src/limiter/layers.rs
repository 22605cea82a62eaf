//! Several limits checked as one: look at all of them, and only then charge.
//!
//! Between the look and the charge another thread can take the last token of one limit. The charges
//! already made are then taken back, each only if nothing was charged to that budget since. So a
//! race never admits too many; at worst a refused request stays charged to some limit. Keyed limits
//! are charged first, since a direct one is the busiest and the least likely to be taken back.

use super::admitted::{Admitted, Summary};
use super::answers::Denied;
use super::ask::Ask;
use super::budget_ref::BudgetRef;
use crate::algorithm::{Op, Outcome, Verdict};
use crate::budget::{Admission, BucketWord, Miss};
use crate::time::Nanos;

/// The asks of one request: an array, which allocates nothing, or a `Vec`.
pub trait Asks<'a, const N: usize>: AsMut<[Ask<'a>]> {}

impl<'a, const N: usize> Asks<'a, N> for [Ask<'a>; N] {}

impl<'a> Asks<'a, 1> for Vec<Ask<'a>> {}

/// Admits a request only if every limit does, and charges none of them if one refuses.
///
/// The limits can differ in key type, algorithm and cost. An array allocates nothing. A refusal is
/// that of the limit with the longest wait, and gives its [name](Denied::name). If a race takes a
/// limit's last token after all were looked at, the request is refused, and may stay charged to a
/// limit that was charged again meanwhile.
///
/// ```
/// use tickgate::{KeyedLimiter, Limiter, Quota, check_all};
///
/// let everyone = Limiter::new(Quota::per_hour(10));
/// let users = KeyedLimiter::<String>::builder(Quota::per_hour(1)).name("per_user").build();
///
/// assert!(check_all([users.ask("alice", 1), everyone.ask(1)]).is_ok());
/// let denied = check_all([users.ask("alice", 1), everyone.ask(1)]).unwrap_err();
/// assert_eq!(denied.name(), Some("per_user"));
/// assert_eq!(everyone.peek().remaining(), 9);
/// ```
///
/// # Errors
///
/// If any limit refuses.
#[inline(always)]
pub fn check_all<'a, const N: usize>(mut asks: impl Asks<'a, N>) -> Result<Admitted<N>, Denied> {
    match admit_quickly::<true>(asks.as_mut()) {
        Some(summary) => Ok(Admitted::new(report(asks.as_mut(), Ok(summary))?, &[])),
        None => check_slowly(asks),
    }
}

#[inline(never)]
fn check_slowly<'a, const N: usize>(mut asks: impl Asks<'a, N>) -> Result<Admitted<N>, Denied> {
    let asks = asks.as_mut();
    let decided = decide(asks, 0);
    report(asks, decided).map(|summary| Admitted::new(summary, asks))
}

/// The refusal with the longer wait. One that names no time is the longest.
#[cold]
pub(crate) fn longer(first: Option<Verdict>, second: Verdict) -> Verdict {
    let wait = |verdict: &Verdict| verdict.retry_after().unwrap_or(Nanos::MAX);
    first.filter(|first| wait(first) >= wait(&second)).unwrap_or(second)
}

/// Decides with no wait. A limit in shadow mode keeps its accounts as if the
/// request waited up to `shadow_wait`.
#[inline(never)]
pub(crate) fn decide(asks: &mut [Ask<'_>], shadow_wait: Nanos) -> Result<Summary, Verdict> {
    admit_quickly::<false>(asks).map_or_else(|| decide_slowly(asks, shadow_wait), Ok)
}

/// The most limits that share one clock reading.
const QUICK: usize = 4;

/// Repeats `body` for each ask. The compiler finds such loops too large to unroll, and then cannot
/// tell which asks have keys.
macro_rules! unrolled {
    ($nth:ident in $asks:ident $body:block) => {
        unrolled!($nth in $asks $body 0 1 2 3)
    };
    ($nth:ident in $asks:ident $body:block $($index:literal)*) => {$(
        if $index < $asks.len() {
            let $nth: usize = $index;
            $body
        }
    )*};
}

/// Admits the request if every limit is a bucket on one clock that has room.
/// If a race stops it halfway, the asks hold receipts for what it charged. The copy that is
/// `INLINE` in the caller leaves out keys that are new or far from home.
#[inline(always)]
fn admit_quickly<const INLINE: bool>(asks: &mut [Ask<'_>]) -> Option<Summary> {
    let clock = asks.first().filter(|_| asks.len() <= QUICK)?.budget.inner.budgets.clock();
    let mut loaded: [Option<BucketWord<'_>>; QUICK] = [None; QUICK];
    let mut is_new = [false; QUICK];
    unrolled!(nth in asks {
        let (ask, budgets) = (&asks[nth], &asks[nth].budget.inner.budgets);
        let is_plain = !ask.is_shadow() && !ask.is_estimate && !ask.receipt.changed();
        if !is_plain || (nth > 0 && !budgets.clock().is_same(clock)) {
            return None;
        }
        loaded[nth] = Some(match budgets.load_bucket::<INLINE>(ask.budget.key) {
            Ok(loaded) => loaded,
            Err(Miss::Key) if !INLINE => {
                is_new[nth] = true;
                budgets.load_first_word()?
            }
            Err(_) => return None,
        });
    });
    let now = clock.now();
    let mut admissions: [Option<Admission<'_>>; QUICK] = [None; QUICK];
    unrolled!(nth in asks { admissions[nth] = Some(loaded[nth]?.admission(asks[nth].cost, now)?) });
    let mut summary = Summary::EMPTY;
    macro_rules! charge {
        ($nth:ident) => {{
            let (BudgetRef { inner, key }, cost) = (asks[$nth].budget, asks[$nth].cost);
            if key.is_none() && inner.budgets.is_striped() {
                summary = charge_striped(&mut asks[$nth], summary)?;
            } else {
                let admission = admissions[$nth]?;
                let outcome = match key.filter(|_| is_new[$nth]) {
                    Some(key) => inner.budgets.charge_new_key(key, cost)?,
                    None => admission.charge()?,
                };
                summary.add_enforced(asks[$nth].record(&outcome), admission.remaining, cost);
            }
        }};
    }
    unrolled!(nth in asks { if asks[nth].budget.key.is_some() { charge!(nth) } });
    unrolled!(nth in asks { if asks[nth].budget.key.is_none() { charge!(nth) } });
    Some(summary)
}

#[inline(always)]
fn charge_striped(ask: &mut Ask<'_>, mut summary: Summary) -> Option<Summary> {
    let budgets = &ask.budget.inner.budgets;
    let outcome = match budgets.spend_from_stripe(ask.cost) {
        Some(outcome) => outcome,
        None => Some(budgets.check_past_stripe(ask.cost)).filter(Outcome::changed)?,
    };
    summary.add(ask.record(&outcome), ask.cost, false);
    Some(summary)
}

/// The refusal with the longest wait, among the enforced limits that are yet to be charged.
pub(crate) fn look(asks: &mut [Ask<'_>]) -> Option<Verdict> {
    let mut refusal = None;
    for ask in asks.iter_mut().filter(|ask| !ask.is_shadow() && !ask.receipt.changed()) {
        let outcome = ask.budget.run_or_reclaim(Op::look(ask.cost));
        if outcome.verdict.refusal.is_some() {
            refusal = Some(longer(refusal, ask.record(&outcome)));
        }
    }
    refusal
}

/// Decides for any limits. Asks that hold a receipt have been charged already.
#[inline(never)]
fn decide_slowly(asks: &mut [Ask<'_>], shadow_wait: Nanos) -> Result<Summary, Verdict> {
    let mut refusal = look(asks);
    let mut summary = Summary::EMPTY;
    for keyed in [true, false] {
        for ask in asks.iter_mut().filter(|ask| ask.budget.key.is_some() == keyed) {
            if refusal.is_some() {
                break;
            }
            let is_shadow = ask.is_shadow();
            let max_wait = if is_shadow { shadow_wait.min(ask.max_wait) } else { 0 };
            let cost = if ask.receipt.changed() { 0 } else { ask.cost };
            let verdict = ask.record(&ask.budget.run_soon(Op::Take { cost, max_wait }));
            summary.add(verdict, ask.cost, is_shadow);
            refusal = Some(verdict).filter(|_| ask.refused && !is_shadow);
        }
    }
    refusal.map_or(Ok(summary), |refusal| {
        take_back(asks);
        Err(refusal)
    })
}

/// Undoes the charges of a request that will not go, the last first.
#[inline(always)]
pub(crate) fn take_back(asks: &mut [Ask<'_>]) {
    for ask in asks.iter_mut().rev() {
        ask.budget.take_back(std::mem::take(&mut ask.receipt));
    }
}

/// Counts the decision against each limit that had a part in it.
#[inline(always)]
pub(crate) fn report(
    asks: &[Ask<'_>],
    decided: Result<Summary, Verdict>,
) -> Result<Summary, Denied> {
    for ask in asks.iter().filter(|ask| ask.cost > 0 && (ask.refused || decided.is_ok())) {
        ask.budget.inner.reporting.count(ask.refused.then_some(ask.reason));
    }
    decided.map_err(Denied)
}
