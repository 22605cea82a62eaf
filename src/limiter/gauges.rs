//! Metrics that are read from a limiter and not counted by it, so that they cost a check nothing.
//!
//! One thread reads them all each second. It starts at the first counted decision, and ends when
//! the last such limiter is dropped.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use crate::sync::{Mutex, lock};

const INTERVAL: Duration = Duration::from_secs(1);

/// What the thread has yet to take over; `None` while there is no thread.
static ARRIVALS: Mutex<Option<Vec<Published>>> = Mutex::new(None);

/// A metric's name, and how to read it. The reading is `None` once its source is dropped.
pub(crate) struct Gauge {
    name: &'static str,
    read: Box<dyn Fn() -> Option<f64> + Send>,
}

impl Gauge {
    /// A name that ends in `_total` is published as a counter.
    pub(crate) fn new<T: Send + Sync + 'static>(
        name: &'static str,
        source: &Arc<T>,
        read: fn(&T) -> f64,
    ) -> Self {
        let source: Weak<T> = Arc::downgrade(source);
        Self { name, read: Box::new(move || Some(read(&*source.upgrade()?))) }
    }
}

struct Published {
    gauge: Gauge,
    handle: Handle,
    last: f64,
}

enum Handle {
    Gauge(metrics::Gauge),
    Counter(metrics::Counter),
}

impl Published {
    /// Tells if the source is still there. It publishes the difference, so that limiters of one
    /// name add up, and one that is dropped takes its share away.
    fn refresh(&mut self) -> bool {
        let reading = (self.gauge.read)();
        let change = reading.unwrap_or(0.0) - self.last;
        self.last += change;
        match &self.handle {
            Handle::Gauge(gauge) => gauge.increment(change),
            Handle::Counter(counter) => counter.increment(change.max(0.0) as u64),
        }
        reading.is_some()
    }
}

/// Registers the gauges with this thread's recorder, and keeps them up to date from now on.
pub(super) fn publish(limit: &'static str, gauges: Vec<Gauge>) {
    let register = |gauge: Gauge| {
        let handle = if gauge.name.ends_with("_total") {
            Handle::Counter(metrics::counter!(gauge.name, "limit" => limit))
        } else {
            Handle::Gauge(metrics::gauge!(gauge.name, "limit" => limit))
        };
        Published { gauge, handle, last: 0.0 }
    };
    let published: Vec<_> = gauges.into_iter().map(register).collect();
    let mut arrivals = lock(&ARRIVALS);
    match &mut *arrivals {
        Some(waiting) => waiting.extend(published),
        // A check must not fail for want of a thread. Its counters work without one.
        None => {
            let spawned = thread::Builder::new().name("tickgate-gauges".into()).spawn(keep_fresh);
            *arrivals = spawned.ok().map(|_| published);
        }
    }
}

fn keep_fresh() {
    let mut published = Vec::new();
    loop {
        let mut arrivals = lock(&ARRIVALS);
        published.append(arrivals.get_or_insert_default());
        if published.is_empty() {
            *arrivals = None;
            return;
        }
        drop(arrivals);
        published.retain_mut(Published::refresh);
        thread::sleep(INTERVAL);
    }
}
