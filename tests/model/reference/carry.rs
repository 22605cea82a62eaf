//! What a change of quota does to an account: no amnesty, and no trap.

use super::account::{Account, Parts, State, TOKEN, Windows, div_ceil, least};
use crate::verbs::{Kind, Nanos, Store, UNLIMITED};

impl Account {
    /// What was spent stays spent, up to the new burst. Debt keeps its time under a slower quota, and
    /// its tokens under a faster one.
    pub fn carry(&self, new: &Self, now: Nanos) -> Parts {
        let spent = self.spent(self.reckoned(now));
        if spent == 0 || new.burst == UNLIMITED {
            return 0;
        }
        let rounding = self.precision() * self.rate();
        let spent =
            spent + self.lean.pick(-rounding, if spent % TOKEN == 0 { 0 } else { rounding });
        spent.clamp(0, self.room_in(new, now))
    }

    /// Whether `new` holds less than this one. By no more than rounding, it is so if strict.
    pub fn is_cut_in(&self, new: &Self, now: Nanos) -> bool {
        let rounding = |account: &Self| 2 * account.precision() * account.rate();
        new.state == State::Uncounted
            || new.spent(now) + self.lean.pick(rounding(self) + rounding(new), 0) < self.spent(now)
    }

    /// This account or an `earlier` one, whichever has spent more under this setting. Only an
    /// earlier one that had this setting brings its warmth.
    pub fn merged(self, earlier: &Self, now: Nanos) -> Self {
        let other = earlier.carried_into(Self::new(self.setting, self.lean), now);
        let warmth_of = |account: &Self| match account.state {
            State::Bucket { warmth, .. } => warmth,
            _ => 0.0,
        };
        let warmer =
            warmth_of(&self).max(if earlier.is_like(&self) { warmth_of(&other) } else { 0.0 });
        let weight = |account: &Self| (account.spent(now), account.reset_after(now));
        let mut most = if weight(&other) > weight(&self) { other } else { self };
        if let State::Bucket { warmth, .. } = &mut most.state {
            *warmth = warmer;
        }
        most
    }

    /// The new burst, and what the new rate gives for as long as this account is in debt.
    fn room_in(&self, new: &Self, now: Nanos) -> Parts {
        let in_debt = self.time_in_debt(now);
        new.burst * TOKEN
            + match new.is_continuous() || new.kind == Kind::SlidingLog {
                true => new.rate() * in_debt,
                false => new.count * div_ceil(in_debt, new.period) * TOKEN,
            }
    }

    fn time_in_debt(&self, now: Nanos) -> Nanos {
        let time = match self.state {
            State::Permits(_) => 0,
            State::Windows(windows) => (windows.open * self.period - now).max(0),
            _ => {
                let from = self.reckoned(now);
                let end = least(from, |at| self.spent(at) <= self.burst * TOKEN);
                if end > from { (end - now + self.error(self.told_at, end)).max(0) } else { 0 }
            }
        };
        (time + time.signum() * self.lean.pick(-1, 1) * self.precision()).max(0)
    }

    /// The empty account `new`, with this one's spending carried into it.
    pub fn carried_into(&self, mut new: Self, now: Nanos) -> Self {
        new.told_at = if self.is_like(&new) { self.told_at } else { now };
        if let State::Permits(_) = self.state {
            return Self { state: self.state.clone(), ..new };
        }
        if self.is_like(&new)
            && (matches!(self.state, State::Windows(_)) || self.calendar.is_some())
        {
            return Self { state: self.state.clone(), ..new };
        }
        let carry = self.carry(&new, now);
        let tokens = div_ceil(carry, TOKEN);
        new.state = match (&self.state, &new.state) {
            (_, State::Bucket { .. }) => {
                let is_exact = carry % TOKEN == 0 && !matches!(new.kind, Kind::WarmUp { .. });
                let rounding =
                    if is_exact { 0 } else { self.lean.pick(-1, 1) * new.precision() * new.rate() };
                let spent = if new.is_continuous() {
                    carry + rounding * carry.signum()
                } else {
                    tokens * TOKEN
                };
                State::Bucket {
                    paid_at: new.issued(now) + spent,
                    warmth: self.warmth(now) + new.warmth_error(),
                }
            }
            (_, State::Windows(_)) => self.carried_into_windows(&new, tokens, now),
            (State::Log(times), State::Log(_)) => State::Log(self.live(times, now).to_vec()),
            (_, State::Log(_)) if tokens > new.count => {
                let paid_at = now + div_ceil(carry - new.count * TOKEN, new.rate());
                State::Log(vec![paid_at; new.count as usize])
            }
            (_, State::Log(_)) => State::Log(vec![now; tokens as usize]),
            _ => State::Uncounted,
        };
        new
    }

    fn carried_into_windows(&self, new: &Self, tokens: i128, now: Nanos) -> State {
        let open = now / new.period;
        let previous = match self.state {
            _ if tokens > new.count => return new.filled(now, tokens),
            State::Windows(old) if self.period == new.period && old.open <= open => {
                self.rolled(old, now).previous
            }
            // As much as fits goes into the previous count.
            _ => tokens * new.period / (new.period - now % new.period),
        }
        .min(new.count);
        State::Windows(Windows { open, previous, current: tokens - new.weight(previous, now) })
    }

    /// A save rounds what a bucket has spent, unless it is whole, and ends a warm-up's idle gap.
    pub fn save(&mut self, now: Nanos) {
        let (spent, warmth) = (self.spent(now), self.warmth(now));
        let rounding = self.lean.pick(-1, 1) * self.precision() * self.rate();
        if let State::Bucket { .. } = self.state {
            let paid_at = self.issued(now) + spent + if spent % TOKEN == 0 { 0 } else { rounding };
            self.state = State::Bucket { paid_at, warmth };
        }
    }

    /// Leaves at most one burst of debt.
    pub fn cut_debt(&mut self, now: Nanos) {
        let is_deep = self.time_in_debt(now) > self.period;
        let excess = self.spent(now) - 2 * self.burst.min(u32::MAX.into()) * TOKEN;
        let rounding = match self.lean.store {
            Store::Memory => self.lean.pick(-1, 1) * self.precision() * self.rate(),
            // It forgives whole tokens.
            Store::Redis => {
                self.lean.pick(-TOKEN, 0) * i128::from(self.is_continuous() && excess > 0)
            }
        };
        match &mut self.state {
            State::Log(times) if is_deep => *times = vec![now; self.count as usize],
            State::Windows(_) if excess > 0 => self.state = self.filled(now, 2 * self.burst),
            State::Bucket { paid_at, .. } if excess > -rounding.abs() => {
                *paid_at += rounding - excess
            }
            _ => {}
        }
    }
}
