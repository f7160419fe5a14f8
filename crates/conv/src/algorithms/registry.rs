//! The list of algorithms, and the selection among them.

use super::depthwise::Depthwise;
use super::direct::Direct;
use super::frame::FrameKernel;
use super::interface::{ConvAlgorithm, ConvProblem};
use super::pixelwise::Pixelwise;
use super::pointwise_nchw::PointwiseNchw;
use super::subpixel::Subpixel;
use super::winograd::{self, Winograd};
use crate::algorithm::Algorithm;
use crate::driver::Operands;
use crate::filter::{ConvDescriptor, WeightSource};
use std::cmp::Reverse;
use std::mem::discriminant;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use tilework_core::{Error, Result};

/// The static methods of a [`ConvAlgorithm`].
struct Family {
    is_dominant: bool,
    reads_half_precision: bool,
    reads_integers: bool,
    is_applicable: fn(&ConvDescriptor, Algorithm) -> bool,
    pack_weights: fn(&WeightSource<'_>) -> Result<Box<dyn ConvAlgorithm>>,
}

impl Family {
    /// The family that implements `algorithm`.
    fn of(algorithm: Algorithm) -> Self {
        match algorithm {
            Algorithm::Direct => Self::new::<Direct>(),
            Algorithm::Lanewise => Self::new::<Depthwise>(),
            Algorithm::Pixelwise => Self::new::<Pixelwise>(),
            Algorithm::Subpixel => Self::new::<Subpixel>(),
            Algorithm::PointwiseNchw => Self::new::<PointwiseNchw>(),
            Algorithm::Winograd { .. } => Self::new::<Winograd>(),
        }
    }

    fn new<A: ConvAlgorithm + 'static>() -> Self {
        Self {
            is_dominant: A::is_dominant(),
            reads_half_precision: A::reads_half_precision(),
            reads_integers: A::reads_integers(),
            is_applicable: A::is_applicable,
            pack_weights: |source| Ok(Box::new(A::pack_weights(source)?)),
        }
    }
}

fn list_applicable(descriptor: &ConvDescriptor) -> impl Iterator<Item = Algorithm> {
    let algorithms = Algorithm::UNTILED.into_iter().chain(winograd::list_algorithms());
    algorithms.filter(|&algorithm| {
        let Family { reads_integers, is_applicable, .. } = Family::of(algorithm);
        (reads_integers || !descriptor.filter.is_integer()) && is_applicable(descriptor, algorithm)
    })
}

/// The algorithms that, if forced, run on NHWC tensors.
pub(crate) fn list_forcible(descriptor: &ConvDescriptor) -> Vec<Algorithm> {
    let mut algorithms: Vec<_> = list_applicable(descriptor).collect();
    let has_subpixel = algorithms.contains(&Algorithm::Subpixel);
    algorithms.retain(|&algorithm| match algorithm {
        Algorithm::Direct => !has_subpixel,
        _ => algorithm != Algorithm::PointwiseNchw,
    });
    algorithms
}

/// The algorithms that a layer may run, with its weights packed for them.
#[derive(Debug)]
pub(crate) struct AlgorithmSet {
    families: Vec<Box<dyn ConvAlgorithm>>,
    /// At least one of them can run any problem.
    candidates: Vec<Candidate>,
    /// Whether to run the first candidate that accepts a problem, rather than the fastest.
    is_ordered_by_priority: bool,
    shared_bytes: usize,
    /// The [key](selection_key) of the last problem, plus the index of its candidate.
    last_selection: AtomicU64,
}

/// One member of an [`AlgorithmSet`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate {
    algorithm: Algorithm,
    family_index: usize,
}

impl AlgorithmSet {
    /// Packs the weights for the applicable algorithms, or for `forced`.
    pub fn new(mut source: WeightSource<'_>, forced: Option<Algorithm>) -> Result<Self> {
        use Algorithm::{Direct, PointwiseNchw, Subpixel};
        let mut algorithms: Vec<_> = list_applicable(source.descriptor).collect();
        match forced {
            None => {}
            Some(forced) if !algorithms.contains(&forced) => {
                let names: Vec<_> = algorithms.iter().map(Algorithm::to_string).collect();
                let expected =
                    format_args!("one that applies to this layer ({})", names.join(", "));
                return Err(Error::invalid("algorithm", expected, forced));
            }
            Some(Direct) => algorithms.retain(|a| matches!(a, Direct | Subpixel | PointwiseNchw)),
            Some(PointwiseNchw) => algorithms = vec![PointwiseNchw, Direct],
            // The weights may rule out a tile, and the largest one within it then replaces it.
            Some(Algorithm::Winograd { tile: [max_rows, max_columns] }) => {
                let count_outputs = |algorithm: &Algorithm| match *algorithm {
                    Algorithm::Winograd { tile: [rows, columns] } => {
                        (rows <= max_rows && columns <= max_columns).then_some(rows * columns)
                    }
                    other => (other == Direct).then_some(1),
                };
                algorithms.retain(|algorithm| count_outputs(algorithm).is_some());
                algorithms.sort_by_key(|algorithm| Reverse(count_outputs(algorithm)));
            }
            Some(forced) => algorithms = vec![forced],
        }
        if let Some(&dominant) =
            algorithms.iter().find(|&&algorithm| Family::of(algorithm).is_dominant)
        {
            algorithms.retain(|&algorithm| [dominant, Algorithm::Pixelwise].contains(&algorithm));
        }

        source.stores_half_precision =
            algorithms.iter().all(|&algorithm| Family::of(algorithm).reads_half_precision);
        let (mut families, mut candidates) = (Vec::new(), Vec::new());
        for members in algorithms.chunk_by(|a, b| discriminant(a) == discriminant(b)) {
            let family_index = families.len();
            families.push((Family::of(members[0]).pack_weights)(&source)?);
            candidates
                .extend(members.iter().map(|&algorithm| Candidate { algorithm, family_index }));
        }
        Ok(Self {
            families,
            candidates,
            is_ordered_by_priority: matches!(
                forced,
                Some(PointwiseNchw | Algorithm::Winograd { .. })
            ),
            shared_bytes: source.shared_bytes(),
            last_selection: AtomicU64::new(0),
        })
    }

    /// The current size of the packed weights.
    pub fn packed_bytes(&self) -> usize {
        self.shared_bytes + self.families.iter().map(|family| family.packed_bytes()).sum::<usize>()
    }

    /// The algorithm that runs `problem`.
    pub fn select_algorithm(&self, problem: &ConvProblem<'_>) -> Algorithm {
        self.select(problem).algorithm
    }

    /// The cycles of the algorithm that runs `problem`.
    pub fn estimate_cost(&self, problem: &ConvProblem<'_>) -> f64 {
        let Candidate { algorithm, family_index } = self.select(problem);
        self.families[family_index].estimate_cost(problem, algorithm).unwrap_or(f64::INFINITY)
    }

    /// Packs anything that the first call of `problem` would pack.
    pub fn prepare(&self, problem: &ConvProblem<'_>) -> Result<()> {
        let Candidate { algorithm, family_index } = self.select(problem);
        self.families[family_index].prepare(problem, algorithm)
    }

    /// Runs the selected algorithm. It fails only before any output is written.
    ///
    /// # Safety
    /// - The set was created for `problem.descriptor`.
    /// - The shapes of `operands` match the descriptor's channel counts and the problem's axes.
    /// - `problem.is_nchw` implies `operands.is_nchw()`.
    #[inline]
    pub unsafe fn run(&self, problem: &ConvProblem<'_>, operands: Operands<'_>) -> Result<()> {
        // SAFETY: the selected candidate accepts the problem, and the other conditions are the same.
        unsafe { self.run_candidate(self.select(problem), problem, operands) }
    }

    /// A candidate that accepts any problem, and rounds each output the same wherever it is in the
    /// input. There is none if Winograd is forced.
    pub fn find_untiled(&self) -> Option<Candidate> {
        use Algorithm::{Direct, Lanewise, Pixelwise, Subpixel};
        let is_tiled = |algorithm| matches!(algorithm, Algorithm::Winograd { .. });
        if self.is_ordered_by_priority && is_tiled(self.candidates[0].algorithm) {
            return None;
        }
        let find = |algorithm| self.candidates.iter().find(|member| member.algorithm == algorithm);
        [Direct, Lanewise, Subpixel, Pixelwise].into_iter().find_map(find).copied()
    }

    /// # Safety
    /// As for [`Self::run`]. `candidate` is a member of this set that accepts `problem`.
    #[inline]
    pub unsafe fn run_candidate(
        &self,
        candidate: Candidate,
        problem: &ConvProblem<'_>,
        operands: Operands<'_>,
    ) -> Result<()> {
        // SAFETY: the family's weights were packed for the descriptor, and it accepts the problem.
        unsafe { self.families[candidate.family_index].run(problem, candidate.algorithm, operands) }
    }

    /// The candidate's kernel for single outputs of a stream, if it has one.
    #[inline]
    pub fn find_frame_kernel(&self, candidate: Candidate) -> Option<&dyn FrameKernel> {
        self.families[candidate.family_index].as_frame_kernel()
    }

    #[inline]
    fn select(&self, problem: &ConvProblem<'_>) -> Candidate {
        if let [only] = self.candidates[..] {
            return only;
        }
        // For a small layer, the search would take longer than the convolution.
        let (key, last) = (selection_key(problem), self.last_selection.load(Relaxed));
        if key == Some(last & !INDEX_MASK) {
            return self.candidates[(last & INDEX_MASK) as usize];
        }
        let index = self.search(problem);
        if let Some(key) = key.filter(|_| index as u64 <= INDEX_MASK) {
            self.last_selection.store(key | index as u64, Relaxed);
        }
        self.candidates[index]
    }

    /// The index of the best candidate that accepts `problem`.
    fn search(&self, problem: &ConvProblem<'_>) -> usize {
        let mut costs = self.candidates.iter().enumerate().filter_map(|(index, candidate)| {
            let family = &self.families[candidate.family_index];
            Some((index, family.estimate_cost(problem, candidate.algorithm)?))
        });
        let best = match self.is_ordered_by_priority {
            true => costs.next(),
            false => costs.min_by(|(_, a), (_, b)| a.total_cmp(b)),
        };
        best.expect("one candidate accepts every problem").0
    }
}

/// The bits of `last_selection` that hold the candidate's index.
const INDEX_MASK: u64 = 0xff;

/// The problem's input size and layout in the bits above [`INDEX_MASK`], if they fit. It is never 0.
#[inline]
fn selection_key(problem: &ConvProblem<'_>) -> Option<u64> {
    const FIELD_BITS: [u32; 3] = [11, 20, 24];
    let mut key = u64::from(problem.is_nchw);
    for (axis, bit_count) in problem.axes.iter().zip(FIELD_BITS) {
        let len = Some(axis.input() as u64).filter(|len| len >> bit_count == 0)?;
        key = key << bit_count | len;
    }
    Some(key << INDEX_MASK.count_ones())
}
