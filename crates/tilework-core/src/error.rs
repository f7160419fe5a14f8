//! The one error type of all Tilework crates.

use std::fmt::Display;
use tilework_simd::IsaError;

/// The result of a fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. A call that fails leaves its output unmodified.
///
/// Every Tilework crate's `Error` is this type.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A slice's length does not match its shape.
    #[error("{argument}: expected {expected} elements, got {actual}")]
    Length {
        /// The slice's name.
        argument: &'static str,
        /// The length that the shape implies.
        expected: usize,
        /// The slice's length.
        actual: usize,
    },
    /// A tensor's shape does not match the layer or the other operands.
    #[error("{argument}: expected {expected}, got {actual}")]
    Shape {
        /// The tensor's name.
        argument: &'static str,
        /// The required shape.
        expected: String,
        /// The tensor's shape.
        actual: String,
    },
    /// An argument is outside its valid range.
    #[error("{argument}: expected {expected}, got {actual}")]
    Invalid {
        /// The argument's name.
        argument: &'static str,
        /// The accepted values.
        expected: String,
        /// The argument's value.
        actual: String,
    },
    /// An argument contradicts another one.
    #[error("{argument}: {reason}")]
    Conflict {
        /// The argument's name.
        argument: &'static str,
        /// The other argument, and the values of both.
        reason: String,
    },
    /// An argument is meaningful, but is not implemented or exceeds a documented limit.
    #[error("{argument}: {reason}")]
    Unsupported {
        /// The argument's name.
        argument: &'static str,
        /// What is not supported, and the alternative or limit.
        reason: String,
    },
    /// A parameter of a layer is NaN or infinite.
    #[error("{argument}: the value at index {index} is NaN or infinite")]
    NonFinite {
        /// The slice's name.
        argument: &'static str,
        /// The index of the first such element.
        index: usize,
    },
    /// A tensor's size in bytes exceeds `isize::MAX`.
    #[error("{argument}: the size of the shape {shape:?} overflows the address space")]
    Overflow {
        /// The tensor's name.
        argument: &'static str,
        /// The factors of its element count.
        shape: Vec<usize>,
    },
    /// The allocator failed.
    #[error("{argument}: cannot allocate {bytes} bytes")]
    OutOfMemory {
        /// What the memory was for.
        argument: &'static str,
        /// The size of the request.
        bytes: usize,
    },
    /// An error in one part of a larger object, such as one layer of a stack.
    #[error("{context}: {error}")]
    Context {
        /// The part.
        context: String,
        /// The error in it.
        error: Box<Error>,
    },
    /// One rank's arguments were invalid, or its work failed. All ranks get this error.
    #[error("rank {rank} failed: {message}")]
    Failed {
        /// The lowest rank that failed.
        rank: usize,
        /// That rank's own error.
        message: String,
    },
    /// One rank's call, layer or settings differ from the root's. All ranks get this error.
    #[error("rank {rank} differs from the root in `{setting}`: expected {expected}, got {actual}")]
    Mismatch {
        /// The lowest rank that differs.
        rank: usize,
        /// The first setting that differs.
        setting: String,
        /// The root's value.
        expected: String,
        /// That rank's value.
        actual: String,
    },
    /// A rank dropped its world while the others still needed it. Every later call fails too.
    #[error("rank {rank} has left the world")]
    Left {
        /// The rank that left.
        rank: usize,
    },
    /// A layer panicked on one rank. Every later call of the world fails too.
    #[error("rank {rank} panicked: {message}")]
    Panicked {
        /// The lowest rank that panicked.
        rank: usize,
        /// The panic's message.
        message: String,
    },
    /// A point-to-point message differs in length from the receive buffer.
    #[error("rank {rank} sent {actual} bytes, but the receive buffer has {expected}")]
    MessageLength {
        /// The sender.
        rank: usize,
        /// The length of the receive buffer, in bytes.
        expected: usize,
        /// The length of the message, in bytes.
        actual: usize,
    },
    /// The layer of `BatchRunner::run` called the world while transfers were in flight.
    #[error("the world cannot be called from the layer of `BatchRunner::run`")]
    NestedCall,
    /// A world was called after MPI had been finalized.
    #[error("MPI has been finalized; drop the `World` before the `Universe`")]
    MpiFinalized,
    /// The ranks or their threads could not be started.
    #[error("cannot start the world: {reason}")]
    Start {
        /// The cause.
        reason: String,
    },
}

#[doc(hidden)]
impl Error {
    /// An [`Error::Shape`].
    #[cold]
    pub fn shape(argument: &'static str, expected: impl Display, actual: impl Display) -> Self {
        Self::Shape { argument, expected: expected.to_string(), actual: actual.to_string() }
    }

    /// An [`Error::Invalid`].
    #[cold]
    pub fn invalid(argument: &'static str, expected: impl Display, actual: impl Display) -> Self {
        Self::Invalid { argument, expected: expected.to_string(), actual: actual.to_string() }
    }

    /// An [`Error::Conflict`].
    #[cold]
    pub fn conflict(argument: &'static str, reason: impl Display) -> Self {
        Self::Conflict { argument, reason: reason.to_string() }
    }

    /// An [`Error::Unsupported`].
    #[cold]
    pub fn unsupported(argument: &'static str, reason: impl Display) -> Self {
        Self::Unsupported { argument, reason: reason.to_string() }
    }

    /// An [`Error::Overflow`].
    #[cold]
    pub fn overflow(argument: &'static str, shape: &[usize]) -> Self {
        Self::Overflow { argument, shape: shape.to_vec() }
    }

    /// An [`Error::Start`].
    #[cold]
    pub fn start(reason: impl Display) -> Self {
        Self::Start { reason: reason.to_string() }
    }

    /// This error inside an [`Error::Context`].
    #[cold]
    pub fn context(self, context: impl Display) -> Self {
        Self::Context { context: context.to_string(), error: Box::new(self) }
    }
}

impl From<IsaError> for Error {
    #[cold]
    fn from(IsaError { expected, actual }: IsaError) -> Self {
        Self::Invalid { argument: "isa", expected, actual }
    }
}
