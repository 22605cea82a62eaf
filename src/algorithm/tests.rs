//! What storage relies on in every rule, and no answer of a limiter shows.

use std::time::Duration;

use super::any::AnyRule;
use super::rule::WORD_BITS;
use super::*;
use crate::Quota;
use crate::time::Nanos;

const SECOND: Nanos = 1_000_000_000;
const NOW: Nanos = 100 * SECOND;
const QUOTA: Quota = Quota::per_second(10);

fn rule(algorithm: impl Into<Algorithm>) -> AnyRule {
    let packed = algorithm.into().params(0, 0).unwrap().rule;
    AnyRule::unpack(packed).unwrap()
}

fn rates() -> [AnyRule; 5] {
    [
        rule(Gcra::new(QUOTA)),
        rule(FixedWindow::new(QUOTA)),
        rule(SlidingWindow::new(QUOTA)),
        rule(LeakyBucket::new(QUOTA)),
        rule(WarmUp::new(QUOTA, Duration::ZERO)),
    ]
}

fn rules() -> impl Iterator<Item = AnyRule> {
    rates().into_iter().chain([rule(Concurrency::new(10))])
}

#[test]
fn a_word_holds_what_was_spent() {
    for rule in rules() {
        for cost in [1, 10, 25] {
            let charged = rule.charge(rule.with_spent(0, NOW), NOW, cost);
            for word in [charged, rule.with_spent(tokens(cost), NOW)] {
                assert_eq!(rule.spent(word, NOW), tokens(cost), "{rule:?}");
            }
        }
    }
}

#[test]
fn no_debt_reaches_the_bit_that_belongs_to_storage() {
    for rule in rules() {
        let charged = rule.charge(rule.with_spent(0, NOW), NOW, u64::MAX);
        for word in [charged, rule.with_spent(Tokens::MAX, NOW)] {
            assert_eq!(word >> WORD_BITS, 0, "{rule:?}");
        }
    }
}

/// A refusal on an overdrawn word is checked again, so a plain refusal must not look like one.
#[test]
fn only_debt_is_overdrawn() {
    for rule in rules() {
        // A warm-up is in debt from its first token.
        let most = if matches!(rule, AnyRule::Ramp(_)) { 0 } else { rule.limit() };
        for spent in [0, most, most + 1, 1_000] {
            let word = rule.with_spent(tokens(spent), NOW);
            assert_eq!(rule.is_overdrawn(word, NOW), spent > most, "{spent} of {rule:?}");
        }
    }
}

#[test]
fn a_word_from_a_later_reading_is_overdrawn() {
    for rule in rates() {
        let word = rule.with_spent(tokens(rule.limit()), NOW);
        assert!(rule.is_overdrawn(word, NOW - SECOND), "{rule:?}");
    }
}
