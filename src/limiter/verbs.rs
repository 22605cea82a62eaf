//! The methods that `Limiter` and `KeyedLimiter` share. The keyed ones take the key first.

/// Expands inside an `impl` whose type has an `inner`, and a `budget` method that takes the key.
macro_rules! verbs {
    ($($key:ident: $key_type:ty)?) => {
        /// Admits and charges one request, or refuses it and charges nothing.
        ///
        /// # Errors
        ///
        /// If the request does not fit now.
        #[inline(always)]
        pub fn check(&self $(, $key: $key_type)?) -> Result<$crate::Allowed, $crate::Denied> {
            self.check_n($($key,)? 1)
        }

        /// As [`check`](Self::check), for a request that costs `cost`. Zero always passes.
        ///
        /// # Errors
        ///
        /// If the whole cost does not fit now.
        #[inline(always)]
        pub fn check_n(&self, $($key: $key_type,)? cost: u64) -> Result<$crate::Allowed, $crate::Denied> {
            self.budget($(&$key)?).check(cost)
        }

        /// The budget as it stands. Charges nothing.
        #[inline]
        pub fn peek(&self $(, $key: $key_type)?) -> $crate::Budget {
            self.budget($(&$key)?).peek()
        }

        /// Gives `cost` back, but never lifts the budget above its limit.
        /// It does nothing to permits.
        pub fn refund(&self, $($key: $key_type,)? cost: u64) {
            self.budget($(&$key)?).refund(cost);
        }

        /// Takes a cost that is known only afterwards, whether it fits or not. What does not fit is
        /// a debt, which time pays off before anything more is admitted.
        ///
        /// Returns `false` only for a new key that a full table has no room for, and on a
        /// [`Concurrency`](crate::Concurrency) limit, where it does nothing.
        pub fn charge(&self, $($key: $key_type,)? cost: u64) -> bool {
            self.budget($(&$key)?).charge(cost)
        }

        /// As [`check_n`](Self::check_n), for a cost that is an estimate. [`Tab::settle`](crate::Tab::settle)
        /// corrects it when the true cost is known.
        ///
        /// # Errors
        ///
        /// If the estimate does not fit now.
        pub fn hold(&self, $($key: $key_type,)? estimate: u64) -> Result<$crate::Tab, $crate::Denied> {
            $crate::Tab::hold(self.budget($(&$key)?), estimate)
        }

        /// Refuses every request for `time`, with [`Reason::Blocked`](crate::Reason::Blocked), whatever
        /// the budget or the quota. The longest block wins, and waiters wait it out.
        ///
        /// Returns `false` only for a new key that a full table has no room for.
        pub fn block_for(&self, $($key: $key_type,)? time: std::time::Duration) -> bool {
            self.budget($(&$key)?).block_for($crate::time::nanos(time))
        }

        /// Forgets what was spent, debt included, and lifts a block. Permits stay counted.
        pub fn reset(&self $(, $key: $key_type)?) {
            self.budget($(&$key)?).reset();
        }

        /// Charges `cost` for the first moment at which it fits, and tells how far off that is.
        ///
        /// # Errors
        ///
        /// If the wait would be longer than `max_wait`, or the cost can never fit.
        #[inline]
        pub fn reserve(
            &self,
            $($key: $key_type,)?
            cost: u64,
            max_wait: std::time::Duration,
        ) -> Result<$crate::Reservation, $crate::Denied> {
            $crate::Reservation::new(self.budget($(&$key)?), cost, max_wait)
        }

        /// Waits until `cost` fits, first come, first served. Dropping the future costs nothing.
        ///
        /// # Errors
        ///
        /// At once, if the cost can never fit or a leaky bucket's queue is full.
        #[cfg(feature = "tokio")]
        #[inline(always)]
        pub fn acquire(
            &self,
            $($key: $key_type,)?
            cost: u64,
        ) -> impl Future<Output = Result<$crate::Allowed, $crate::Denied>> {
            self.acquire_within($($key,)? cost, std::time::Duration::MAX)
        }

        /// As [`acquire`](Self::acquire), with a longest wait.
        ///
        /// # Errors
        ///
        /// At once, too, if the wait would be longer than `max_wait`; or at `max_wait`, if the queue
        /// turns out slower than it looked.
        #[cfg(feature = "tokio")]
        #[inline(always)]
        pub fn acquire_within(
            &self,
            $($key: $key_type,)?
            cost: u64,
            max_wait: std::time::Duration,
        ) -> impl Future<Output = Result<$crate::Allowed, $crate::Denied>> {
            $crate::limiter::Acquire::new(self.budget($(&$key)?), cost, max_wait)
        }

        /// As [`acquire`](Self::acquire), with a future that borrows nothing, to spawn or to keep
        /// in a struct.
        #[cfg(feature = "tokio")]
        pub fn acquire_owned(&self, $($key: $key_type,)? cost: u64) -> $crate::AcquireOwned {
            $crate::AcquireOwned::new(self.budget($(&$key)?), cost)
        }

        /// Blocks the thread until `cost` fits, first come, first served.
        ///
        /// # Errors
        ///
        /// At once, if the cost can never fit or a leaky bucket's queue is full.
        #[inline(always)]
        pub fn acquire_blocking(&self, $($key: $key_type,)? cost: u64) -> Result<$crate::Allowed, $crate::Denied> {
            self.acquire_blocking_within($($key,)? cost, std::time::Duration::MAX)
        }

        /// As [`acquire_blocking`](Self::acquire_blocking), with a longest wait.
        ///
        /// # Errors
        ///
        /// At once, too, if the wait would be longer than `max_wait`; or at `max_wait`, if the queue
        /// turns out slower than it looked.
        #[inline(always)]
        pub fn acquire_blocking_within(
            &self,
            $($key: $key_type,)?
            cost: u64,
            max_wait: std::time::Duration,
        ) -> Result<$crate::Allowed, $crate::Denied> {
            $crate::limiter::acquire::on_thread(self.budget($(&$key)?), cost, max_wait)
        }

        /// Takes `count` permits of a [`Concurrency`](crate::Concurrency) limit, with no lock.
        ///
        /// # Errors
        ///
        /// If fewer are free, once those who wait for permits have theirs.
        #[inline(always)]
        pub fn try_permit(&self, $($key: $key_type,)? count: u64) -> Result<$crate::Permit, $crate::Denied> {
            $crate::Permit::try_new(self.budget($(&$key)?), count)
        }

        /// Waits for `count` permits, first come, first served.
        ///
        /// # Errors
        ///
        /// After `max_wait`, or at once if `count` is over the limit.
        #[cfg(feature = "tokio")]
        pub fn acquire_permit(
            &self,
            $($key: $key_type,)?
            count: u64,
            max_wait: std::time::Duration,
        ) -> impl Future<Output = Result<$crate::Permit, $crate::Denied>> {
            let ask = self.ask($($key,)? count);
            async move { $crate::acquire_all([ask], max_wait).await.map($crate::Permit::from_admitted) }
        }

        /// Blocks the thread until `count` permits are free, first come, first served.
        ///
        /// # Errors
        ///
        /// After `max_wait`, or at once if `count` is over the limit.
        pub fn acquire_permit_blocking(
            &self,
            $($key: $key_type,)?
            count: u64,
            max_wait: std::time::Duration,
        ) -> Result<$crate::Permit, $crate::Denied> {
            $crate::acquire_all_blocking([self.ask($($key,)? count)], max_wait).map($crate::Permit::from_admitted)
        }

        /// This limit's part in [`check_all`](crate::check_all).
        #[inline(always)]
        pub fn ask(&self, $($key: $key_type,)? cost: u64) -> $crate::Ask<'_> {
            $crate::Ask::new(self.budget($(&$key)?), cost)
        }

        /// A handle for one thread, which takes up to `batch` tokens at a time and spends them with
        /// no atomic and no clock. A change of quota does not reach the tokens that it holds; see
        /// [`striped`](crate::Builder::striped) for a limiter in which it does.
        pub fn lease(&self, $($key: $key_type,)? batch: u64) -> $crate::Lease {
            $crate::Lease::new(self.budget($(&$key)?), batch)
        }

        /// The quota in force. For a concurrency limit, its burst is the number of permits.
        pub fn quota(&self) -> $crate::Quota {
            self.inner.quota()
        }

        /// Changes the quota while checks go on, and keeps the algorithm. On a concurrency limit,
        /// the quota's burst becomes the number of permits.
        ///
        /// What was spent stays spent: `max(0, new burst − spent)` remains. The change makes no
        /// debt, and going back to the quota before finds what would still be spent under it.
        ///
        /// # Panics
        ///
        /// If the algorithm cannot take the quota; [`reconfigure`](Self::reconfigure) returns that
        /// as an error. That is a rate too high for `SlidingWindow` or `WarmUp`, a fraction such
        /// as `1.5/s` for a window or a stepped bucket, or part of a day in a time zone.
        #[track_caller]
        pub fn set_quota(&self, quota: $crate::Quota) {
            $crate::error::or_panic(self.reconfigure(quota));
        }

        /// As [`set_quota`](Self::set_quota), for a quota, another algorithm, or a new
        /// [`Concurrency`](crate::Concurrency) limit.
        ///
        /// # Errors
        ///
        /// If the setting is out of range, or would change to or from `Concurrency`.
        /// Nothing has changed then.
        pub fn reconfigure(&self, setting: impl Into<$crate::Algorithm>) -> Result<(), $crate::ConfigError> {
            self.inner.reconfigure(setting.into())
        }

        /// Writes what has been spent, in every tier, to the [`state_file`](crate::Builder::state_file).
        /// Checks go on meanwhile. It waits for the disk, so keep it off async threads.
        ///
        /// # Errors
        ///
        /// If there is no state file, or it cannot be written. The last good file then stays.
        pub fn save(&self) -> std::io::Result<()> {
            self.inner.save()
        }

        /// Turns [shadow mode](crate::Builder::shadow) on or off. The accounts carry on, with
        /// at most one burst of debt and one lockout.
        pub fn set_shadow(&self, shadow: bool) {
            self.inner.set_shadow(shadow);
        }
    };
}

pub(crate) use verbs;
