//! A thread team that runs many short phases without a rayon fork for each.
//!
//! Every phase has one task per member. A member starts with its own task, so that the task's
//! weights stay in that core's cache. A plain barrier would deadlock in a busy pool, where a member
//! may never start. So a member waits only for tasks that are running, and steals any other: one
//! member alone can finish all phases.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crossbeam_utils::CachePadded;
use tilework_core::memory::Workspace;
use tilework_core::parallel::{self, SpinWait};

/// Each member polls every other one in each phase, so larger teams do not scale.
pub(super) const MAX_TEAM_SIZE: usize = 32;

/// Other members poll only `finished_count`, so claiming one's own task causes no cache miss.
#[derive(Default)]
struct TaskProgress {
    /// The number of phases in which some member has claimed the task.
    claimed_count: CachePadded<AtomicUsize>,
    finished_count: CachePadded<AtomicUsize>,
    has_owner_started: CachePadded<AtomicBool>,
}

/// Calls `task(phase, member)` once for each of `phases` and each member, on the current pool.
///
/// All calls of one phase return, and their writes are visible, before any of the next one starts.
pub(super) fn run_phases(
    member_count: usize,
    phases: Range<usize>,
    task: &(impl Fn(usize, usize) + Sync),
) {
    if member_count == 1 {
        phases.for_each(|phase| task(phase, 0));
    } else {
        run_phases_concurrently(member_count, phases, task);
    }
}

fn run_phases_concurrently(
    member_count: usize,
    phases: Range<usize>,
    task: &(dyn Fn(usize, usize) + Sync),
) {
    let progress: [TaskProgress; MAX_TEAM_SIZE] = Default::default();
    let team = Team { progress: &progress[..member_count], phases, task };
    parallel::run_in(member_count, Workspace::default(), |member, _| team.run_worker(member));
}

struct Team<'a> {
    progress: &'a [TaskProgress],
    phases: Range<usize>,
    task: &'a (dyn Fn(usize, usize) + Sync),
}

impl Team<'_> {
    fn run_worker(&self, member: usize) {
        self.progress[member].has_owner_started.store(true, Relaxed);
        for phase_offset in 0..self.phases.len() {
            let was_stolen = !self.try_run_task(member, phase_offset);
            let others =
                (member + 1..self.progress.len()).chain(0..member + usize::from(was_stolen));
            others.for_each(|other| self.wait_or_steal(other, phase_offset));
        }
    }

    /// Runs `member`'s task in a phase, unless it is already claimed. Returns whether it ran.
    fn try_run_task(&self, member: usize, phase_offset: usize) -> bool {
        let TaskProgress { claimed_count, finished_count, .. } = &self.progress[member];
        let count = phase_offset + 1;
        let is_claimed =
            claimed_count.compare_exchange(phase_offset, count, Relaxed, Relaxed).is_ok();
        if is_claimed {
            let _guard = FinishGuard { finished_count, count };
            (self.task)(self.phases.start + phase_offset, member);
        }
        is_claimed
    }

    /// Returns once `member`'s task in a phase has finished. An owner that has started is usually
    /// one cache miss behind, so its task is stolen only when the spinning phase ends.
    fn wait_or_steal(&self, member: usize, phase_offset: usize) {
        let TaskProgress { finished_count, has_owner_started, .. } = &self.progress[member];
        let is_finished = || finished_count.load(Acquire) > phase_offset;
        let mut spin_wait = SpinWait::default();
        while has_owner_started.load(Relaxed) && !spin_wait.is_yielding() {
            if is_finished() {
                return;
            }
            spin_wait.pause();
        }
        if !is_finished() && !self.try_run_task(member, phase_offset) {
            SpinWait::wait_until(is_finished);
        }
    }
}

/// Marks a task as finished even if it panics, so that the other members terminate.
struct FinishGuard<'a> {
    finished_count: &'a AtomicUsize,
    count: usize,
}

impl Drop for FinishGuard<'_> {
    fn drop(&mut self) {
        self.finished_count.store(self.count, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_of_a_phase_runs_once_before_the_next_phase() {
        for (thread_count, member_count) in [(1, 3), (2, 2), (3, 7), (4, 2), (5, MAX_TEAM_SIZE)] {
            let call_count = AtomicUsize::new(0);
            let next_phases: Vec<_> = (0..member_count).map(|_| AtomicUsize::new(5)).collect();
            let task = |phase: usize, member: usize| {
                assert_eq!(call_count.fetch_add(1, Relaxed) / member_count + 5, phase);
                assert_eq!(next_phases[member].fetch_add(1, Relaxed), phase);
            };
            test_support::run_in_pool(thread_count, || run_phases(member_count, 5..300, &task));
            assert_eq!(call_count.into_inner(), 295 * member_count);
        }
    }
}
