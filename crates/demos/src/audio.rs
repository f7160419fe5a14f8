//! Decodes WAV files to mono samples at a given sample rate.

use anyhow::{Context, Result, bail, ensure};
use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Async, FixedAsync, Resampler, SincInterpolationParameters};
use std::fs::File;
use std::io::ErrorKind;
use std::ops::RangeInclusive;
use std::path::Path;
use symphonia::core::errors::Error;
use symphonia::core::formats::{FormatReader, TrackType};
use symphonia::core::io::MediaSourceStream;
use symphonia::default::formats::WavReader;

const SAMPLE_RATES_HZ: RangeInclusive<u32> = 4_000..=768_000;

/// The input samples of one resampler call.
const RESAMPLER_CHUNK_LEN: usize = 4096;

/// Reads a PCM or float WAV file, averages its channels, and resamples it to `sample_rate` Hz.
pub fn read_mono(path: &Path, sample_rate: u32) -> Result<Vec<f32>> {
    let read = || {
        let (samples, file_rate) = decode_mono(File::open(path)?)?;
        resample(samples, file_rate, sample_rate)
    };
    read().with_context(|| format!("cannot read {} as a PCM or float WAV file", path.display()))
}

/// Returns the mean of the channels in each frame, and the file's sample rate.
fn decode_mono(file: File) -> Result<(Vec<f32>, u32)> {
    let stream = MediaSourceStream::new(Box::new(file), Default::default());
    let mut reader = WavReader::try_new(stream, Default::default())?;
    let parameters = reader
        .default_track(TrackType::Audio)
        .and_then(|track| track.codec_params.as_ref()?.audio())
        .context("there is no audio track")?;
    let sample_rate = parameters.sample_rate.unwrap_or(0);
    ensure!(
        SAMPLE_RATES_HZ.contains(&sample_rate),
        "sample rate: expected {SAMPLE_RATES_HZ:?} Hz, got {sample_rate} Hz"
    );
    let codecs = symphonia::default::get_codecs();
    let mut decoder = codecs.make_audio_decoder(parameters, &Default::default())?;

    let (mut mono, mut interleaved) = (Vec::new(), Vec::<f32>::new());
    loop {
        let packet = match reader.next_packet() {
            Ok(Some(packet)) => packet,
            Ok(None) => break,
            // A program that writes to a pipe cannot seek, and leaves a placeholder as the length.
            Err(Error::IoError(error)) if error.kind() == ErrorKind::UnexpectedEof => break,
            Err(error) => return Err(error.into()),
        };
        let buffer = decoder.decode(&packet)?;
        buffer.copy_to_vec_interleaved(&mut interleaved);
        let channel_count = buffer.spec().channels().count();
        let frames = interleaved.chunks_exact(channel_count);
        mono.extend(frames.map(|frame| frame.iter().sum::<f32>() / channel_count as f32));
    }
    if let Some(index) = mono.iter().position(|sample| !sample.is_finite()) {
        bail!("sample {index}: expected a finite value, got {}", mono[index]);
    }
    Ok((mono, sample_rate))
}

fn resample(samples: Vec<f32>, input_rate: u32, output_rate: u32) -> Result<Vec<f32>> {
    if input_rate == output_rate {
        return Ok(samples);
    }
    let ratio = f64::from(output_rate) / f64::from(input_rate);
    let filter = SincInterpolationParameters::default();
    let mut resampler =
        Async::new_sinc(ratio, 1.0, &filter, RESAMPLER_CHUNK_LEN, 1, FixedAsync::Input)?;
    let input = InterleavedSlice::new(&samples, 1, samples.len())?;
    Ok(resampler.process_all(&input, samples.len(), None)?.take_data())
}
