//! Seeded mutations of valid models, none of which may panic.

use crate::exercise::exercise_model;
use crate::support::*;
use fastrand::Rng;
use std::{fs, panic};
use test_support::onnx::*;
use test_support::{create_config, random};

const EXTREME_INTEGERS: [i64; 12] =
    [0, 1, 2, 3, 7, -1, -2, 1 << 16, 1 << 31, 1 << 62, i64::MAX, i64::MIN];
const EXTREME_FLOATS: [f32; 7] = [0.0, -1.0, 0.5, 1e-40, 1e30, f32::INFINITY, f32::NAN];

/// Changes one field of `message`, which is most often in a nested message.
fn mutate_field(message: &mut Message, rng: &mut Rng) {
    let fields = &mut message.0;
    // Weighting by size makes every leaf equally likely.
    let weights = Vec::from_iter(fields.iter().map(|(_, field)| count_leaves(field)));
    let Some(mut leaf) = rng.choice(0..weights.iter().sum::<usize>()) else { return };
    let is_selected = |&weight: &usize| leaf.checked_sub(weight).map(|rest| leaf = rest).is_none();
    let index = weights.iter().position(is_selected).unwrap();
    let other = rng.usize(..fields.len());
    match (rng.u8(..40), &mut fields[index].1) {
        (0, _) => drop(fields.remove(index)),
        (1, _) => fields.push(fields[index].clone()),
        (2, _) => fields.swap(index, other),
        (_, Field::Message(inner)) => mutate_field(inner, rng),
        (..10, Field::Varint(value)) => *value = value.wrapping_add(rng.i64(-2..=2)),
        (_, Field::Varint(value)) => *value = rng.choice(EXTREME_INTEGERS).unwrap(),
        (_, Field::Float(value)) => *value = rng.choice(EXTREME_FLOATS).unwrap(),
        (choice, Field::Bytes(bytes)) => {
            let value = match choice {
                ..15 => rng.choice(EXTREME_FLOATS).unwrap().to_le_bytes().to_vec(),
                _ => rng.choice(EXTREME_INTEGERS).unwrap().to_le_bytes().to_vec(),
            };
            match rng.choice(bytes.chunks_exact_mut(value.len())) {
                Some(element) => element.copy_from_slice(&value),
                None => bytes.clear(),
            }
        }
    }
}

fn count_leaves(field: &Field) -> usize {
    match field {
        Field::Message(message) => message.0.iter().map(|(_, field)| count_leaves(field)).sum(),
        _ => 1,
    }
}

fn mutate_bytes(bytes: &mut Vec<u8>, rng: &mut Rng) {
    let Some(index) = rng.choice(0..bytes.len()) else { return };
    match rng.u8(..4) {
        0 => bytes.insert(index, rng.u8(..)),
        1 => drop(bytes.remove(index)),
        _ => bytes[index] ^= 1 << rng.u8(..8),
    }
}

/// Exercises about `count` mutants of each model, and returns the fraction that still ran.
/// `TILEWORK_TEST_EFFORT` scales the count.
pub fn exercise_mutants(models: &[(String, Message)], count: u32) -> f64 {
    let count = create_config(count).cases;
    let (mut success_count, mut failures) = (0, Vec::new());
    for (name, model) in models {
        let mut rng = Rng::with_seed(name.bytes().map(u64::from).sum());
        for index in 0..count {
            let mut mutant = model.clone();
            (0..rng.u8(1..=2)).for_each(|_| mutate_field(&mut mutant, &mut rng));
            let mut bytes = mutant.encode();
            if rng.u8(..8) == 0 {
                mutate_bytes(&mut bytes, &mut rng);
            }
            match panic::catch_unwind(|| exercise_model(&bytes)) {
                Ok(is_success) => success_count += u32::from(is_success),
                Err(_) => {
                    let path = create_directory(&format!("{name}-{index}")).join("mutant.onnx");
                    fs::write(&path, bytes).unwrap();
                    failures.push(path);
                }
            }
        }
    }
    assert!(failures.is_empty(), "these models panic: {failures:#?}");
    f64::from(success_count) / f64::from(count) / models.len() as f64
}

fn with_weights(graph: Message, weights: &[(&str, &[i64])]) -> Message {
    weights.iter().fold(graph, |graph, &(name, shape)| {
        let values = random(shape.iter().product::<i64>() as usize, 0);
        let values = Vec::from_iter(values.into_iter().map(f32::abs));
        graph.with_initializer(name, create_floats(&values, shape))
    })
}

fn create_convolutional_model() -> Message {
    let nodes = [
        create_node("Pad", "x pads", "a"),
        (create_node("Conv", "a w v", "b").with_attribute("group", 1))
            .with_list("strides", &[1, 1])
            .with_list("dilations", &[1, 1])
            .with_list("pads", &[0; 4]),
        create_node("BatchNormalization", "b v v v v", "c").with_attribute("epsilon", 1e-3),
        create_node("Add", "c x", "d"),
        create_node("Relu", "d", "e"),
        create_node("MaxPool", "e", "f").with_list("kernel_shape", &[2, 2]),
        create_node("ConvTranspose", "f w", "g").with_list("strides", &[2, 2]),
        create_node("Resize", "g _ _ sizes", "h").with_attribute("mode", "linear"),
        create_node("Concat", "h e", "i").with_attribute("axis", 1),
        create_node("DepthToSpace", "i", "j").with_attribute("blocksize", 2),
        create_node("GlobalAveragePool", "j", "k"),
        create_node("Flatten", "k", "l").with_attribute("axis", 1),
        create_node("Gemm", "l m", "y").with_attribute("transB", 1),
    ];
    let weights: [(_, &[i64]); 3] = [("w", &[2, 2, 3, 3]), ("v", &[2]), ("m", &[3, 1])];
    (with_weights(create_unary_graph(nodes, "n 2 4 4"), &weights))
        .with_initializer("pads", create_ints(&[0, 0, 1, 1, 0, 0, 1, 1]))
        .with_initializer("sizes", create_ints(&[2, 2, 4, 4]))
        .into_model(OPSET)
}

fn create_sequence_model() -> Message {
    let nodes = [
        create_node("LSTM", "x w w", "a").with_attribute("hidden_size", 2),
        create_node("Squeeze", "a", "b").with_list("axes", &[1]),
        create_node("ReduceMean", "b", "c").with_list("axes", &[-1]),
        create_node("Sub", "b c", "d"),
        create_node("MatMul", "d m", "e"),
        create_node("Transpose", "e", "f").with_list("perm", &[0, 2, 1]),
        create_node("MatMul", "e f", "g"),
        create_node("Softmax", "g", "h").with_attribute("axis", 2),
        create_node("MatMul", "h e", "y"),
    ];
    with_weights(create_unary_graph(nodes, "t 3 2"), &[("w", &[1, 8, 2]), ("m", &[2, 4])])
        .into_model(11)
}

fn create_indexing_model() -> Message {
    let create_branch = |op_type| create_graph([create_node(op_type, "g one", "t")], "t");
    let nodes = [
        create_node("Shape", "x", "a"),
        create_node("ConstantOfShape", "a", "b")
            .with_attribute("value", create_floats(&[2.0], &[1])),
        create_node("Slice", "b one end one one", "d"),
        create_node("Concat", "x d", "e").with_attribute("axis", -1),
        create_node("TopK", "e one", "f _").with_attribute("axis", 1),
        create_node("NonZero", "f", "g"),
        (create_node("If", "c", "y").with_subgraph("then_branch", create_branch("Gather")))
            .with_subgraph("else_branch", create_branch("Expand")),
    ];
    (create_unary_graph(nodes, "n 3").with_input("c", BOOL, ""))
        .with_initializer("one", create_ints(&[1]))
        .with_initializer("end", create_ints(&[i64::MAX]))
        .into_model(OPSET)
}

#[test]
fn mutated_models_never_panic() {
    let models = [
        ("convolutional".into(), create_convolutional_model()),
        ("sequence".into(), create_sequence_model()),
        ("indexing".into(), create_indexing_model()),
    ];
    for (name, model) in &models {
        assert!(exercise_model(&model.encode()), "{name}");
    }
    let success_rate = exercise_mutants(&models, 3000);
    assert!((0.01..0.9).contains(&success_rate), "{success_rate}");
}
