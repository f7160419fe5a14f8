//! Checking that all ranks make the same call, and that none has failed.
//!
//! A *round* is one allreduce of a fixed size. It carries the worst status of any rank, and the
//! maximum and minimum of the call's hash and of each input dimension. Only if that shows a
//! problem do the ranks exchange text, to build the same error on all of them.

use std::fmt::Display;

use super::Endpoint;
use super::report::{CallDescriptor, Dimension, find_mismatch};
use crate::transport::{ROOT, ValidationWords};
use crate::{Error, Result};

/// The call's hash and up to six dimensions.
const MAX_VALUE_COUNT: usize = 7;

/// Ordered by precedence: a round reports the greatest.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    Ready,
    Failed,
    Panicked,
    Leaving,
}

/// The result of a round, which is the same on all ranks.
struct Round {
    status: Status,
    /// The lowest rank with that status.
    rank: usize,
    /// Each value, if all the ranks that supplied it supplied the same.
    values: [Option<u64>; MAX_VALUE_COUNT],
}

impl Endpoint {
    /// Checks that all ranks are in the same `call`, and that every rank's `result` is `Ok`.
    /// Returns this rank's value, or the same error on every rank.
    pub fn validate<T>(
        &self,
        call: CallDescriptor<'_>,
        result: Result<T, impl Display>,
    ) -> Result<T> {
        self.validate_with_shape(call, [], result).map(|(value, [])| value)
    }

    /// As [`validate`](Self::validate), and in the same round gives every rank the root's `shape`.
    /// The dimensions that another rank supplies must equal the root's.
    pub fn validate_with_shape<T, const N: usize>(
        &self,
        call: CallDescriptor<'_>,
        shape: [Dimension; N],
        result: Result<T, impl Display>,
    ) -> Result<(T, [usize; N])> {
        const { assert!(N < MAX_VALUE_COUNT) };
        match result {
            Ok(value) => {
                let mut root_shape = [0; N];
                self.compare_calls(call, &shape, &mut root_shape)?;
                Ok((value, root_shape))
            }
            Err(error) => Err(self.report_status(Status::Failed, &error.to_string())),
        }
    }

    /// Replaces a validation after a caught panic, and poisons every rank's endpoint.
    pub(crate) fn report_panic(&self, message: &str) {
        self.report_status(Status::Panicked, message);
    }

    /// Ends this rank's participation. The other ranks' current or next call returns
    /// [`Error::Left`]. During a panic it aborts the job instead.
    pub(crate) fn leave(&self) {
        if std::thread::panicking() {
            self.transport.abort();
        } else {
            self.report_status(Status::Leaving, "");
        }
    }

    fn report_status(&self, status: Status, message: &str) -> Error {
        let round = self.run_round(status, []);
        match round.and_then(|round| self.check_status(&round, message)) {
            Err(error) => error,
            Ok(()) => unreachable!("the round includes this rank's status, which is not `Ready`"),
        }
    }

    fn compare_calls(
        &self,
        call: CallDescriptor<'_>,
        shape: &[Dimension],
        root_shape: &mut [usize],
    ) -> Result<()> {
        let dimensions = shape.iter().map(|dimension| dimension.value.map(|value| value as u64));
        let values = || [Some(call.compute_hash())].into_iter().chain(dimensions.clone());
        let mut round = self.run_round(Status::Ready, values())?;
        self.check_status(&round, "")?;

        let is_match = round.values[..=shape.len()].iter().all(Option::is_some);
        if !is_match {
            round = self.run_round(Status::Ready, values().filter(|_| self.is_root()))?;
        }
        for (dimension, value) in root_shape.iter_mut().zip(&round.values[1..]) {
            *dimension = value.unwrap_or_default() as usize;
        }
        if is_match { Ok(()) } else { self.compare_reports(call, shape, root_shape) }
    }

    /// Finds the lowest rank whose call differs from the root's.
    fn compare_reports(
        &self,
        call: CallDescriptor<'_>,
        shape: &[Dimension],
        root_shape: &[usize],
    ) -> Result<()> {
        let fill_in = |(dimension, &root_value): (&Dimension, _)| Dimension {
            value: dimension.value.or(Some(root_value)),
            ..*dimension
        };
        let report = call.to_report(&Vec::from_iter(shape.iter().zip(root_shape).map(fill_in)));
        let root_report = self.broadcast_text(ROOT, &report)?;
        let status = match find_mismatch(&root_report, self.rank, &report) {
            Some(_) => Status::Failed,
            None => Status::Ready,
        };
        let Round { rank, .. } = self.run_round(status, [])?;
        find_mismatch(&root_report, rank, &self.broadcast_text(rank, &report)?).map_or(Ok(()), Err)
    }

    /// Converts a round's status to an error. `message` is this rank's own, if it has one.
    fn check_status(&self, &Round { status, rank, .. }: &Round, message: &str) -> Result<()> {
        let fetch_message = || self.broadcast_text(rank, message);
        let fatal_error = match status {
            Status::Ready => return Ok(()),
            Status::Failed => return Err(Error::Failed { rank, message: fetch_message()? }),
            Status::Panicked => Error::Panicked { rank, message: fetch_message()? },
            Status::Leaving => Error::Left { rank },
        };
        // All ranks are here, and will not communicate again.
        self.drain_messages().map_err(|error| self.poison(error))?;
        Err(self.poison(fatal_error))
    }

    fn run_round(
        &self,
        status: Status,
        values: impl IntoIterator<Item = Option<u64>>,
    ) -> Result<Round> {
        // `i64::MIN` is the identity of the reduction, and the maximum of `!x` is `!min(x)`.
        let mut words: ValidationWords = [i64::MIN; _];
        let [status_word, _, value_words @ ..] = &mut words;
        *status_word = (status as i64) << 32 | i64::from(!(self.rank as u32));
        for (pair, value) in value_words.as_chunks_mut().0.iter_mut().zip(values) {
            if let Some(value) = value.map(u64::cast_signed) {
                *pair = [value, !value];
            }
        }

        let [status_word, _, value_words @ ..] = self.allreduce_max(words)?;
        let statuses = [Status::Ready, Status::Failed, Status::Panicked, Status::Leaving];
        let get_common_value = |index: usize| {
            let [max, inverted_min] = value_words.as_chunks().0[index];
            (max == !inverted_min).then_some(max.cast_unsigned())
        };
        Ok(Round {
            status: statuses[(status_word >> 32) as usize],
            rank: !(status_word as u32) as usize,
            values: std::array::from_fn(get_common_value),
        })
    }

    fn broadcast_text(&self, source: usize, text: &str) -> Result<String> {
        let mut byte_count = [text.len()];
        self.broadcast_from(source, &mut byte_count)?;
        let mut bytes = text.as_bytes().to_vec();
        bytes.resize(byte_count[0], 0);
        self.broadcast_from(source, &mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}
