//! A bounded cache of plans, which evicts the least recently used.

use super::planner::Segment;
use crate::tensor::Tensor;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use tilework_ops::TensorShape;

const MAX_PLAN_COUNT: usize = 128;
const MAX_TOTAL_BYTES: usize = 128 << 20;

/// The approximate size of a compiled step.
const STEP_BYTES: usize = 1 << 10;

pub(super) enum PlanKey {
    /// The first segment for inputs of these shapes.
    Shapes(Vec<TensorShape>),
    /// The segment after plan `parent_id`, whose parameters had these values.
    Values { parent_id: u64, values: Vec<Arc<Tensor>> },
}

pub(super) struct Plan {
    pub id: u64,
    pub key: PlanKey,
    /// With sub-batches, it is for one of them.
    pub segment: Segment,
    pub sub_batches: Option<SubBatches>,
}

pub(super) struct SubBatches {
    pub size: usize,
    /// For the last sub-batch, if it is smaller.
    pub remainder: Option<Segment>,
}

impl Plan {
    pub fn new(key: PlanKey, segment: Segment, sub_batches: Option<SubBatches>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), key, segment, sub_batches }
    }

    fn estimate_bytes(&self) -> usize {
        let remainder = self.sub_batches.as_ref().and_then(|batches| batches.remainder.as_ref());
        let estimate = |segment: &Segment| {
            segment.constant_bytes + segment.executable.step_count() * STEP_BYTES
        };
        let key_bytes = match &self.key {
            PlanKey::Shapes(_) => 0,
            PlanKey::Values { values, .. } => {
                values.iter().map(|value| value.as_bytes().len()).sum()
            }
        };
        key_bytes + estimate(&self.segment) + remainder.map_or(0, estimate)
    }
}

/// The plans, from the least to the most recently used.
#[derive(Default)]
pub(super) struct PlanCache(Mutex<Vec<Arc<Plan>>>);

impl PlanCache {
    pub fn find(&self, is_match: impl Fn(&PlanKey) -> bool) -> Option<Arc<Plan>> {
        let mut plans = self.lock();
        let index = plans.iter().rposition(|plan| is_match(&plan.key))?;
        plans[index..].rotate_left(1);
        plans.last().cloned()
    }

    /// The newest plan stays, whatever its size.
    pub fn insert(&self, plan: Plan) -> Arc<Plan> {
        let (plan, mut plans) = (Arc::new(plan), self.lock());
        let mut bytes = plan.estimate_bytes();
        let kept_plans = plans.iter().rev().take(MAX_PLAN_COUNT - 1).take_while(|plan| {
            bytes += plan.estimate_bytes();
            bytes <= MAX_TOTAL_BYTES
        });
        let evicted_count = plans.len() - kept_plans.count();
        plans.drain(..evicted_count);
        plans.push(Arc::clone(&plan));
        plan
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Arc<Plan>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
