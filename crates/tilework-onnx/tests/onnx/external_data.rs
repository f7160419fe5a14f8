//! Tensors in files beside the model.

use crate::support::*;
use std::fs;
use std::path::{Path, PathBuf};
use test_support::onnx::*;
use tilework_onnx::{Loader, Model, Result, load, load_bytes};

fn create_external_tensor(len: i64, entries: &[(&str, &str)]) -> Message {
    let entries =
        entries.iter().map(|&(key, value)| Message::default().with(1, key).with(2, value));
    create_tensor(FLOAT, &[len]).with_all(13, entries).with(14, 1)
}

/// Returns a model's directory. It and its parent each hold `data.bin`, with the values 1 to 4.
fn create_model_directory(name: &str) -> PathBuf {
    let directory = create_directory(name).join("model");
    fs::create_dir(&directory).unwrap();
    for path in ["data.bin", "../data.bin"] {
        fs::write(directory.join(path), [1.0, 2.0, 3.0, 4.0].map(f32::to_le_bytes).concat())
            .unwrap();
    }
    directory
}

fn write_model(directory: &Path, entries: &[(&str, &str)]) -> PathBuf {
    let path = directory.join("model.onnx");
    let graph = create_constant_graph(create_external_tensor(2, entries));
    fs::write(&path, graph.encode_model(OPSET)).unwrap();
    path
}

#[track_caller]
fn assert_constant(model: Result<Model>, expected: [f32; 2]) {
    assert_floats(&model.unwrap().forward(&[]).unwrap()[0], &expected, &[2]);
}

#[test]
fn data_is_read_from_its_offset() {
    let directory = create_model_directory("offsets");
    assert_constant(load(write_model(&directory, &[("location", "./data.bin")])), [1.0, 2.0]);
    let entries = [("location", "data.bin"), ("offset", "8"), ("length", "8")];
    assert_constant(load(write_model(&directory, &entries)), [3.0, 4.0]);
}

#[test]
fn bytes_need_a_data_directory() {
    let directory = create_model_directory("bytes");
    let bytes = fs::read(write_model(&directory, &[("location", "data.bin")])).unwrap();
    assert_error(load_bytes(&bytes), "set `Loader::data_directory`");
    assert_constant(Loader::new().data_directory(directory).load_bytes(&bytes), [1.0, 2.0]);
}

#[test]
fn ranges_must_be_inside_the_file() {
    let directory = create_model_directory("ranges");
    for (entry, expected) in [
        (("offset", "12"), "expected 8 bytes from offset 12, got 16 in all"),
        (("offset", "18446744073709551615"), "got 16 in all"),
        (("offset", "-4"), "offset: expected a byte count, got -4"),
        (("length", "1099511627776"), "length: expected 8, got 1099511627776"),
    ] {
        assert_error(load(write_model(&directory, &[("location", "data.bin"), entry])), expected);
    }
}

#[test]
fn locations_must_be_files_inside_the_directory() {
    let directory = create_model_directory("locations");
    let absolute = directory.with_file_name("data.bin");
    for (location, expected) in [
        ("../data.bin", "expected a path inside the model's directory"),
        ("a/../../data.bin", "expected a path inside the model's directory"),
        (absolute.to_str().unwrap(), "expected a path inside the model's directory"),
        ("absent.bin", "external data `absent.bin`: path: expected a readable file"),
        ("", "expected a regular file, got a directory"),
    ] {
        assert_error(load(write_model(&directory, &[("location", location)])), expected);
    }
}

#[test]
#[cfg(unix)]
fn symbolic_links_may_lead_only_to_the_directory_of_the_model_itself() {
    use std::os::unix::fs::symlink;

    let directory = create_model_directory("links");
    symlink("../data.bin", directory.join("link.bin")).unwrap();
    let path = write_model(&directory, &[("location", "link.bin")]);
    assert_error(load(&path), "got a symbolic link that leaves it");

    // The layout of Hugging Face's cache.
    fs::rename(&path, directory.with_file_name("blob")).unwrap();
    symlink("../blob", &path).unwrap();
    assert_constant(load(&path), [1.0, 2.0]);
}

#[test]
fn every_reference_to_the_same_bytes_counts_towards_the_memory_limit() {
    let tensor = create_external_tensor(4, &[("location", "data.bin")]);
    let graph = (0..100).fold(create_constant_graph(tensor.clone()), |graph, index| {
        graph.with_initializer(&index.to_string(), tensor.clone())
    });
    let loader = Loader::new().data_directory(create_model_directory("limit")).memory_limit(1000);
    assert_error(loader.load_bytes(&graph.encode_model(OPSET)), "the memory limit of 1000 bytes");
}
