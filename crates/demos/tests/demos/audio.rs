use demos::audio::read_mono;
use std::fs;
use std::path::{Path, PathBuf};

const SAMPLE_RATE: u32 = 16_000;

#[derive(Clone, Copy, Debug)]
enum Encoding {
    Pcm {
        bits: u16,
    },
    /// `WAVE_FORMAT_EXTENSIBLE`, with the valid bits at the top of each sample.
    PaddedPcm {
        bits: u16,
        valid_bits: u16,
    },
    Float,
}

#[derive(Clone, Copy, Debug)]
struct WavFile {
    encoding: Encoding,
    channel_count: u16,
    sample_rate: u32,
    /// The data length in the header, if it is not the real one.
    declared_len: Option<u32>,
}

impl WavFile {
    fn new(encoding: Encoding, channel_count: u16, sample_rate: u32) -> Self {
        Self { encoding, channel_count, sample_rate, declared_len: None }
    }

    /// Writes interleaved `samples` to a temporary file.
    fn write(self, samples: &[f32]) -> PathBuf {
        const PCM_GUID: &[u8] = b"\x01\0\0\0\0\0\x10\0\x80\0\0\xaa\0\x38\x9b\x71";
        let (format_tag, bits, valid_bits) = match self.encoding {
            Encoding::Pcm { bits } => (1, bits, bits),
            Encoding::PaddedPcm { bits, valid_bits } => (0xfffe, bits, valid_bits),
            Encoding::Float => (3, 32, 32),
        };
        let block_size = self.channel_count * bits / 8;
        let mut format = [format_tag, self.channel_count].map(u16::to_le_bytes).concat();
        format.extend(self.sample_rate.to_le_bytes());
        format.extend((self.sample_rate * u32::from(block_size)).to_le_bytes());
        format.extend([block_size, bits].map(u16::to_le_bytes).concat());
        if let Encoding::PaddedPcm { .. } = self.encoding {
            format.extend([22, valid_bits, 0, 0].map(u16::to_le_bytes).concat());
            format.extend(PCM_GUID);
        }
        let encode = |&sample: &f32| {
            let integer = (f64::from(sample) * 2_f64.powi(31)) as i32 & -1 << (32 - valid_bits);
            let word = match self.encoding {
                Encoding::Float => sample.to_le_bytes(),
                _ if bits == 8 => (integer ^ i32::MIN).to_le_bytes(), // 8-bit PCM is unsigned
                _ => integer.to_le_bytes(),
            };
            word.into_iter().skip(4 - usize::from(bits / 8))
        };
        let data: Vec<u8> = samples.iter().flat_map(encode).collect();
        let (format_len, data_len) =
            (format.len() as u32, self.declared_len.unwrap_or(data.len() as u32));
        let [riff_len, format_len, data_len] =
            [data_len.saturating_add(20 + format_len), format_len, data_len].map(u32::to_le_bytes);
        let chunks: [&[u8]; _] =
            [b"RIFF", &riff_len, b"WAVEfmt ", &format_len, &format, b"data", &data_len, &data];
        let name =
            format!("{self:?}-{}", samples.len()).replace(|c: char| !c.is_alphanumeric(), "");
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name + ".wav");
        fs::write(&path, chunks.concat()).unwrap();
        path
    }

    /// Asserts that half a second of a sine wave is read back within `tolerance`. Stereo channels
    /// have gains of 0.5 and 1.5.
    fn assert_round_trip(self, tolerance: f32) {
        let gains = if self.channel_count == 2 { &[0.5, 1.5][..] } else { &[1.0] };
        let samples: Vec<f32> = (0..self.sample_rate as usize / 2)
            .flat_map(|i| gains.iter().map(move |gain| gain * sample_sine(i, self.sample_rate)))
            .collect();
        let actual = read_mono(&self.write(&samples), SAMPLE_RATE).unwrap();
        let expected = (0..SAMPLE_RATE as usize / 2)
            .map(|index| (sample_sine(index, SAMPLE_RATE).into(), tolerance.into()));
        test_support::assert_close(&actual, expected, self);
    }
}

/// Sample `index` of a 100 Hz sine wave with amplitude 0.5.
fn sample_sine(index: usize, sample_rate: u32) -> f32 {
    (index as f32 / sample_rate as f32 * 100.0 * std::f32::consts::TAU).sin() / 2.0
}

#[test]
fn every_encoding_gives_the_same_samples() {
    use Encoding::{Float, PaddedPcm, Pcm};
    for (encoding, channel_count, sample_rate, tolerance) in [
        (Pcm { bits: 8 }, 1, SAMPLE_RATE, 1e-2),
        (Pcm { bits: 16 }, 2, SAMPLE_RATE, 1e-4),
        (Pcm { bits: 24 }, 2, SAMPLE_RATE, 1e-6),
        (Pcm { bits: 32 }, 1, SAMPLE_RATE, 1e-6),
        (PaddedPcm { bits: 32, valid_bits: 24 }, 1, SAMPLE_RATE, 1e-6),
        (PaddedPcm { bits: 32, valid_bits: 20 }, 2, SAMPLE_RATE, 1e-5),
        (PaddedPcm { bits: 24, valid_bits: 20 }, 2, SAMPLE_RATE, 1e-5),
        (PaddedPcm { bits: 16, valid_bits: 12 }, 1, SAMPLE_RATE, 1e-3),
        (Float, 2, SAMPLE_RATE, 1e-6),
        // Resampling may delay the signal by up to two samples.
        (Pcm { bits: 16 }, 2, 44_100, 4e-2),
        (Float, 1, 8_000, 4e-2),
    ] {
        WavFile::new(encoding, channel_count, sample_rate).assert_round_trip(tolerance);
    }
}

#[test]
fn a_file_written_to_a_pipe_is_read_to_its_end() {
    // The placeholder lengths of FFmpeg, SoX and arecord.
    for declared_len in [u32::MAX, 0x7fff_f000, 0x8000_0000].map(Some) {
        for bits in [16, 24] {
            let file = WavFile::new(Encoding::Pcm { bits }, 2, SAMPLE_RATE);
            WavFile { declared_len, ..file }.assert_round_trip(1e-4);
        }
    }
}

#[test]
fn errors_name_the_file_and_the_cause() {
    for (path, cause) in [
        (WavFile::new(Encoding::Float, 1, 100).write(&[0.0]), "got 100 Hz"),
        (WavFile::new(Encoding::Float, 1, SAMPLE_RATE).write(&[0.0, f32::NAN]), "sample 1"),
        (WavFile::new(Encoding::Pcm { bits: 16 }, 0, SAMPLE_RATE).write(&[0.0]), "channel"),
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("Cargo.toml"), "riff"),
    ] {
        let message = format!("{:#}", read_mono(&path, SAMPLE_RATE).unwrap_err());
        let (prefix, suffix) = message.split_once(" as a PCM").unwrap();
        assert!(prefix.ends_with(path.to_str().unwrap()) && suffix.contains(cause), "{message}");
    }
}
