//! A built network, on slices of images and logits.

use super::{IMAGE_LEN, IMAGE_SIZE};
use anyhow::{Result, ensure};
use tilework_graph::{Profile, Tensor, TensorView};

/// A classifier, with its weights packed. Any number of threads can run it at once.
pub struct Network {
    pub(super) graph: tilework_graph::Model,
    pub(super) weight_bytes: usize,
}

impl Network {
    /// Classifies [normalised](super::normalize_pixels) images into
    /// [`CLASS_COUNT`](super::CLASS_COUNT) logits each. Later calls reuse `outputs`.
    pub fn forward(
        &self,
        images: &[f32],
        outputs: &mut Vec<Tensor>,
        logits: &mut [f32],
    ) -> Result<()> {
        self.graph.forward_into(&[view_images(images)?], outputs)?;
        let results: &[f32] = outputs[0].as_slice()?;
        let (expected, actual) = (results.len(), logits.len());
        ensure!(actual == expected, "logits: expected {expected} elements, got {actual}");
        logits.copy_from_slice(results);
        Ok(())
    }

    /// Classifies `images`, and times each layer.
    pub fn profile(&self, images: &[f32]) -> Result<Profile> {
        Ok(self.graph.profile(&[view_images(images)?])?)
    }

    /// The size of the checkpoint's tensors, in bytes.
    pub fn weight_bytes(&self) -> usize {
        self.weight_bytes
    }

    /// The size of the layers' packed weights, in bytes.
    pub fn packed_bytes(&self) -> usize {
        self.graph.packed_bytes()
    }
}

fn view_images(images: &[f32]) -> Result<TensorView<'_>> {
    Ok(TensorView::new(images, &[images.len() / IMAGE_LEN, IMAGE_SIZE, IMAGE_SIZE, 3])?)
}
