//! Connects the controller of an adaptive concurrency limit to the limiter's permits.

use super::controller::{Controller, Sample};
use crate::algorithm::Algorithm;
use crate::budget::Budgets;
use crate::error::ConfigError;
use crate::sync::{AtomicU8, Lazy, Mutex, Relaxed, lock, try_lock};

/// Takes no memory until the limit is first made adaptive.
#[derive(Default)]
pub(super) struct Adaptive(Lazy<State>);

#[derive(Default)]
struct State {
    /// Relaxed: it only tells permits to time themselves. `controller` has the last word.
    is_on: AtomicU8,
    /// `None` while the limit is fixed. Each comes with the limit that the budgets have.
    controller: Mutex<Option<(Controller, u32)>>,
}

impl Adaptive {
    pub(super) fn new(budgets: &Budgets) -> Self {
        let adaptive = Self::default();
        if budgets.setting().adaptive_bounds().is_some() {
            let state = adaptive.0.force();
            state.follow_setting(&mut lock(&state.controller), budgets);
        }
        adaptive
    }

    #[inline(always)]
    pub(super) fn is_on(&self) -> bool {
        self.0.get().is_some_and(|state| state.is_on.load(Relaxed) != 0)
    }

    /// Puts a setting for a concurrency limit in force. What has been learnt is kept.
    pub(super) fn reconfigure(
        &self,
        budgets: &Budgets,
        setting: Algorithm,
    ) -> Result<(), ConfigError> {
        let state = self.0.force();
        let mut slot = lock(&state.controller);
        budgets.reconfigure(setting)?;
        state.follow_setting(&mut slot, budgets);
        Ok(())
    }

    /// Never waits: if another thread is adding a sample, this one is left out.
    #[inline(never)]
    pub(super) fn record(&self, budgets: &Budgets, sample: Sample) {
        let Some(mut slot) = try_lock(&self.0.force().controller) else { return };
        let Some((controller, in_force)) = &mut *slot else { return };
        controller.add(sample, budgets.clock().now());
        if controller.limit() != *in_force && budgets.set_permits(controller.limit()) {
            *in_force = controller.limit();
        }
    }
}

impl State {
    fn follow_setting(&self, slot: &mut Option<(Controller, u32)>, budgets: &Budgets) {
        *slot = budgets.setting().adaptive_bounds().map(|(min, max)| {
            let mut controller = slot.take().map_or_else(|| Controller::new(min, max), |old| old.0);
            controller.set_bounds(min, max);
            let limit = controller.limit();
            // Only a reader of the setting can be in the way, and not for long.
            while !budgets.set_permits(limit) {
                std::thread::yield_now();
            }
            (controller, limit)
        });
        self.is_on.store(slot.is_some().into(), Relaxed);
    }
}
