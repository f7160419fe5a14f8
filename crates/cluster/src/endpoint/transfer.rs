//! Unchecked collectives on typed slices of any length.
//!
//! A buffer that exceeds the transport's limit is divided into *windows*, with one collective for
//! each. A window's counts and displacements are the ranks' ranges, clipped to it.
//!
//! A rank learns the size of a call's transfers in the validation round, so it allocates its buffers
//! after that round. If that fails it cannot skip the collectives, because MPI cannot cancel them.
//! It runs them on the discard buffer instead, one window at a time, and reports the error in the
//! next round. That buffer's length is the window of a broadcast, a scatter and a gather.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::Endpoint;
use crate::Result;
use crate::transport::{ROOT, Transfer};

/// Maps a rank to its elements of the whole buffer. The ranges must not overlap.
type RankRanges<'a> = &'a dyn Fn(usize) -> Range<usize>;

/// The operands of a scatter, a gather or an allgather.
pub(crate) struct Operands<'a, T> {
    pub ranges: RankRanges<'a>,
    pub send: &'a [T],
    pub receive: &'a mut [T],
}

/// A collective in which each rank has a range of a whole buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Collective {
    Scatter,
    Gather,
    Allgather,
}

impl Endpoint {
    /// Copies the root's `data` into every other rank's, which must be as long.
    pub fn broadcast<T: Pod>(&self, data: &mut [T]) -> Result<()> {
        self.broadcast_from(ROOT, data)
    }

    /// Copies `ranges(rank)` of the root's `whole` into each rank's `part`, which must be as long.
    /// The other ranks pass an empty `whole`.
    pub fn scatter<T: Pod>(
        &self,
        ranges: RankRanges<'_>,
        whole: &[T],
        part: &mut [T],
    ) -> Result<()> {
        let operands = Operands { ranges, send: whole, receive: part };
        let scatters = self.split_into_windows(operands, Collective::Scatter);
        self.communicate(|transport| transport.scatter_gather(scatters, Vec::new(), None))
    }

    /// The inverse of [`scatter`](Self::scatter).
    pub fn gather<T: Pod>(
        &self,
        ranges: RankRanges<'_>,
        part: &[T],
        whole: &mut [T],
    ) -> Result<()> {
        let operands = Operands { ranges, send: part, receive: whole };
        let gathers = self.split_into_windows(operands, Collective::Gather);
        self.communicate(|transport| transport.scatter_gather(Vec::new(), gathers, None))
    }

    /// As [`gather`](Self::gather), into every rank's `whole`.
    pub fn allgather<T: Pod>(
        &self,
        ranges: RankRanges<'_>,
        part: &[T],
        whole: &mut [T],
    ) -> Result<()> {
        let operands = Operands { ranges, send: part, receive: whole };
        let windows = self.split_into_windows(operands, Collective::Allgather);
        self.communicate(|transport| {
            windows.into_iter().try_for_each(|window| transport.allgather(window))
        })
    }

    /// Matches the other ranks' [`broadcast`](Self::broadcast) of `len` elements, and discards the
    /// data. The root cannot call this.
    pub fn discard_broadcast<T: Pod>(&self, len: usize) -> Result<()> {
        let (byte_count, mut mailbox) = (len * size_of::<T>(), self.mailbox.borrow_mut());
        self.communicate(|transport| {
            (0..byte_count).step_by(self.discard_bytes).try_for_each(|window_start| {
                let window_len = self.discard_bytes.min(byte_count - window_start);
                transport.broadcast(ROOT, &mut mailbox.discard_buffer[..window_len])
            })
        })
    }

    /// Matches the other ranks' [`scatter`](Self::scatter), and discards this rank's range. The root
    /// cannot call this.
    pub fn discard_scatter<T: Pod>(&self, ranges: RankRanges<'_>) -> Result<()> {
        let mut mailbox = self.mailbox.borrow_mut();
        self.communicate(|transport| {
            self.list_windows::<T>(ranges, self.discard_bytes).try_for_each(|(_, ranges)| {
                let receive = &mut mailbox.discard_buffer[..ranges[self.rank].len()];
                let scatter = Transfer { send: &[], receive, ranges };
                transport.scatter_gather(vec![scatter], Vec::new(), None)
            })
        })
    }

    /// Matches the other ranks' [`gather`](Self::gather), and sends unspecified values. The root
    /// cannot call this.
    #[cfg(feature = "conv")]
    pub(crate) fn discard_gather<T: Pod>(&self, ranges: RankRanges<'_>) -> Result<()> {
        let mailbox = self.mailbox.borrow();
        self.communicate(|transport| {
            self.list_windows::<T>(ranges, self.discard_bytes).try_for_each(|(_, ranges)| {
                let send = &mailbox.discard_buffer[..ranges[self.rank].len()];
                let gather = Transfer { send, receive: &mut [], ranges };
                transport.scatter_gather(Vec::new(), vec![gather], None)
            })
        })
    }

    pub(crate) fn barrier(&self) -> Result<()> {
        self.communicate(|transport| transport.barrier(&mut || ()))
    }

    /// Runs a scatter and a gather concurrently with `compute`, which must not unwind. Calls of
    /// this endpoint from `compute` fail, since they would be ordered differently on each rank.
    pub(crate) fn overlap_transfers<I: Pod, O: Pod>(
        &self,
        scatter: Operands<'_, I>,
        gather: Operands<'_, O>,
        compute: Option<&mut dyn FnMut()>,
    ) -> Result<()> {
        let scatters = self.split_into_windows(scatter, Collective::Scatter);
        let gathers = self.split_into_windows(gather, Collective::Gather);
        self.communicate(|transport| {
            self.is_overlapping.set(self.rank_count > 1);
            let result = transport.scatter_gather(scatters, gathers, compute);
            self.is_overlapping.set(false);
            result
        })
    }

    pub(super) fn broadcast_from<T: Pod>(&self, source: usize, data: &mut [T]) -> Result<()> {
        self.communicate(|transport| {
            let mut windows = cast_slice_mut(data).chunks_mut(self.discard_bytes);
            windows.try_for_each(|window| transport.broadcast(source, window))
        })
    }

    fn split_into_windows<'a, T: Pod>(
        &self,
        operands: Operands<'a, T>,
        collective: Collective,
    ) -> Vec<Transfer<'a>> {
        let window_bytes = match collective {
            Collective::Scatter | Collective::Gather => self.discard_bytes,
            Collective::Allgather => self.transport.max_collective_bytes(),
        };
        let mut send: &[u8] = cast_slice(operands.send);
        let mut receive: &mut [u8] = cast_slice_mut(operands.receive);
        let mut previous_end = 0;
        let to_transfer = |(window, ranges): (Range<usize>, Vec<Range<usize>>)| {
            let gap_len = window.start - std::mem::replace(&mut previous_end, window.end);
            let (whole, part) = (gap_len..gap_len + window.len(), 0..ranges[self.rank].len());
            let (send_range, receive_range) =
                if collective == Collective::Scatter { (whole, part) } else { (part, whole) };
            // The whole buffer of a scatter or a gather is empty, except on the root.
            let send = send.split_off(..send_range.end).map(|send| &send[send_range.start..]);
            let receive = (receive.split_off_mut(..receive_range.end))
                .map(|receive| &mut receive[receive_range.start..]);
            Transfer {
                send: send.unwrap_or_default(),
                receive: receive.unwrap_or_default(),
                ranges,
            }
        };
        self.list_windows::<T>(operands.ranges, window_bytes).map(to_transfer).collect()
    }

    /// Lists each window that has data: its bytes in the whole buffer, and each rank's bytes in it.
    fn list_windows<T>(
        &self,
        ranges: RankRanges<'_>,
        window_bytes: usize,
    ) -> impl Iterator<Item = (Range<usize>, Vec<Range<usize>>)> {
        let get_byte_range = move |rank| {
            let Range { start, end } = ranges(rank);
            start * size_of::<T>()..end * size_of::<T>()
        };
        let byte_ranges = (0..self.rank_count).map(get_byte_range);
        let total_bytes = byte_ranges.clone().map(|range| range.end).max().unwrap_or(0);
        (0..total_bytes).step_by(window_bytes).filter_map(move |start| {
            let len = window_bytes.min(total_bytes - start);
            let clip = |offset: usize| offset.saturating_sub(start).min(len);
            let ranges: Vec<_> =
                byte_ranges.clone().map(|range| clip(range.start)..clip(range.end)).collect();
            ranges.iter().any(|range| !range.is_empty()).then_some((start..start + len, ranges))
        })
    }
}
