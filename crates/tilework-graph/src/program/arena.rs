//! Assigns each tensor an offset in one arena, from its lifetime.

use super::steps::{Program, Storage, TensorId};
use std::collections::BTreeMap;
use tilework_core::memory::CACHE_LINE_BYTES;
use tilework_core::{Error, Result};

pub(super) struct ArenaPlan {
    /// The byte offset of each tensor that is stored in the arena.
    pub offsets: Vec<usize>,
    pub byte_count: usize,
}

/// `roots` maps each tensor to the one that owns its memory.
pub(super) fn plan_arena(program: &Program, roots: &[TensorId]) -> Result<ArenaPlan> {
    let mut last_uses = vec![0; roots.len()];
    for (index, step) in program.steps.iter().enumerate() {
        step.accesses().for_each(|access| last_uses[roots[access.tensor]] = index);
    }
    program.results.iter().for_each(|&(tensor, _)| last_uses[roots[tensor]] = usize::MAX);

    let (mut allocator, mut offsets) = (FirstFit::default(), vec![0; roots.len()]);
    let mut live_bytes = vec![None; roots.len()];
    for (index, step) in program.steps.iter().enumerate() {
        for root in step.accesses().map(|access| roots[access.tensor]) {
            let tensor = &program.tensors[root];
            if matches!(tensor.storage, Storage::Arena) && live_bytes[root].is_none() {
                let bytes =
                    (tensor.len * tensor.data_type.size()).next_multiple_of(CACHE_LINE_BYTES);
                (offsets[root], live_bytes[root]) = (allocator.allocate(bytes)?, Some(bytes));
            }
        }
        for root in step.accesses().map(|access| roots[access.tensor]) {
            if let Some(bytes) = live_bytes[root].take_if(|_| last_uses[root] == index) {
                allocator.free(offsets[root], bytes);
            }
        }
    }
    Ok(ArenaPlan { offsets, byte_count: allocator.peak })
}

/// Prefers low offsets, which keeps the part of the arena that is in use small and in cache.
#[derive(Default)]
struct FirstFit {
    /// The length of each free range below `end`, by offset. No two are adjacent.
    gaps: BTreeMap<usize, usize>,
    end: usize,
    peak: usize,
}

impl FirstFit {
    fn allocate(&mut self, bytes: usize) -> Result<usize> {
        if let Some((&offset, &len)) = self.gaps.iter().find(|&(_, &len)| len >= bytes) {
            self.gaps.remove(&offset);
            if len > bytes {
                self.gaps.insert(offset + bytes, len - bytes);
            }
            return Ok(offset);
        }
        let offset = self.end;
        self.end =
            offset.checked_add(bytes).ok_or(Error::OutOfMemory { argument: "arena", bytes })?;
        self.peak = self.peak.max(self.end);
        Ok(offset)
    }

    fn free(&mut self, mut offset: usize, bytes: usize) {
        if bytes == 0 {
            return;
        }
        let end = offset + bytes + self.gaps.remove(&(offset + bytes)).unwrap_or(0);
        if let Some((&previous, &len)) = self.gaps.range(..offset).next_back()
            && previous + len == offset
        {
            self.gaps.remove(&previous);
            offset = previous;
        }
        if end == self.end {
            self.end = offset;
        } else {
            self.gaps.insert(offset, end - offset);
        }
    }
}
