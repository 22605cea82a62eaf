//! Runs cases against a place and the model, and shrinks one on which they differ.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use tickgate::ManualClock;

use crate::cases::case;
use crate::places::{Outstanding, Place, enter_runtime};
use crate::reference::{Lean, Model};
use crate::verbs::{Nanos, Setup, Store, Verb, YEAR};

/// Within the range of a manual clock.
const END_OF_TIME: Nanos = 190 * YEAR;
/// The library counts waits of up to 16 years, and a verb can add some.
const LONGEST_WAIT: Nanos = 15 * YEAR;

/// The first `usual` seeds, unless the environment asks for others.
pub fn seeds(usual: u64) -> impl Iterator<Item = u64> {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let (seeds, time) = match (number("MODEL_SEED"), number("MODEL_SECONDS")) {
        (Some(seed), _) => (seed..seed + 1, Duration::MAX),
        (_, Some(seconds)) => (fastrand::u64(..1 << 40)..u64::MAX, Duration::from_secs(seconds)),
        _ => (0..usual, Duration::MAX),
    };
    let started = Instant::now();
    seeds.take_while(move |_| started.elapsed() < time)
}

pub fn agrees<P: Place>(store: Store, build: impl Fn(&Setup, &ManualClock) -> P) {
    let _runtime = enter_runtime();
    let (mut cases, mut answers, mut failures) = (0, 0, Vec::new());
    for seed in seeds(if store == Store::Redis { 40 } else { 200 }) {
        let (setup, verbs) = case(seed, store);
        match run(&build, &setup, &verbs) {
            Ok(compared) => (cases, answers) = (cases + 1, answers + compared),
            Err(_) => failures.push((seed, setup, verbs)),
        }
    }
    println!("{answers} answers agree in {cases} cases, and {} cases differ", failures.len());
    let stories = failures.into_iter().take(8).map(|(seed, setup, verbs)| {
        format!("MODEL_SEED={seed}\n{}\n", shrunk(&build, &setup, verbs))
    });
    let stories: String = stories.collect();
    assert!(stories.is_empty(), "\n{stories}");
}

/// Runs one case that is written out.
#[track_caller]
pub fn agrees_on<P: Place>(
    build: impl Fn(&Setup, &ManualClock) -> P,
    setup: Setup,
    verbs: &[Verb],
) {
    let _runtime = enter_runtime();
    run(&build, &setup, verbs).unwrap_or_else(|story| panic!("{setup:?}\n{story}"));
}

/// Drops verbs for as long as the case still fails, and describes what is left.
fn shrunk<P: Place>(
    build: &impl Fn(&Setup, &ManualClock) -> P,
    setup: &Setup,
    mut verbs: Vec<Verb>,
) -> String {
    let mut length = usize::MAX;
    while verbs.len() < length {
        length = verbs.len();
        for nth in (0..length).rev() {
            let fewer = [&verbs[..nth], &verbs[nth + 1..]].concat();
            if run(build, setup, &fewer).is_err() {
                verbs = fewer;
            }
        }
    }
    let story = run(build, setup, &verbs).err().unwrap_or("It passed when run again.".into());
    format!("{setup:?}\n{story}")
}

/// How many answers agreed, or else the verbs up to the one that did not.
fn run<P: Place>(
    build: &impl Fn(&Setup, &ManualClock) -> P,
    setup: &Setup,
    verbs: &[Verb],
) -> Result<usize, String> {
    run_with(build, setup, verbs, false)
}

fn run_with<P: Place>(
    build: &impl Fn(&Setup, &ManualClock) -> P,
    setup: &Setup,
    verbs: &[Verb],
    has_exact_warmth: bool,
) -> Result<usize, String> {
    let outstanding = Outstanding::at(setup.built_at);
    let place = build(setup, &outstanding.clock);
    let lag = place.lag();
    let mut run = Run {
        place,
        tick: setup.store.tick(),
        has_exact_warmth,
        outstanding,
        models: [false, true].map(|is_strict| {
            Model::new(setup, Lean { is_strict, store: setup.store, lag, has_exact_warmth })
        }),
        done: Vec::new(),
        compared: 0,
    };
    let steps = AssertUnwindSafe(|| verbs.iter().try_for_each(|verb| run.step(verb)));
    match catch_unwind(steps)
        .unwrap_or_else(|_| Err(Stop::Differs("The next verb panicked.".into())))
    {
        Ok(()) | Err(Stop::TooCloseToCall) => Ok(run.compared),
        Err(Stop::Differs(how)) => {
            let story = run.done.iter().map(|verb| format!("  {verb:?}\n")).chain([how]).collect();
            if has_exact_warmth || !run.models[0].has_warm_up() {
                return Err(story);
            }
            // A low price ends sooner, and so cools for longer, which makes the next price high. The
            // two models can then both be on one side of the true answer, so exact warmth decides.
            run_with(build, setup, verbs, true).map_err(|_| story)
        }
    }
}

enum Stop {
    Differs(String),
    /// The two models have parted ways, and the library may follow either.
    TooCloseToCall,
}

struct Run<P> {
    place: P,
    tick: Nanos,
    /// Times must then be right to one part in 10,000.
    has_exact_warmth: bool,
    outstanding: Outstanding,
    models: [Model; 2],
    done: Vec<Verb>,
    compared: usize,
}

impl<P: Place> Run<P> {
    /// Does the verb, lets the waiters run, and looks at every budget.
    fn step(&mut self, verb: &Verb) -> Result<(), Stop> {
        let verb = self.timed(verb);
        if self.compare(&verb)? {
            self.done.push(verb);
            self.compare(&Verb::Poll)?;
            for peek in self.models[0].everybody().into_iter().map(Verb::Peek) {
                self.compare(&peek)?;
            }
            self.compare(&Verb::PeekSecond)?;
        }
        Ok(())
    }

    /// Works out how far the clock moves. It stops when a waiter is due, as a punctual timer would.
    fn timed(&self, verb: &Verb) -> Verb {
        let [lenient, strict] = &self.models;
        let by = match *verb {
            Verb::Advance(by) => by,
            Verb::Approach { who, cost, stop_short: true } => {
                lenient.wait(who, cost).unwrap_or(0) - self.tick
            }
            Verb::Approach { who, cost, .. } => strict.wait(who, cost).unwrap_or(0),
            _ => return verb.clone(),
        };
        let until_due = strict.next_due().map_or(by, |due| due - strict.now);
        Verb::Advance(by.min(until_due).min(END_OF_TIME - strict.now).max(0))
    }

    /// Tells whether the verb was done: the model must define it, and the place must have it.
    fn compare(&mut self, verb: &Verb) -> Result<bool, Stop> {
        if !self.models.iter().all(|model| model.defines(verb)) {
            return Ok(false);
        }
        let answer = self.outstanding.apply(verb);
        let Some(got) = answer.or_else(|| self.place.apply(verb, &mut self.outstanding)) else {
            return Ok(false);
        };
        let [lenient, strict] = self.models.each_mut().map(|model| model.apply(verb));
        if self.models[1].longest_wait() > LONGEST_WAIT {
            return Err(Stop::TooCloseToCall);
        }
        let is_vague = lenient.is_vague || strict.is_vague;
        let differ = |name| lenient.get(name) != strict.get(name);
        // The other limit is as tight, if it refills between the two models' times.
        let may_tie = differ("reset_after")
            && got.get("reset_after").is_some()
            && got.get("which") != lenient.get("which");
        let is_tie = [&lenient, &strict].iter().any(|it| it.get("is a tie") == Some(1));
        let have_spent_apart = differ("remaining") || differ("remaining after a block");
        let is_between = |&(name, value): &(&str, i128)| {
            // In a sliding window, more spent can be forgotten sooner.
            let is_open = is_vague
                || ((may_tie || is_tie) && ["which", "limit"].contains(&name))
                // Two limits' figures bound nothing. Each budget is looked at after every verb.
                || (name == "reset_after" && differ("which"))
                || (name == "reset_after" && have_spent_apart);
            // Redis rounds each time up to a tick, and one time can be built on another.
            let is_time = ["reset_after", "retry_after", "delay"].contains(&name);
            let slack = if is_time && self.tick > 1 { 2 * self.tick } else { 0 };
            // Each change of quota, and each late refund, can round `reset_after` once more.
            let early = if name == "reset_after" { 4 * self.tick } else { 0 };
            let early = early + if is_time && self.has_exact_warmth { value / 10_000 } else { 0 };
            let slack = slack.max(early);
            let ends =
                lenient.get(name).zip(strict.get(name)).filter(|_| !is_open || name == "remaining");
            ends.is_none_or(|(one, other)| {
                (one.min(other) - early..=one.max(other).saturating_add(slack)).contains(&value)
            })
        };
        let have_crossed =
            !differ("which") && lenient.get("reset_after") > strict.get("reset_after");
        let have_parted = lenient.outcome != strict.outcome || differ("served") || have_crossed;
        if ![lenient.outcome, strict.outcome].contains(&got.outcome)
            || !(have_parted || got.figures.iter().all(is_between))
        {
            return Err(Stop::Differs(format!(
                "  {verb:?}\nanswered {got:?}\nexpected {lenient:?}\nor up to {strict:?}"
            )));
        }
        self.compared += 1;
        if have_parted
            || is_vague
            || (matches!(verb, Verb::Peek(_)) && have_spent_apart)
            || differ("is cooling")
        {
            return Err(Stop::TooCloseToCall);
        }
        Ok(true)
    }
}
