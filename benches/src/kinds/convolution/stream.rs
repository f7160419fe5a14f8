//! `conv1d` and `deconv1d` with `chunk`: the whole sequence goes through a stream.

use super::{ConvCase, Operands};
use crate::accuracy::Accuracy;
use crate::data::LayerRotation;
use crate::kinds::Workload;
use anyhow::Result;
use conv::kind::{Dim1, Forward, Transposed};
use conv::{ConvStream, Images, Isa};

impl ConvCase {
    pub(super) fn build_stream(&self, isa: Isa, chunk_len: usize) -> Result<Box<dyn Workload>> {
        let parameters = self.generate_parameters();
        let build_stream = || {
            let mut stream = match self.settings.output_padding {
                None => {
                    let builder = self.configure_builder::<Dim1, Forward>(&parameters, isa);
                    builder.padding_mode(self.padding_mode).build()?.stream(1)?
                }
                Some([.., pad]) => {
                    let builder = self.configure_builder::<Dim1, Transposed>(&parameters, isa);
                    builder.output_padding(pad).build()?.stream(1)?
                }
            };
            stream.reserve(chunk_len.min(self.input_size::<Dim1>()))?;
            Ok(stream)
        };
        let streams = LayerRotation::new(false, build_stream, |_| 0)?;
        let (stream, pack_seconds) = (streams.first().clone(), streams.pack_seconds);
        let operands = Operands::new(self.clone(), parameters)?;
        Ok(Box::new(Streaming { operands, stream, chunk_len, pack_seconds }))
    }
}

struct Streaming {
    operands: Operands,
    stream: ConvStream,
    chunk_len: usize,
    pack_seconds: f64,
}

impl Workload for Streaming {
    fn call(&mut self) -> Result<()> {
        let Operands { case, x, y, .. } = &mut self.operands;
        let (channel_count, mut outputs) = (case.input_shape()[1], &mut y[..]);
        for (frames, first_frame) in x
            .chunks(self.chunk_len.saturating_mul(channel_count))
            .zip((0..).step_by(self.chunk_len))
        {
            let frame_count = self.chunk_len.min(case.window.input.shape[3] - first_frame);
            let output_len = self.stream.output_shape(frame_count)?.width * case.output_channels;
            let (output, rest) = outputs.split_at_mut(output_len);
            self.stream
                .forward_into(Images::nlc(frames, [1, frame_count, channel_count])?, output)?;
            outputs = rest;
        }
        Ok(self.stream.finish_into(outputs)?)
    }

    fn algorithm(&self) -> String {
        "stream".to_owned()
    }

    fn pack_seconds(&self) -> f64 {
        self.pack_seconds
    }

    fn measure_accuracy(&self) -> Option<Accuracy> {
        Some(self.operands.measure_accuracy(&self.operands.y))
    }
}
