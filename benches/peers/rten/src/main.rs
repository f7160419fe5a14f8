//! Times one ONNX model on rten, with prepacked weights, as `../model_timer.py` describes.
//!
//! usage: rten-timer MODEL.onnx DIRECTORY THREADS BUDGET_SECONDS

#[path = "../../../../crates/model-runner/src/memory.rs"]
mod memory;
#[path = "../../../../crates/demo-common/src/timing.rs"]
mod timing;

use anyhow::{Context, Result, bail};
use npyz::{NpyFile, WriteOptions, WriterBuilder};
use rten::{ModelOptions, RunOptions, ThreadPool, Value};
use rten_tensor::Layout;
use std::sync::Arc;
use std::time::Instant;
use std::{env, fs};

/// Reads f32 or i64 elements. The latter are narrowed to i32, the widest integer type in rten.
fn decode_input(bytes: &[u8]) -> Result<Value> {
    let file = NpyFile::new(bytes)?;
    let shape = Vec::from_iter(file.shape().iter().map(|&len| len as usize));
    Ok(match file.try_data::<f32>() {
        Ok(floats) => Value::from_shape(shape, floats.collect::<Result<_, _>>()?)?,
        Err(file) => {
            let integers = file.into_vec::<i64>()?.into_iter().map(i32::try_from);
            Value::from_shape(shape, integers.collect::<Result<_, _>>()?)?
        }
    })
}

fn encode_output(output: Value) -> Result<Vec<u8>> {
    let tensor = output.into_tensor::<f32>().context("an output is not float32")?;
    let shape = Vec::from_iter(tensor.shape().iter().map(|&len| len as u64));
    let mut bytes = Vec::new();
    let mut writer =
        WriteOptions::new().default_dtype().shape(&shape).writer(&mut bytes).begin_nd()?;
    writer.extend(tensor.into_data())?;
    writer.finish()?;
    Ok(bytes)
}

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().collect();
    let [_, model_path, directory, thread_count, budget] = &arguments[..] else {
        bail!("usage: rten-timer MODEL.onnx DIRECTORY THREADS BUDGET_SECONDS");
    };
    let pool = Arc::new(ThreadPool::with_num_threads(thread_count.parse()?));
    let files = (0..).map_while(|index| fs::read(format!("{directory}/input.{index}.npy")).ok());
    let inputs = files.map(|bytes| decode_input(&bytes)).collect::<Result<Vec<_>>>()?;
    let baseline_bytes = memory::read_rss_bytes().unwrap_or(0);

    let start = Instant::now();
    let model = ModelOptions::with_all_ops().prepack_weights(true).load_file(model_path)?;
    let run_model = || {
        let views = inputs.iter().map(|input| input.as_view().into());
        let bindings = model.input_ids().iter().copied().zip(views).collect();
        let options = RunOptions::default().with_thread_pool(Some(pool.clone()));
        model.run(bindings, model.output_ids(), Some(options))
    };
    run_model()?;
    let load_seconds = start.elapsed().as_secs_f64();
    let seconds = timing::measure_median_seconds(budget.parse()?, || Ok(run_model().map(drop)?))?;
    let memory_bytes = memory::read_peak_rss_bytes().unwrap_or(0) - baseline_bytes;

    for (index, output) in run_model()?.into_iter().enumerate() {
        fs::write(format!("{directory}/output.{index}.npy"), encode_output(output)?)?;
    }
    println!(
        r#"{{"seconds": {seconds}, "load_seconds": {load_seconds}, "memory_bytes": {memory_bytes}}}"#
    );
    Ok(())
}
