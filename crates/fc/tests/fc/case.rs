//! Test cases of `Linear`, with each tensor next to a guard page.

use fc::{Isa, Linear, Precision, Weights, bf16, f16};
use proptest::prelude::*;
use test_support::epilogue::{EpilogueCase, EpilogueReference};
use test_support::matrices::{GuardedMatrix, MatrixStorage};
use test_support::reference::{self, indices};
use test_support::{Guarded, assert_close, random};

#[derive(Clone, Debug)]
pub struct Case {
    pub batch: usize,
    pub out_features: usize,
    pub in_features: usize,
    pub is_transposed: bool,
    pub source_precision: Precision,
    pub round_to: Option<Precision>,
    pub epilogue: EpilogueCase,
    pub input_storage: MatrixStorage,
    pub output_storage: MatrixStorage,
    pub residual_storage: MatrixStorage,
}

pub fn any_precision() -> impl Strategy<Value = Precision> {
    prop::sample::select(&[Precision::F32, Precision::F16, Precision::Bf16][..])
}

fn round_to_precision(value: f32, precision: Precision) -> f32 {
    match precision {
        Precision::F32 => value,
        Precision::F16 => f16::from_f32(value).to_f32(),
        Precision::Bf16 => bf16::from_f32(value).to_f32(),
    }
}

impl Case {
    /// A layer with default settings, on row-major tensors.
    pub fn new([batch, out_features, in_features]: [usize; 3]) -> Self {
        Self {
            batch,
            out_features,
            in_features,
            is_transposed: false,
            source_precision: Precision::F32,
            round_to: None,
            epilogue: EpilogueCase::NONE,
            input_storage: MatrixStorage::ROW_MAJOR,
            output_storage: MatrixStorage::ROW_MAJOR,
            residual_storage: MatrixStorage::ROW_MAJOR,
        }
    }

    /// Any settings, with `sizes` as `[batch, out_features, in_features]`.
    pub fn any(sizes: impl Strategy<Value = [usize; 3]>) -> impl Strategy<Value = Self> {
        let precisions = (any_precision(), prop::option::weighted(0.3, any_precision()));
        let storages = prop_oneof![
            Just([MatrixStorage::ROW_MAJOR; 3]),
            prop::array::uniform3(MatrixStorage::any())
        ];
        (sizes, any::<bool>(), precisions, EpilogueCase::any(), storages).prop_map(
            |(sizes, is_transposed, (source_precision, round_to), epilogue, storages)| {
                let [input_storage, output_storage, residual_storage] = storages;
                Self {
                    is_transposed,
                    source_precision,
                    round_to,
                    epilogue,
                    input_storage,
                    output_storage,
                    residual_storage,
                    ..Self::new(sizes)
                }
            },
        )
    }

    fn generate_epilogue(&self) -> EpilogueReference {
        self.epilogue.generate_reference(self.out_features)
    }

    /// `[in_features, out_features]` weights that are exact in the source precision.
    fn generate_weights(&self) -> Vec<f32> {
        let weights = random(self.in_features * self.out_features, 1).into_iter();
        weights.map(|weight| round_to_precision(weight, self.source_precision)).collect()
    }

    pub fn generate_input(&self) -> Vec<f32> {
        random(self.batch * self.in_features, 2)
    }

    fn generate_residual(&self) -> Vec<f32> {
        random(self.batch * self.out_features, 3)
    }

    pub fn build_layer(&self, isa: Isa) -> Linear {
        let (mut values, mut shape) =
            (self.generate_weights(), [self.in_features, self.out_features]);
        if !self.is_transposed {
            shape.reverse();
            values = indices(shape)
                .map(|[output, input]| values[input * self.out_features + output])
                .collect();
        }
        let (f32_values, f16_values, bf16_values): (Guarded, Vec<_>, Vec<_>);
        let weights = match self.source_precision {
            Precision::F32 => {
                f32_values = Guarded::new(&values, self.input_storage.guard);
                Weights::F32(&f32_values)
            }
            Precision::F16 => {
                f16_values = values.into_iter().map(f16::from_f32).collect();
                Weights::F16(&f16_values)
            }
            Precision::Bf16 => {
                bf16_values = values.into_iter().map(bf16::from_f32).collect();
                Weights::Bf16(&bf16_values)
            }
        };
        let epilogue = self.generate_epilogue();
        let mut builder = Linear::builder(weights, shape).isa(isa).activation(epilogue.activation);
        if self.is_transposed {
            builder = builder.transposed();
        }
        if let Some(precision) = self.round_to {
            builder = builder.round_to(precision);
        }
        if let Some(bias) = &epilogue.bias {
            builder = builder.bias(bias);
        }
        builder.build().unwrap()
    }

    /// The output's contents before a call: the residual if the call reads it, and otherwise NaN.
    pub fn generate_initial_output(&self) -> Vec<f32> {
        match self.generate_epilogue().reads_output() {
            true => self.generate_residual(),
            false => vec![f32::NAN; self.batch * self.out_features],
        }
    }

    /// Passes the prepared call to `execute`, and returns the output's contents afterwards.
    pub fn compute_output(
        &self,
        layer: &Linear,
        execute: impl FnOnce(&mut (dyn FnMut() -> fc::Result<()> + Send)),
    ) -> Vec<f32> {
        let (epilogue, output_shape) = (self.generate_epilogue(), [self.batch, self.out_features]);
        let input = GuardedMatrix::new(
            &self.generate_input(),
            [self.batch, self.in_features],
            self.input_storage,
        );
        let mut output =
            GuardedMatrix::new(&self.generate_initial_output(), output_shape, self.output_storage);
        let residual =
            GuardedMatrix::new(&self.generate_residual(), output_shape, self.residual_storage);
        execute(&mut || match epilogue.residual(residual.view()) {
            Some(residual) => {
                layer.forward_residual_into(input.view(), residual, output.view_mut())
            }
            None => layer.forward_into(input.view(), output.view_mut()),
        });
        output.into_values()
    }

    /// Compares the output on every instruction set with the f64 reference.
    pub fn assert_matches_reference(&self) {
        let (precision, epilogue) =
            (self.round_to.unwrap_or(self.source_precision), self.generate_epilogue());
        let weights: Vec<_> = self
            .generate_weights()
            .into_iter()
            .map(|weight| round_to_precision(weight, precision))
            .collect();
        let sums = reference::gemm(
            &self.generate_input(),
            &weights,
            [self.batch, self.out_features, self.in_features],
        );
        let terms =
            sums.into_iter().zip((0..self.out_features).cycle()).zip(self.generate_residual());
        let expected: Vec<_> = terms
            .map(|((sum, channel), residual)| {
                epilogue.compute_expected(epilogue.add_bias(sum, channel), 0.0, channel, residual)
            })
            .collect();
        for isa in Isa::available() {
            let layer = self.build_layer(isa);
            assert_eq!((layer.isa(), layer.precision()), (isa, precision));
            let actual = self.compute_output(&layer, |call| call().unwrap());
            assert_close(&actual, expected.iter().copied(), (isa, self));
        }
    }
}
