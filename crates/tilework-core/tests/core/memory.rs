//! Buffers, scratch and workspaces.

use std::assert_matches;
use test_support::count_allocations;
use tilework_core::Error;
use tilework_core::memory::{Buffer, Scratch, WorkspaceSize, try_collect, try_zeroed_vec};

#[test]
fn buffers_and_their_clones_start_on_a_cache_line() {
    for len in [0, 1, 7, 1000, 1 << 20] {
        let buffer = Buffer::from_fn("values", len, |index| index as f32).unwrap();
        let clone = buffer.clone();
        assert_eq!(*clone, *buffer);
        assert_eq!([buffer.as_ptr().addr() % 64, clone.as_ptr().addr() % 64], [0; 2]);
    }
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs 64-bit sizes")]
fn impossible_allocations_are_errors() {
    for len in [isize::MAX as usize / 8, usize::MAX] {
        assert_matches!(Buffer::<f32>::zeroed("x", len), Err(Error::OutOfMemory { .. }));
        assert_matches!(try_zeroed_vec::<f32>("x", len), Err(Error::OutOfMemory { .. }));
        assert_matches!(try_collect("x", 0..len), Err(Error::OutOfMemory { .. }));
        let size = WorkspaceSize::of::<f32>(len) + WorkspaceSize::of::<u8>(1);
        assert_matches!(Scratch::acquire(size), Err(Error::OutOfMemory { .. }));
    }
}

#[test]
fn workspace_slices_are_aligned_and_disjoint() {
    let size = WorkspaceSize::of::<u8>(3) + WorkspaceSize::of::<u64>(9);
    let mut scratch = Scratch::acquire(size).unwrap();
    let mut workspace = scratch.workspace();
    workspace.reborrow().take::<u8>(size.bytes()).fill(0);
    let (bytes, words) = (workspace.take::<u8>(3), workspace.take::<u64>(9));
    bytes.fill(1);
    assert_eq!((&*words, words.as_ptr().addr() % 64), (&[0; 9][..], 0));
    assert_eq!(workspace.size(), WorkspaceSize::ZERO);
}

#[test]
fn repeated_nested_scratch_allocates_nothing() {
    let acquire_nested = || {
        let outer = Scratch::acquire(WorkspaceSize::of::<f32>(100)).unwrap();
        let _inner = Scratch::acquire(WorkspaceSize::of::<f32>(10_000)).unwrap();
        drop(outer);
    };
    acquire_nested();
    assert_eq!(count_allocations(acquire_nested).1.count, 0);
}

#[test]
fn freed_scratch_is_allocated_again() {
    let acquire = || drop(Scratch::acquire(WorkspaceSize::of::<f32>(100)).unwrap());
    acquire();
    Scratch::free_retained();
    assert_eq!(count_allocations(acquire).1.count, 1);
}
