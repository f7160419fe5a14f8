//! `net model= n=`: a whole classifier of the demo, with random weights.

use super::{DistributedWorkload, LayerTime, Memory, Problem, Workload};
use crate::accuracy::{Accuracy, Reference};
use crate::data::{create_nan_output, generate_weights, product, random};
use crate::keys::Keys;
use anyhow::{Result, ensure};
use cluster::{BatchRunner, World};
use demo_common::classifier::{CLASS_COUNT, IMAGE_LEN, Model, Network};
use gemm_pack::Isa;
use std::time::{Duration, Instant};
use test_support::random_in;
use tilework_graph::{Profile, StepProfile, Tensor};

/// An upper bound on any model's packed and unpacked weights together.
const MAX_WEIGHT_BYTES: f64 = 1.5e9;

/// An upper bound on any model's activations for one image.
const MAX_ACTIVATION_BYTES: usize = 32 << 20;

/// A classifier and a batch size.
#[derive(Clone, Copy)]
struct NetworkCase {
    model: Model,
    /// The images of one call.
    batch: usize,
    /// With `--ranks`, whether each rank has its partition of the batch locally.
    resident: bool,
}

pub(super) fn parse(keys: &mut Keys) -> Result<Box<dyn Problem>> {
    Ok(Box::new(NetworkCase::parse(keys)?))
}

impl NetworkCase {
    /// Parses `model` and `n`.
    fn parse(keys: &mut Keys) -> Result<Self> {
        Ok(Self {
            model: keys.parse_required("model")?,
            batch: keys.parse_size("n")?,
            resident: keys.parse_flag("resident")?,
        })
    }

    /// Builds the network. Also returns the seconds that took, excluding weight generation.
    fn build_network(&self, isa: Isa) -> Result<(Network, f64)> {
        let (start, mut generation_time, mut seed) = (Instant::now(), Duration::ZERO, 0);
        let mut checkpoint = |name: &str, shape: &[usize]| {
            let start = Instant::now();
            seed += 1;
            let values = generate_tensor(name, shape, seed);
            generation_time += start.elapsed();
            Ok(values)
        };
        let network = self.model.build(&mut checkpoint, isa)?;
        let pack_seconds = (start.elapsed() - generation_time).as_secs_f64();
        Ok((network, pack_seconds))
    }
}

/// Generates a checkpoint tensor, scaled so that the activations neither vanish nor overflow.
fn generate_tensor(name: &str, shape: &[usize], seed: u64) -> Vec<f32> {
    let len = shape.iter().product();
    match shape {
        [_] if name.ends_with("weight") || name.ends_with("var") => random_in(0.9..1.1, len, seed),
        [_] => random_in(-0.02..0.02, len, seed),
        _ => generate_weights(len, len / shape[0], seed),
    }
}

impl Problem for NetworkCase {
    fn estimate_bytes(&self) -> f64 {
        MAX_WEIGHT_BYTES + product(&[self.batch, MAX_ACTIVATION_BYTES])
    }

    fn count_operations(&self) -> f64 {
        self.model.operations * self.batch as f64
    }

    fn build(&self, isa: Isa) -> Result<Box<dyn Workload>> {
        let (network, pack_seconds) = self.build_network(isa)?;
        let (images, mut logits) =
            (random(self.batch * IMAGE_LEN, 0), create_nan_output(self.batch * CLASS_COUNT));
        let (mut outputs, profile) = (Vec::new(), network.profile(&images)?);
        let operation_count: u64 = profile.steps.iter().map(|step| step.operations).sum();
        debug_assert!((operation_count as f64 / self.count_operations() - 1.0).abs() < 1e-3);
        network.forward(&images, &mut outputs, &mut logits)?;
        ensure!(logits.iter().all(|logit| logit.is_finite()), "a logit is not finite");
        Ok(Box::new(Operands { network, pack_seconds, profile, outputs, images, logits }))
    }

    fn build_distributed<'w>(
        &self,
        isa: Isa,
        world: &'w World,
    ) -> Result<Box<dyn DistributedWorkload + 'w>> {
        let local_batch = super::count_local_samples(world, self.batch, self.resident);
        let network = self.build_network(isa)?.0;
        Ok(Box::new(Distributed {
            case: *self,
            runner: BatchRunner::new(world, IMAGE_LEN, CLASS_COUNT).isa(isa),
            layer_count: network.profile(&random(IMAGE_LEN, 0))?.steps.len(),
            network,
            outputs: Vec::new(),
            images: random(local_batch * IMAGE_LEN, 0),
            logits: create_nan_output(local_batch * CLASS_COUNT),
        }))
    }
}

struct Distributed<'w> {
    case: NetworkCase,
    runner: BatchRunner<'w>,
    network: Network,
    layer_count: usize,
    outputs: Vec<Tensor>,
    images: Vec<f32>,
    logits: Vec<f32>,
}

impl DistributedWorkload for Distributed<'_> {
    fn call(&mut self) -> Result<()> {
        let Self { case, runner, network, outputs, images, logits, .. } = self;
        let forward = |images: &[f32], logits: &mut [f32]| network.forward(images, outputs, logits);
        match case.resident {
            true => runner.run_resident(logits.len() / CLASS_COUNT, images, logits, forward)?,
            false => runner.run(case.batch, images, logits, forward)?,
        }
        Ok(())
    }

    fn algorithm(&self) -> String {
        format!("{} layers", self.layer_count)
    }

    /// Compares the last image's logits, which the last rank computed, with a local forward pass.
    fn measure_accuracy(&self) -> Option<Accuracy> {
        let (image, logits) =
            (self.images.rchunks(IMAGE_LEN).next()?, self.logits.rchunks(CLASS_COUNT).next()?);
        let mut expected = create_nan_output(CLASS_COUNT);
        self.network.forward(image, &mut Vec::new(), &mut expected).ok()?;
        Some(Accuracy::from_samples(logits, |class| Reference::exact(expected[class].into())))
    }
}

struct Operands {
    network: Network,
    pack_seconds: f64,
    /// The first call's.
    profile: Profile,
    outputs: Vec<Tensor>,
    images: Vec<f32>,
    logits: Vec<f32>,
}

impl Workload for Operands {
    fn call(&mut self) -> Result<()> {
        self.network.forward(&self.images, &mut self.outputs, &mut self.logits)
    }

    fn algorithm(&self) -> String {
        format!("{} layers", self.profile.steps.len())
    }

    fn pack_seconds(&self) -> f64 {
        self.pack_seconds
    }

    fn measure_accuracy(&self) -> Option<Accuracy> {
        None
    }

    fn memory(&self) -> Option<Memory> {
        let (weights, packed) = (self.network.weight_bytes(), self.network.packed_bytes());
        Some(Memory { weights, packed, activations: self.profile.arena_bytes })
    }

    fn time_layers(&mut self) -> Result<Vec<LayerTime>> {
        let convert_step = |step: StepProfile| LayerTime {
            layer: format!("{} → {:?}", step.name, step.shape),
            algorithm: step.algorithm.unwrap_or(step.kernel),
            operations: step.operations as f64,
            seconds: step.seconds,
        };
        Ok(self.network.profile(&self.images)?.steps.into_iter().map(convert_step).collect())
    }
}
