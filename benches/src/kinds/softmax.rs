//! `softmax n= classes=`: an in-place softmax over each row.

use super::{Problem, Workload};
use crate::accuracy::{Accuracy, Reference};
use crate::data::product;
use crate::keys::Keys;
use anyhow::Result;
use gemm_pack::Isa;
use test_support::{random_in, reference};

struct SoftmaxCase {
    rows: usize,
    classes: usize,
}

pub(super) fn parse(keys: &mut Keys) -> Result<Box<dyn Problem>> {
    Ok(Box::new(SoftmaxCase { rows: keys.parse_size("n")?, classes: keys.parse_size("classes")? }))
}

impl Problem for SoftmaxCase {
    fn estimate_bytes(&self) -> f64 {
        let reference_bytes = size_of::<f64>() + size_of::<Reference>();
        product(&[8, self.rows, self.classes]) + product(&[reference_bytes, self.classes])
    }

    /// A maximum, a difference, an exponential, a sum and a product.
    fn count_operations(&self) -> f64 {
        product(&[5, self.rows, self.classes])
    }

    fn build(&self, isa: Isa) -> Result<Box<dyn Workload>> {
        // Only the first call receives logits, so that is the one whose accuracy is measured.
        let (classes, logits) = (self.classes, random_in(-8.0..8.0, self.rows * self.classes, 1));
        let mut values = logits.clone();
        fc::softmax_with_isa(&mut values, classes, isa)?;
        let accuracy = Accuracy::from_sampled_rows(&values, classes, |row| {
            let probabilities = reference::softmax(&logits[row * classes..][..classes]);
            probabilities.into_iter().map(Reference::rounded).collect()
        });
        Ok(Box::new(Operands { values, classes, isa, accuracy }))
    }
}

struct Operands {
    values: Vec<f32>,
    classes: usize,
    isa: Isa,
    accuracy: Accuracy,
}

impl Workload for Operands {
    fn call(&mut self) -> Result<()> {
        Ok(fc::softmax_with_isa(&mut self.values, self.classes, self.isa)?)
    }

    fn algorithm(&self) -> String {
        "in place".into()
    }

    fn measure_accuracy(&self) -> Option<Accuracy> {
        Some(self.accuracy)
    }
}
