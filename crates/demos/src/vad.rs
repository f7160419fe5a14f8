//! Silero's voice activity detector, for 16 kHz audio.

use crate::tensors::TensorFile;
use anyhow::Result;
use conv::{Activation, Conv1d, Images};
use lstm_mpi::{CellWeights, Lstm, Sequences};
use std::ops::Range;

/// The sample rate, in Hz.
pub const SAMPLE_RATE: u32 = 16_000;
/// The samples between the starts of consecutive frames.
pub const HOP_LEN: usize = 512;

/// The samples of left context at the start of a frame, and of reflection padding at its end.
const CONTEXT_LEN: usize = 64;
const FRAME_LEN: usize = CONTEXT_LEN + HOP_LEN + CONTEXT_LEN;
const BIN_COUNT: usize = 129;
const HIDDEN_SIZE: usize = 128;
/// The frames per forward call: enough to amortise reading the weights, few enough to fit L2.
const BATCH_SIZE: usize = 96;

/// An STFT, a convolutional encoder, an LSTM and a sigmoid head.
pub struct Detector {
    stft: Conv1d,
    encoder: Vec<Conv1d>,
    lstm: Lstm,
    head: Conv1d,
}

impl Detector {
    /// Builds the network from `silero_vad_16k.safetensors`.
    pub fn new(file: &TensorFile) -> Result<Self> {
        let build_conv =
            |name: &str, shape: [usize; 3], stride: usize, activation| -> Result<Conv1d> {
                let weights = file.read_tensor(&format!("{name}.weight"), &shape)?;
                let bias = file.read_tensor(&format!("{name}.bias"), &shape[..1])?;
                let builder = Conv1d::builder(&weights, shape).bias(&bias).activation(activation);
                Ok(builder.stride(stride).padding(shape[2] / 2).build()?)
            };
        let encoder = [(128, BIN_COUNT, 1), (64, 128, 2), (64, 64, 2), (HIDDEN_SIZE, 64, 1)];
        let encoder = (1..).zip(encoder).map(|(index, (outputs, inputs, stride))| {
            build_conv(&format!("conv{index}"), [outputs, inputs, 3], stride, Activation::Relu)
        });

        let shape = [2 * BIN_COUNT, 1, 256];
        let stft = Conv1d::builder(&file.read_tensor("stft_conv.weight", &shape)?, shape)
            .stride(128)
            .build()?;
        let matrix = |name| {
            file.read_tensor(&format!("lstm_cell.weight_{name}"), &[4 * HIDDEN_SIZE, HIDDEN_SIZE])
        };
        let bias = |name| file.read_tensor(&format!("lstm_cell.bias_{name}"), &[4 * HIDDEN_SIZE]);
        let (w_ih, w_hh, b_ih, b_hh) = (matrix("ih")?, matrix("hh")?, bias("ih")?, bias("hh")?);
        let weights = CellWeights::new(&w_ih, &w_hh).bias(&b_ih).recurrent_bias(&b_hh);
        Ok(Self {
            stft,
            encoder: encoder.collect::<Result<_>>()?,
            lstm: Lstm::builder(HIDDEN_SIZE, HIDDEN_SIZE).weights(weights).build()?,
            head: build_conv("final_conv", [1, HIDDEN_SIZE, 1], 1, Activation::Sigmoid)?,
        })
    }

    /// Returns the probability of speech for every [`HOP_LEN`] samples.
    pub fn predict_speech(&self, samples: &[f32]) -> Result<Vec<f32>> {
        let (frame_count, mut state) = (samples.len().div_ceil(HOP_LEN), self.lstm.state(1)?);
        let mut probabilities = Vec::with_capacity(frame_count);
        for first in (0..frame_count).step_by(BATCH_SIZE) {
            let frames: Vec<_> = (first..frame_count.min(first + BATCH_SIZE))
                .map(|index| extract_frame(samples, index))
                .collect();
            let features = self.encode(&frames)?;
            let mut h = vec![0.0; features.len()];
            self.lstm.stream(
                Sequences::time_major(&features, [frames.len(), 1, HIDDEN_SIZE])?,
                &mut state,
                &mut h,
            )?;
            h.iter_mut().for_each(|value| *value = value.max(0.0));
            let scores = self.head.forward(Images::nlc(&h, [1, frames.len(), HIDDEN_SIZE])?)?;
            probabilities.extend(scores.as_slice());
        }
        Ok(probabilities)
    }

    /// Encodes each frame as [`HIDDEN_SIZE`] features. Frames are independent, so they run as a batch.
    fn encode(&self, frames: &[[f32; FRAME_LEN]]) -> Result<Vec<f32>> {
        let spectra =
            self.stft.forward(Images::nlc(frames.as_flattened(), [frames.len(), FRAME_LEN, 1])?)?;
        let mut magnitudes = Vec::new();
        for spectrum in spectra.as_slice().chunks(2 * BIN_COUNT) {
            let (real, imaginary) = spectrum.split_at(BIN_COUNT);
            magnitudes.extend(real.iter().zip(imaginary).map(|(a, b)| (a * a + b * b).sqrt()));
        }
        let magnitudes =
            Images::nlc(&magnitudes, [frames.len(), spectra.shape().width, BIN_COUNT])?;
        let first = self.encoder[0].forward(magnitudes)?;
        Ok(self.encoder[1..].iter().try_fold(first, |x, layer| layer.forward(x.view()))?.into_vec())
    }
}

fn extract_frame(samples: &[f32], index: usize) -> [f32; FRAME_LEN] {
    let mut frame = [0.0; FRAME_LEN];
    let source_range =
        (index * HOP_LEN).saturating_sub(CONTEXT_LEN)..samples.len().min((index + 1) * HOP_LEN);
    frame[source_range.start + CONTEXT_LEN - index * HOP_LEN..][..source_range.len()]
        .copy_from_slice(&samples[source_range]);
    let last = CONTEXT_LEN + HOP_LEN - 1;
    (1..=CONTEXT_LEN).for_each(|offset| frame[last + offset] = frame[last - offset]);
    frame
}

/// Returns the frame range of each speech segment, using Silero's default hysteresis thresholds.
pub fn find_segments(probabilities: &[f32]) -> Vec<Range<usize>> {
    const ONSET_THRESHOLD: f32 = 0.5;
    const OFFSET_THRESHOLD: f32 = 0.35;
    /// 100 ms, in frames of 32 ms, rounded up.
    const MIN_SILENCE_FRAMES: usize = 4;
    /// 250 ms, rounded up.
    const MIN_SPEECH_FRAMES: usize = 8;

    let (mut segments, mut is_speech) = (Vec::<Range<usize>>::new(), false);
    for (frame, &probability) in probabilities.iter().enumerate() {
        is_speech = probability >= if is_speech { OFFSET_THRESHOLD } else { ONSET_THRESHOLD };
        match segments.last_mut() {
            _ if !is_speech => {}
            Some(last) if frame - last.end < MIN_SILENCE_FRAMES => last.end = frame + 1,
            _ => segments.push(frame..frame + 1),
        }
    }
    segments.retain(|segment| segment.len() >= MIN_SPEECH_FRAMES);
    segments
}
