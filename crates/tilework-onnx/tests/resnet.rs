//! A small ResNet, from its ONNX file to its logits. It needs neither files nor threads, so it also
//! runs on WebAssembly.

use test_support::onnx::{FLOAT, Message, create_floats, create_graph, create_node};
use test_support::reference::{self, Convolution, Pooling, Tensor, indices};
use test_support::{assert_close, random, random_in};
use tilework_onnx::{Result, TensorView, load_bytes};

const INPUT_SHAPE: [usize; 4] = [1, 3, 64, 64];
const CHANNEL_COUNT: usize = 32;
const CLASS_COUNT: usize = 10;

/// NCHW values.
struct Images {
    values: Vec<f32>,
    shape: [usize; 4],
}

impl Images {
    fn view(&self) -> Tensor<'_> {
        Tensor::nchw(&self.values, self.shape)
    }

    fn apply_relu(self) -> Self {
        Self { values: self.values.iter().map(|value| value.max(0.0)).collect(), ..self }
    }
}

/// A convolution with "same" padding.
struct ConvLayer {
    weights: Images,
    stride: usize,
}

impl ConvLayer {
    fn new(input_count: usize, side: usize, stride: usize, seed: u64) -> Self {
        let shape = [CHANNEL_COUNT, input_count, side, side];
        let values = random_in(-0.1..0.1, shape.iter().product(), seed);
        Self { weights: Images { values, shape }, stride }
    }

    fn create_node(&self, inputs: &str, output: &str) -> Message {
        create_node("Conv", inputs, output)
            .with_list("strides", &[self.stride as i64; 2])
            .with_list("pads", &[self.weights.shape[2] as i64 / 2; 4])
    }

    fn create_weights(&self) -> Message {
        create_floats(&self.weights.values, &self.weights.shape.map(|size| size as i64))
    }

    fn compute_reference(&self, input: &Images) -> Images {
        let (stride, padding) = ([self.stride; 2], [self.weights.shape[2] / 2; 4]);
        let settings = Convolution { stride, padding, ..Convolution::default() };
        let sums = settings.all(input.view(), self.weights.view());
        let shape = settings.output_shape(input.shape, self.weights.shape);
        Images { values: sums.iter().map(|sum| sum.value as f32).collect(), shape }
    }
}

/// A stem, one residual block and a classifier.
struct ResNet {
    layers: [ConvLayer; 3],
    /// `[channel][class]`.
    classifier: Vec<f32>,
}

impl ResNet {
    fn new() -> Self {
        let create_block_layer = |seed| ConvLayer::new(CHANNEL_COUNT, 3, 1, seed);
        let layers = [ConvLayer::new(3, 7, 2, 1), create_block_layer(2), create_block_layer(3)];
        Self { layers, classifier: random(CHANNEL_COUNT * CLASS_COUNT, 4) }
    }

    fn encode_file(&self) -> Vec<u8> {
        let [stem, first, second] = &self.layers;
        let nodes = [
            stem.create_node("x w0", "stem"),
            create_node("Relu", "stem", "stem_relu"),
            create_node("MaxPool", "stem_relu", "pooled")
                .with_list("kernel_shape", &[2i64; 2])
                .with_list("strides", &[2i64; 2]),
            first.create_node("pooled w1", "first"),
            create_node("Relu", "first", "first_relu"),
            second.create_node("first_relu w2", "second"),
            create_node("Add", "second pooled", "sum"),
            create_node("Relu", "sum", "block"),
            create_node("GlobalAveragePool", "block", "means"),
            create_node("Flatten", "means", "features"),
            create_node("Gemm", "features w3", "y"),
        ];
        let classifier_shape = [CHANNEL_COUNT as i64, CLASS_COUNT as i64];
        create_graph(nodes, "y")
            .with_input("x", FLOAT, "n 3 h w")
            .with_initializer("w0", stem.create_weights())
            .with_initializer("w1", first.create_weights())
            .with_initializer("w2", second.create_weights())
            .with_initializer("w3", create_floats(&self.classifier, &classifier_shape))
            .encode_model(21)
    }

    fn compute_reference(&self, input: &Images) -> Vec<reference::Sum> {
        let [stem, first, second] = &self.layers;
        let (stem, pooling) = (stem.compute_reference(input).apply_relu(), Pooling::new([2, 2]));
        let shape = pooling.output_shape(stem.shape);
        let values = indices(shape).map(|index| pooling.max_at(stem.view(), index)).collect();
        let pooled = Images { values, shape };
        let mut sum = second.compute_reference(&first.compute_reference(&pooled).apply_relu());
        sum.values.iter_mut().zip(&pooled.values).for_each(|(sum, shortcut)| *sum += shortcut);
        let (block, pixel_count) = (sum.apply_relu(), shape[2] * shape[3]);
        let planes = block.values.chunks(pixel_count);
        let means =
            Vec::from_iter(planes.map(|plane| plane.iter().sum::<f32>() / pixel_count as f32));
        reference::gemm(&means, &self.classifier, [1, CLASS_COUNT, CHANNEL_COUNT])
    }
}

#[test]
fn the_logits_match_the_reference() -> Result<()> {
    let network = ResNet::new();
    let input = Images { values: random(INPUT_SHAPE.iter().product(), 5), shape: INPUT_SHAPE };
    let model = load_bytes(&network.encode_file())?;
    let inputs = [TensorView::new(&input.values, &input.shape)?];
    let sums = network.compute_reference(&input);
    let expected = sums.iter().map(|sum| (sum.value, 1e-5 * sum.magnitude));
    assert_close(model.forward(&inputs)?[0].as_slice()?, expected, "logits");

    let steps = model.profile(&inputs)?.steps;
    assert_eq!(steps.iter().filter(|step| step.kernel.starts_with("Conv")).count(), 3);
    Ok(())
}
