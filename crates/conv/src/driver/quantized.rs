//! Staging quantised tensors: encoding each block's input, and converting its results.

use super::staging::{OutputPhase, Selection};
use im2col::{Dims, PaddingMode, RawImages, for_each_pixel_run};
use tilework_core::ResolvedResidual;
use tilework_core::epilogue::QuantizedEpilogue;
use tilework_core::memory::Workspace;
use tilework_core::quantized::{Conversion, ElementFormat, InputEncoder, TypedMatrix};

/// A tensor whose element type is known only at run time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TypedImages {
    /// The first byte of each element. The strides are in bytes.
    bytes: RawImages<u8>,
    format: ElementFormat,
}

impl TypedImages {
    /// `T` has the size of an element in `format`.
    #[inline]
    pub fn new<T>(images: RawImages<T>, format: ElementFormat) -> Self {
        debug_assert_eq!(size_of::<T>(), format.element_bytes());
        Self { bytes: images.to_bytes(), format }
    }
}

/// What converts an operator's results to the output.
#[derive(Clone, Copy, Debug)]
pub(crate) enum OutputStage<'a> {
    /// For the sums of a convolution.
    Epilogue(QuantizedEpilogue<'a>),
    /// For f32 values in units of the input's scale, which pooling gives.
    Rescale,
}

/// The tensors of a quantised call.
///
/// They are *valid* if the output is writable by this call alone, the others are readable, and the
/// residual has the output's shape, and either is the output or does not overlap it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QuantizedOperands<'a> {
    pub input: RawImages<u8>,
    pub encoder: InputEncoder,
    /// The input channels of a group. Each group starts a word.
    pub group_inputs: usize,
    pub stage: OutputStage<'a>,
    pub residual: Option<ResolvedResidual<TypedImages>>,
    pub output: TypedImages,
}

impl QuantizedOperands<'_> {
    /// The shapes of the input and the output, with words as their channels.
    #[inline]
    pub(super) fn word_shapes(&self) -> [Dims<usize>; 2] {
        let group_count = self.input.shape.channels / self.group_inputs;
        let channels = group_count * self.encoder.encoding.count_words(self.group_inputs);
        [Dims { channels, ..self.input.shape }, self.output.bytes.shape]
    }

    /// As [`Selection::gather`], for a `footprint` whose channels are the words of whole groups.
    ///
    /// # Safety
    /// The operands are valid, and the selected samples and groups are within the input.
    pub(super) unsafe fn gather(
        &self,
        footprint: &Selection,
        mode: PaddingMode,
        workspace: &mut Workspace<'_>,
    ) -> RawImages {
        let Self { input, encoder, group_inputs, .. } = self;
        let staged =
            footprint.allocate_padded(input.shape, mode, encoder.padding_byte(), workspace);
        let group_words = encoder.encoding.count_words(*group_inputs);
        let [start, end] = [footprint.channels.start, footprint.channels.end]
            .map(|word| word / group_words * group_inputs);
        // Groups that fill their last words are encoded together.
        let is_dense = group_inputs.is_multiple_of(encoder.encoding.word_channels());
        let run_len = if is_dense { end - start } else { *group_inputs };
        let channels = Selection { channels: start..end, ..footprint.clone() };
        channels.for_each_box(input, &staged, mode, |source, target| {
            for_each_pixel_run(source.shape, &[source.strides, target.strides], |index, len| {
                for (run, first) in (0..end - start).step_by(run_len).enumerate() {
                    let bytes = source.to_matrix(index, len).block(0..len, first..first + run_len);
                    let words = target.at(Dims { channels: run * group_words, ..index });
                    // SAFETY: each box is within its tensor, and the workspace overlaps no operand.
                    unsafe { encoder.encode(bytes, words, target.strides.width) };
                }
            })
        });
        staged
    }

    /// As [`Selection::scatter`], through the output stage. It leaves `staged` unspecified.
    ///
    /// # Safety
    /// - The operands are valid, and `staged` is a live result of [`Selection::allocate`].
    /// - `selection` is within the output, or within its `phase`, and is writable by this thread alone.
    pub(super) unsafe fn scatter(
        &self,
        selection: &Selection,
        staged: &RawImages,
        phase: Option<OutputPhase>,
    ) {
        let select = |tensor: TypedImages| phase.map_or(tensor.bytes, |p| p.select(tensor.bytes));
        let output = select(self.output);
        let residual = self.residual.map_or(output, |residual| select(residual.tensor));
        selection.for_each_box_origin(output.shape, PaddingMode::Zeros, |origin, first, shape| {
            let results = staged.block(first, shape);
            let [output, residual] = [output, residual].map(|tensor| tensor.block(origin, shape));
            let strides = [results.strides, output.strides, residual.strides];
            for_each_pixel_run(shape, &strides, |index, len| {
                let to_matrix = |tensor: RawImages<u8>, format| TypedMatrix {
                    bytes: tensor.to_matrix(index, len),
                    format,
                };
                let (results, target) =
                    (results.to_matrix(index, len), to_matrix(output, self.output.format));
                let addend = self.residual.map(|r| r.map(|r| to_matrix(residual, r.format)));
                // SAFETY: all matrices are the same part of the selection.
                unsafe {
                    match self.stage {
                        OutputStage::Epilogue(epilogue) => {
                            epilogue.apply(results, origin.channels, addend, target)
                        }
                        OutputStage::Rescale => Conversion {
                            source_scale: self.encoder.quantization.scale,
                            ..Conversion::new(TypedMatrix::new(results, ElementFormat::F32), target)
                        }
                        .run(self.encoder.backend),
                    }
                }
            })
        });
    }
}
