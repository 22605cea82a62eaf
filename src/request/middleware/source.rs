//! Where the middleware gets each request's limits.

use std::any::Any;
use std::sync::Arc;

use crate::request::set::LimitSet;
#[cfg(feature = "rules")]
use crate::request::{Resource, Resources};

type FindName = dyn Fn(&dyn Any) -> Option<&str> + Send + Sync;

#[derive(Clone)]
pub(super) enum Source {
    Fixed(Arc<LimitSet>),
    #[cfg(feature = "rules")]
    Resource(Arc<Resource>),
    #[cfg(feature = "rules")]
    Named(Arc<dyn AsRef<Resources> + Send + Sync>, Arc<FindName>),
}

impl Source {
    /// `None` if the request names no resource.
    #[inline(always)]
    pub(super) fn with_limits<T>(
        &self,
        _head: Option<&dyn Any>,
        then: impl FnOnce(&Arc<LimitSet>) -> T,
    ) -> Option<T> {
        #[cfg(feature = "rules")]
        let (one, all);
        Some(then(match self {
            Self::Fixed(set) => set,
            #[cfg(feature = "rules")]
            Self::Resource(resource) => {
                one = resource.limits.load();
                &one
            }
            #[cfg(feature = "rules")]
            Self::Named(resources, find_name) => {
                all = (**resources).as_ref().load();
                all.get(find_name(_head?)?)?
            }
        }))
    }
}
