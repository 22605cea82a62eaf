//! An algorithm and its quota, in numbers that Lua's doubles hold exactly.

use crate::algorithm::Kind;
use crate::algorithm::{Figures, Verdict};
use crate::time::{HORIZON, Nanos, saturate};
use crate::{Algorithm, ConfigError, Reason};

pub(super) const MICROSECOND: Nanos = 1_000;
/// A count, a burst and a cost can then be added up below 2^53.
const MAX_TOKENS: u64 = 1 << 51;

/// How tokens come back. The numbers are stored in Redis.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Supply {
    Continuous = 0,
    Stepped = 1,
    Log = 2,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Plan {
    pub(super) supply: Supply,
    pub(super) count: u64,
    pub(super) micros: u64,
    /// What the quota's count and period were divided by, to keep the script's products small.
    pub(super) divisor: u64,
    /// Zero or `u64::MAX` if there is nothing to ask Redis.
    pub(super) burst: u64,
}

impl Plan {
    pub(super) fn new(algorithm: Algorithm) -> Result<Self, ConfigError> {
        let quota = algorithm.quota;
        let (supply, burst) = match algorithm.kind {
            Kind::Unchosen | Kind::Bucket { level: None, stepped: false } => {
                (Supply::Continuous, quota.burst())
            }
            Kind::Bucket { level: None, stepped: true } => (Supply::Stepped, quota.burst()),
            Kind::FixedWindow { .. } => (Supply::Stepped, quota.count()),
            Kind::SlidingLog => (Supply::Log, quota.count()),
            Kind::Bucket { .. } => {
                return Err(ConfigError::new(
                    "a shared limit has no starting level, since its servers have no common start",
                ));
            }
            _ => {
                return Err(ConfigError::new(
                    "a shared limit must be GCRA, a token bucket, a fixed window or a sliding log",
                ));
            }
        };
        let (count, micros) = (quota.count(), quota.period_nanos().div_ceil(MICROSECOND));
        if quota.refuses_all() || quota.is_unlimited() {
            let burst = if quota.refuses_all() { 0 } else { u64::MAX };
            return Ok(Self { supply, count, micros, divisor: 1, burst });
        }
        let divisor = if supply == Supply::Continuous { gcd(count, micros) } else { 1 };
        let plan =
            Self { supply, count: count / divisor, micros: micros / divisor, divisor, burst };
        let needs = if !quota.period_nanos().is_multiple_of(MICROSECOND) {
            "a period of whole microseconds"
        } else if count.max(burst) > MAX_TOKENS {
            "a count and a burst of at most 2^51"
        } else if plan.time_for(burst) > HORIZON {
            "a burst that refills within 16 years"
        } else {
            return Ok(plan);
        };
        Err(ConfigError::new(format!("a shared limit needs {needs}, found `{quota}`")))
    }

    /// The answer, if it does not depend on what was spent.
    #[inline]
    pub(super) fn foregone(self, cost: u64) -> Option<Verdict> {
        match self.burst {
            u64::MAX => Some(Verdict::UNLIMITED),
            burst if cost > burst => Some(Verdict::refused(Reason::CostTooLarge, burst, None)),
            0 => Some(Verdict::of(self.untouched(), None)),
            _ => None,
        }
    }

    pub(super) fn untouched(self) -> Figures {
        let limit = self.burst;
        Figures { limit, remaining: limit, reset_after: 0, retry_after: None }
    }

    /// How long the mean rate takes to give `tokens`, up to a microsecond more.
    pub(super) fn time_for(self, tokens: u64) -> Nanos {
        let micros = (u128::from(tokens) * u128::from(self.micros)).div_ceil(self.count.into());
        saturate(micros).saturating_mul(MICROSECOND)
    }

    /// What the mean rate gives in `span`.
    pub(super) fn tokens_in(self, span: Nanos) -> u64 {
        saturate(u128::from(span / MICROSECOND) * u128::from(self.count) / u128::from(self.micros))
    }
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
