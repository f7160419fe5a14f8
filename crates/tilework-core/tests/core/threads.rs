//! Fork-join, from inside a pool and from outside it.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use test_support::{run_in_pool, set_allocation_limit};
use tilework_core::CpuProfile;
use tilework_core::memory::{Workspace, WorkspaceSize};
use tilework_core::parallel::{estimate_thread_count, run, run_in};

/// Runs `outer_count` tasks that each fork `inner_count` more. Checks that each ran once, and that
/// no other task wrote to a live workspace.
fn run_nested(outer_count: usize, inner_count: usize) {
    let calls = Vec::from_iter((0..outer_count * inner_count).map(|_| AtomicUsize::new(0)));
    let size = WorkspaceSize::of::<usize>(1) + WorkspaceSize::of::<usize>(8);
    let result = run(outer_count, size, |i, mut workspace| {
        let marker = workspace.take::<usize>(1);
        marker[0] = i;
        run_in(inner_count, workspace, |j, mut workspace| {
            workspace.take::<usize>(8).fill(usize::MAX);
            calls[i * inner_count + j].fetch_add(1, Relaxed);
        });
        assert_eq!(marker[0], i);
    });
    assert_eq!(result, Ok(()));
    assert!(calls.iter().all(|count| count.load(Relaxed) == 1), "{outer_count} × {inner_count}");
}

#[test]
fn every_task_runs_once_in_consecutive_calls() {
    let run_calls = || {
        (0..2000).for_each(|call| run_nested(call % 7, 1 + call % 3));
        run_nested(70_000, 1);
    };
    run_in_pool(3, run_calls);
    #[cfg(not(target_family = "wasm"))]
    std::thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(run_calls))));
}

#[test]
#[cfg_attr(target_family = "wasm", ignore = "needs threads")]
fn a_panic_in_any_task_reaches_a_caller_outside_the_pool() {
    for failing_index in 0..4 {
        let task = |index, _: Workspace<'_>| {
            if index == failing_index {
                resume_unwind(Box::new(index));
            }
        };
        let payload = catch_unwind(|| run_in(4, Workspace::default(), task)).unwrap_err();
        assert_eq!(payload.downcast_ref(), Some(&failing_index));
        run_nested(4, 2);
    }
}

#[test]
#[cfg_attr(target_family = "wasm", ignore = "needs threads")]
fn the_caller_unwinds_after_all_tasks_even_if_dropping_a_payload_panics() {
    struct PanicOnDrop;
    impl Drop for PanicOnDrop {
        fn drop(&mut self) {
            resume_unwind(Box::new(()));
        }
    }
    let finished_count = AtomicUsize::new(0);
    let task = |index, _: Workspace<'_>| {
        if index < 2 {
            resume_unwind(Box::new(PanicOnDrop));
        }
        std::thread::sleep(Duration::from_millis(20));
        finished_count.fetch_add(1, Relaxed);
    };
    let result = catch_unwind(AssertUnwindSafe(|| run_in(4, Workspace::default(), task)));
    assert_eq!(finished_count.load(Relaxed), 2);
    let payload = std::mem::ManuallyDrop::new(result.unwrap_err());
    assert!(payload.is::<PanicOnDrop>());
}

#[test]
fn the_thread_count_is_between_one_and_the_pool_size() {
    let estimate = |cycles| estimate_thread_count(&CpuProfile::ZEN3, cycles);
    let check_estimates = || {
        for cycles in [f64::NAN, -1.0, 0.0, 1e4, 1e5, 1e30, f64::INFINITY] {
            assert!((1..=rayon::current_num_threads()).contains(&estimate(cycles)), "{cycles}");
        }
        assert_eq!(estimate(100.0), 1);
        assert_eq!(estimate(1e12), rayon::current_num_threads());
    };
    check_estimates();
    run_in_pool(3, check_estimates);
}

#[test]
#[cfg_attr(target_family = "wasm", ignore = "needs threads")]
fn tasks_run_on_the_caller_if_workers_cannot_allocate_scratch() {
    run_in_pool(3, || {
        let (caller, call_count) = (rayon::current_thread_index(), AtomicUsize::new(0));
        rayon::broadcast(|context| {
            if Some(context.index()) != caller {
                set_allocation_limit(1 << 19);
            }
        });
        let result = run(70, WorkspaceSize::of::<u8>(1 << 20), |_, mut workspace| {
            assert_eq!(rayon::current_thread_index(), caller);
            workspace.take::<u8>(1 << 20).fill(1);
            std::thread::sleep(Duration::from_millis(1));
            call_count.fetch_add(1, Relaxed);
        });
        assert_eq!((result, call_count.into_inner()), (Ok(()), 70));
    });
}

#[test]
fn no_task_runs_if_the_caller_cannot_allocate_scratch() {
    let result = run_in_pool(2, || {
        set_allocation_limit(1 << 19);
        run(4, WorkspaceSize::of::<u8>(1 << 20), |index, _| panic!("task {index} ran"))
    });
    assert_eq!(
        result,
        Err(tilework_core::Error::OutOfMemory { argument: "scratch", bytes: 1 << 20 })
    );
}
