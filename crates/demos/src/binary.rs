//! Xilinx's binary CIFAR-10 classifier, from the parameter files of BNN-PYNQ's `cnvW1A1`.
//!
//! Six unpadded 3×3 convolutions, with 2×2 max pooling after the second and the fourth, precede
//! three dense layers. The first layer takes 8-bit pixels, and all the others take bits.

use anyhow::{Context, Result, ensure};
use conv::Conv2d;
use rayon::prelude::*;
use std::fs;
use std::path::Path;
use xnor_conv::{BinaryConv2d, BinaryLinear, BitMaxPool2d, Images, Sign, WeightOrder};

/// CIFAR-10's classes.
pub const LABELS: [&str; 10] =
    ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"];
/// The height and width of an image, in pixels.
pub const IMAGE_SIZE: usize = 32;

/// An image in CIFAR's format: planar RGB.
pub type Image = [u8; 3 * IMAGE_SIZE * IMAGE_SIZE];
/// For each class, how many of the last layer's bits match its weights.
pub type Scores = [i32; LABELS.len()];

/// The images per forward call: few enough for the activations to stay in cache.
const BATCH_SIZE: usize = 8;

/// The file layout of a layer's parameters.
#[derive(Clone, Copy)]
pub struct LayerFormat {
    /// The output channels.
    pub outputs: usize,
    /// The weights per output channel.
    pub depth: usize,
    /// The files over which the output channels are distributed round-robin.
    pub file_count: usize,
    /// The weights in each 64-bit word.
    pub bits_per_word: usize,
}

/// The network's layers. The last has no thresholds, and only its first outputs are classes.
pub const LAYERS: [LayerFormat; 9] = {
    const fn layer(
        outputs: usize,
        depth: usize,
        file_count: usize,
        bits_per_word: usize,
    ) -> LayerFormat {
        LayerFormat { outputs, depth, file_count, bits_per_word }
    }
    [
        layer(64, 9 * 3, 16, 3),
        layer(64, 9 * 64, 32, 32),
        layer(128, 9 * 64, 16, 32),
        layer(128, 9 * 128, 16, 32),
        layer(256, 9 * 128, 4, 32),
        layer(256, 9 * 256, 1, 32),
        layer(512, 256, 1, 4),
        layer(512, 512, 1, 8),
        layer(64, 512, 4, 1),
    ]
};

struct ParameterFiles<'a>(&'a Path);

impl ParameterFiles<'_> {
    /// Reads a layer's words in output order. File `p` has outputs `p`, `p + file_count` and so on.
    fn read_words(&self, layer: usize, kind: &str, words_per_output: usize) -> Result<Vec<i64>> {
        let LayerFormat { outputs, file_count, .. } = LAYERS[layer];
        let mut words = vec![0; outputs * words_per_output];
        for file in 0..file_count {
            let path = self.0.join(format!("{layer}-{file}-{kind}.bin"));
            let bytes =
                fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
            let expected = size_of_val(&*words) / file_count;
            ensure!(
                bytes.len() == expected,
                "{}: expected {expected} bytes, got {}",
                path.display(),
                bytes.len()
            );
            let destinations =
                words.chunks_mut(words_per_output).skip(file).step_by(file_count).flatten();
            destinations
                .zip(bytes.as_chunks().0)
                .for_each(|(word, &bytes)| *word = i64::from_le_bytes(bytes));
        }
        Ok(words)
    }

    /// Reads a layer's weights as ±1, in OHWI order.
    fn read_weights(&self, layer: usize) -> Result<Vec<f32>> {
        let LayerFormat { depth, bits_per_word, .. } = LAYERS[layer];
        let signs = |word: i64| {
            (0..bits_per_word).map(move |bit| if word >> bit & 1 == 1 { 1.0 } else { -1.0 })
        };
        Ok(self
            .read_words(layer, "weights", depth / bits_per_word)?
            .into_iter()
            .flat_map(signs)
            .collect())
    }

    /// Converts a layer's thresholds to a bias, so that an output is positive iff it exceeds its
    /// threshold. Layer 0's thresholds apply to twice the dot product, the others' to the popcount.
    fn read_bias(&self, layer: usize) -> Result<Vec<f32>> {
        let max_negative_dot = |threshold: i64| match layer {
            0 => threshold.div_euclid(2) as f32,
            _ => 2.0 * threshold as f32 - LAYERS[layer].depth as f32,
        };
        Ok(self
            .read_words(layer, "thres", 1)?
            .into_iter()
            .map(|t| -max_negative_dot(t) - 0.5)
            .collect())
    }
}

/// The built network.
pub struct Network {
    stem: Conv2d,
    convolutions: Vec<BinaryConv2d>,
    pool: BitMaxPool2d,
    dense: Vec<BinaryLinear>,
    head: BinaryLinear,
}

impl Network {
    /// Reads the files `L-p-weights.bin` and `L-p-thres.bin` in `directory`.
    pub fn load(directory: &Path) -> Result<Self> {
        let files = ParameterFiles(directory);
        let weight_shape = |layer: usize| [LAYERS[layer].outputs, 3, 3, LAYERS[layer].depth / 9];
        let convolution = |layer| {
            let (weights, bias) = (files.read_weights(layer)?, files.read_bias(layer)?);
            let builder = BinaryConv2d::builder(&weights, weight_shape(layer));
            Ok(builder.weight_order(WeightOrder::Ohwi).bias(&bias).build()?)
        };
        let dense = |layer: usize| {
            let shape = [LAYERS[layer].outputs, LAYERS[layer].depth];
            Ok(BinaryLinear::builder(&files.read_weights(layer)?, shape)
                .bias(&files.read_bias(layer)?)
                .build()?)
        };
        let head = [LABELS.len(), LAYERS[8].depth];
        Ok(Self {
            stem: Conv2d::builder(&files.read_weights(0)?, weight_shape(0))
                .weight_order(WeightOrder::Ohwi)
                .bias(&files.read_bias(0)?)
                .build()?,
            convolutions: (1..6).map(convolution).collect::<Result<_>>()?,
            pool: BitMaxPool2d::builder(2).build()?,
            dense: (6..8).map(dense).collect::<Result<_>>()?,
            head: BinaryLinear::builder(&files.read_weights(8)?[..head[0] * head[1]], head)
                .build()?,
        })
    }

    /// Computes the scores of any number of images, on the current rayon pool.
    pub fn compute_scores(&self, images: &[Image]) -> Result<Vec<Scores>> {
        let batches: Result<Vec<_>> =
            images.par_chunks(BATCH_SIZE).map(|batch| self.forward_batch(batch)).collect();
        Ok(batches?.concat())
    }

    fn forward_batch(&self, images: &[Image]) -> Result<Vec<Scores>> {
        let quantized: [f32; 256] = std::array::from_fn(|pixel| {
            ((pixel as f64 / 255.0 * 2.0 - 1.0) * 128.0 + 0.5).floor().min(127.0) as f32
        });
        let pixel = |image: &Image, index: usize| {
            [0, 1, 2].map(|c| quantized[usize::from(image[c * IMAGE_SIZE * IMAGE_SIZE + index])])
        };
        let x: Vec<_> = images
            .iter()
            .flat_map(|image| (0..IMAGE_SIZE * IMAGE_SIZE).map(|index| pixel(image, index)))
            .collect();
        let x = Images::nhwc(x.as_flattened(), [images.len(), IMAGE_SIZE, IMAGE_SIZE, 3])?;

        let mut bits = Sign::new().forward(&self.stem.forward(x)?)?;
        for (layer, convolution) in (1..).zip(&self.convolutions) {
            bits = convolution.signs(&bits)?;
            if layer == 1 || layer == 3 {
                bits = self.pool.forward(&bits)?;
            }
        }
        for dense in &self.dense {
            bits = dense.signs(&bits)?;
        }
        let to_popcount = |dot: i32| (dot + self.head.in_features() as i32) / 2;
        Ok(self
            .head
            .dots(&bits)?
            .as_chunks()
            .0
            .iter()
            .map(|dots: &Scores| dots.map(to_popcount))
            .collect())
    }
}
