//! The runner's suite under criterion: `cargo bench -p benches -- FILTER`.
//!
//! `TILEWORK_CASES` names a case file to run instead.

use anyhow::Result;
use benches::Isa;
use benches::case::{CaseFile, DEFAULT_MEMORY_GIB};
use criterion::{Criterion, SamplingMode, Throughput};
use std::env;
use std::time::{Duration, Instant};

fn main() -> Result<()> {
    let files = match env::var_os("TILEWORK_CASES") {
        Some(path) => vec![CaseFile::read(path.as_ref(), DEFAULT_MEMORY_GIB)?],
        None => CaseFile::load_suite(DEFAULT_MEMORY_GIB)?,
    };
    let mut criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(1))
        .configure_from_args();
    files.iter().for_each(|file| run_file(&mut criterion, file));
    criterion.final_summary();
    Ok(())
}

fn run_file(criterion: &mut Criterion, file: &CaseFile) {
    let mut group = criterion.benchmark_group(&file.name);
    group.sampling_mode(SamplingMode::Flat);
    for case in &file.cases {
        // Built on first use, so that a case that the filter excludes costs nothing.
        let mut built = None;
        group.throughput(Throughput::Elements(case.problem.count_operations() as u64));
        group.bench_function(&case.text, |bencher| {
            let build = || case.problem.build(Isa::best()).expect("the case builds");
            let workload = built.get_or_insert_with(build);
            bencher.iter_custom(|calls| {
                rayon::scope(|_| {
                    let start = Instant::now();
                    (0..calls).try_for_each(|_| workload.call()).expect("the case runs");
                    start.elapsed()
                })
            });
        });
    }
    group.finish();
}
