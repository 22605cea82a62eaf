//! One limiter with no keys.

use std::hint::black_box;
use std::sync::Arc;

use governor::RateLimiter;
use tickgate::Limiter;

use super::alone_and_together;
use super::peers::{GOVERNOR, Limit, RATE_NET, RATELIMIT, TICKGATE};
use crate::harness::{Contender, Expect, Work, called};

const SECTION: &str = "One limiter";
const TIMER: &str = "the timer alone";

pub fn works() -> Vec<Work> {
    let work = |name, limit, expect| {
        alone_and_together(move || Work::new(SECTION, name, move || contenders(limit, expect)))
    };
    let admit = work("Admit", Limit::OPEN, Expect::Admit).map(Work::with_latency);
    let refuse = work("Refuse", Limit::SHUT, Expect::Refuse);
    let mixed =
        work("Mixed, at 20 million a second", Limit::per_second(20_000_000, 1_000), Expect::Either);
    let wait = Work::new(SECTION, "Refuse, and read the wait", || {
        let ours = Limiter::new(Limit::SHUT.quota());
        let governor = RateLimiter::direct(Limit::SHUT.governor());
        assert!(ours.check().is_ok() && governor.check().is_ok());
        vec![
            Contender::new(TICKGATE, Expect::Refuse, ours, |limiter, _| {
                limiter.check().map_err(|denied| black_box(denied.retry_after())).is_ok()
            }),
            Contender::new(GOVERNOR, Expect::Refuse, governor, |limiter, _| {
                let now = || governor::clock::Clock::now(limiter.clock());
                limiter.check().map_err(|denied| black_box(denied.wait_time_from(now()))).is_ok()
            }),
        ]
    });
    let cold = Work::new(SECTION, "Admit, after 4 MiB of other work", after_other_work)
        .of_calls(500)
        .net_of(TIMER);
    admit.chain(refuse).chain(mixed).chain([wait, cold]).collect()
}

/// Each is behind one pointer, as in a server's shared state.
fn after_other_work() -> Vec<Contender> {
    fn cold<L: Sync + 'static>(
        name: &'static str,
        limiter: L,
        check: impl Fn(&L, &()) -> bool + Sync + 'static,
    ) -> Contender {
        Contender::per_thread(name, Expect::Admit, limiter, move |limiter, run| {
            run.measure_cold(4 << 20, |_| called(&check, limiter, &()));
        })
    }
    let governor = Arc::new(RateLimiter::direct(Limit::OPEN.governor()));
    vec![
        cold(TICKGATE, Limiter::new(Limit::OPEN.quota()), |limiter, ()| limiter.check().is_ok()),
        cold(GOVERNOR, governor, |limiter, ()| limiter.check().is_ok()),
        cold(TIMER, (), |(), ()| black_box(true)),
    ]
}

fn contenders(limit: Limit, expect: Expect) -> Vec<Contender> {
    vec![
        warmed(TICKGATE, expect, Limiter::new(limit.quota()), |limiter| limiter.check().is_ok()),
        warmed(GOVERNOR, expect, RateLimiter::direct(limit.governor()), |limiter| {
            limiter.check().is_ok()
        }),
        warmed(RATE_NET, expect, limit.rate_net().build_direct(), |limiter| {
            limiter.check().is_allow()
        }),
        warmed(RATELIMIT, expect, limit.ratelimit(), |limiter| limiter.try_wait().is_ok()),
    ]
}

/// A contender that has had its first request, which is all that `Limit::SHUT` admits.
pub fn warmed<L: Sync + 'static>(
    name: &'static str,
    expect: Expect,
    limiter: L,
    check: impl Fn(&L) -> bool + Sync + 'static,
) -> Contender {
    let contender = Contender::new(name, Expect::Either, limiter, move |limiter, _| {
        called(&|limiter, &()| check(limiter), limiter, &())
    });
    contender.cycles(1, 1);
    contender.expecting(expect)
}
