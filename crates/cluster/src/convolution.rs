//! A convolution whose batch is partitioned over the ranks.

use std::cell::RefCell;

use conv::kind::{Dim2, Direction, Forward, Rank};
use conv::replication::{list_settings, list_tensors_mut, widen_weights};
use conv::{BatchShape, Conv, ConvBuilder, Images, ImagesBuf, Layout};
use im2col::Dims;
use tilework_core::check;
use tilework_core::memory::try_zeroed_vec;

use crate::endpoint::{CallDescriptor, Dimension, LayerId, Setting};
use crate::{BatchRunner, Error, Result, World};

/// A [`conv::Conv2d`] on all ranks of a world.
pub type DistributedConv2d<'w> = DistributedConv<'w, Dim2, Forward>;

/// A 1-D, 2-D or 3-D convolution on all ranks of a world, bitwise identical to one process. Each
/// rank holds all the filters, and computes its part of every batch.
///
/// ```
/// use cluster::{DistributedConv2d, World};
/// use conv::{Conv2d, Images};
///
/// let shapes = World::spawn(2, |world| {
///     // Only the root has any data.
///     let ones = |len| vec![1.0; if world.is_root() { len } else { 0 }];
///     let (filters, x) = (ones(8 * 3 * 3 * 3), ones(5 * 16 * 16 * 3));
///
///     let layer = Conv2d::builder(&filters, [8, 3, 3, 3]).stride(2).padding(1);
///     let layer = DistributedConv2d::build(world, layer)?;
///     let x = world.check(world.is_root().then(|| Images::nhwc(&x, [5, 16, 16, 3])).transpose())?;
///     Ok::<_, cluster::Error>(layer.forward(x)?.map(|y| y.shape().size()))
/// })?;
/// assert_eq!(shapes, [Ok(Some([8, 8])), Ok(None)]);
/// # Ok::<(), cluster::Error>(())
/// ```
#[derive(Debug)]
pub struct DistributedConv<'w, R: Rank, D: Direction> {
    world: &'w World,
    id: LayerId,
    local: Conv<R, D>,
    /// Retained for its buffers.
    runner: RefCell<BatchRunner<'w>>,
}

const BUILD_CALL: &str = "DistributedConv::build";

impl<'w, R: Rank, D: Direction> DistributedConv<'w, R, D> {
    /// Builds the layer on all ranks, which call this with the same shape and settings.
    ///
    /// The root's weights, bias and batch norm are broadcast once, so the other ranks may pass
    /// empty slices for theirs. Ranks with different instruction sets get an error: on mixed
    /// machines, force one with the builder's `isa`.
    pub fn build(world: &'w World, builder: ConvBuilder<'_, R, D>) -> Result<Self> {
        let unquoted_settings: Vec<_> = (list_settings(&builder).into_iter())
            .map(|(name, value)| (name, std::fmt::from_fn(move |f| f.write_str(&value))))
            .collect();
        let mut settings: Vec<Setting<'_>> =
            vec![("axes", &R::AXIS_COUNT), ("transposed", &D::IS_TRANSPOSED)];
        settings.extend(unquoted_settings.iter().map(|(name, value)| (*name, value as _)));

        // Rebinding shortens the builder's lifetime to that of the local tensors.
        let (mut widened_weights, mut builder) = (Default::default(), builder);
        world.agree(BUILD_CALL, &settings, widen_weights(&mut builder, &mut widened_weights))?;
        let tensors = list_tensors_mut(&mut builder);
        let root_tensors = broadcast_tensors(world, &tensors)?;
        for (tensor, root_tensor) in tensors.into_iter().zip(&root_tensors) {
            *tensor = root_tensor;
        }
        let local = world.agree(BUILD_CALL, &[], builder.build())?;
        let runner = RefCell::new(BatchRunner::new(world, 0, 0));
        Ok(Self { world, id: world.endpoint.allocate_layer_id(), local, runner })
    }

    /// Runs the root's batch, and gives the root the result in the same layout.
    ///
    /// The other ranks pass `None`. If they pass images, only their shape and layout are used, and
    /// must equal the root's.
    pub fn forward<'x>(
        &self,
        x: impl Into<Option<Images<'x, f32, R::Shape>>>,
    ) -> Result<Option<ImagesBuf<f32, R::Shape>>> {
        let x = x.into();
        let mut y = (x.filter(|_| self.world.is_root()))
            .map(|x| ImagesBuf::zeros(self.local.output_shape(x.shape())?, x.layout()))
            .transpose();
        let output = match &mut y {
            Ok(y) => Ok(y.as_mut().map_or(&mut [][..], ImagesBuf::as_mut_slice)),
            Err(error) => Err(error.clone()),
        };
        self.run_from_root("DistributedConv::forward", x, output)?;
        y
    }

    /// As [`forward`](Self::forward), into the root's `output`. The other ranks' is not used.
    /// If a rank runs out of memory, all ranks get its error, and `output` may be partly written.
    pub fn forward_into<'x>(
        &self,
        x: impl Into<Option<Images<'x, f32, R::Shape>>>,
        output: &mut [f32],
    ) -> Result<()> {
        self.run_from_root("DistributedConv::forward_into", x.into(), Ok(output))
    }

    /// Runs each rank's own images, any number of them, into its own `output`. No data moves.
    pub fn forward_resident(&self, x: Images<'_, f32, R::Shape>, output: &mut [f32]) -> Result<()> {
        const CALL: &str = "DistributedConv::forward_resident";
        let sample = (with_batch(x.shape(), 1), x.layout());
        let settings: [Setting<'_>; _] = [("layer", &self.id), ("shape and layout", &sample)];
        self.world.agree(CALL, &settings, self.check_output(x.shape(), output))?;
        self.world.agree(CALL, &[], self.local.forward_into(x, output))
    }

    /// This rank's copy of the layer, for its output shape and its algorithm.
    pub fn local(&self) -> &Conv<R, D> {
        &self.local
    }

    /// `output` is an error if the root could not allocate it.
    fn run_from_root(
        &self,
        name: &str,
        x: Option<Images<'_, f32, R::Shape>>,
        output: Result<&mut [f32]>,
    ) -> Result<()> {
        let root_x = x.filter(|_| self.world.is_root());
        let prepared = output.and_then(|output| match root_x {
            Some(x) => {
                self.check_output(x.shape(), output)?;
                // A scatter needs a contiguous buffer.
                let contiguous_copy = x.as_slice().is_none().then(|| x.to_layout(x.layout()));
                Ok((contiguous_copy.transpose()?, output))
            }
            None if self.world.is_root() => Err(Error::invalid("x", "images on the root", "None")),
            None => Ok((None, output)),
        });
        let settings: [Setting<'_>; _] = [("layer", &self.id)];
        let call =
            CallDescriptor { name, protocol: "DistributedConv::forward", settings: &settings };
        let ((contiguous_copy, output), [batch, depth, height, width, channels, is_nchw]) =
            self.world.endpoint.validate_with_shape(call, list_dimensions(x), prepared)?;
        // The size of a sample can overflow only if there is none.
        if batch == 0 {
            return Ok(());
        }

        let layout = if is_nchw == 1 { Layout::Nchw } else { Layout::Nhwc };
        let sample = R::Shape::from_dims(Dims { batch: 1, depth, height, width, channels });
        let output_len = count_elements(self.local.output_shape(sample)?)?;
        let input = (contiguous_copy.as_ref().map(ImagesBuf::as_slice))
            .or_else(|| root_x?.as_slice())
            .unwrap_or_default();
        let mut runner = self.runner.borrow_mut();
        runner.set_sample_lengths(count_elements(sample)?, output_len);
        runner.run_validated(call.protocol, batch, input, output, |x, y| {
            let shape = with_batch(sample, y.len() / output_len);
            self.local.forward_into(Images::new(x, shape, layout)?, y)
        })
    }

    fn check_output(&self, input_shape: R::Shape, output: &[f32]) -> Result<()> {
        let expected = count_elements(self.local.output_shape(input_shape)?)?;
        check::length("output", &[expected], output.len())
    }
}

/// Returns copies of the root's `tensors`. All ranks have the same number of them.
fn broadcast_tensors(world: &World, tensors: &[&mut &[f32]]) -> Result<Vec<Vec<f32>>> {
    let mut lengths: Vec<_> = tensors.iter().map(|tensor| tensor.len()).collect();
    world.endpoint.broadcast(&mut lengths)?;
    let copies = lengths.into_iter().map(|len| try_zeroed_vec("weights", len));
    let mut copies = world.agree(BUILD_CALL, &[], copies.collect::<Result<Vec<_>>>())?;
    for (copy, tensor) in copies.iter_mut().zip(tensors) {
        if world.is_root() {
            copy.copy_from_slice(tensor);
        }
        world.endpoint.broadcast(copy)?;
    }
    Ok(copies)
}

fn with_batch<S: BatchShape>(shape: S, batch: usize) -> S {
    S::from_dims(Dims { batch, ..shape.to_dims() })
}

fn count_elements(shape: impl BatchShape) -> Result<usize> {
    let Dims { batch, depth, height, width, channels } = shape.to_dims();
    check::size("x", &[batch, depth, height, width, channels])
}

fn list_dimensions(x: Option<Images<'_, f32, impl BatchShape>>) -> [Dimension; 6] {
    let dims = x.map(|x| x.shape().to_dims());
    [
        Dimension { name: "batch", value: dims.map(|dims| dims.batch) },
        Dimension { name: "depth", value: dims.map(|dims| dims.depth) },
        Dimension { name: "height", value: dims.map(|dims| dims.height) },
        Dimension { name: "width", value: dims.map(|dims| dims.width) },
        Dimension { name: "channels", value: dims.map(|dims| dims.channels) },
        Dimension { name: "is_nchw", value: x.map(|x| usize::from(x.layout() == Layout::Nchw)) },
    ]
}
