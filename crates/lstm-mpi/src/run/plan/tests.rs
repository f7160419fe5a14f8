use tilework_simd::Isa;

use super::*;
use crate::{CellKind, CellWeights, Direction, Gru, Lstm, RecurrentBuilder, Rnn};

/// Packs zero weights for the portable backend, so that no plan depends on the host.
fn build_layer<C: CellKind>(builder: RecurrentBuilder<'static, C>) -> PackedLayer {
    let descriptor = builder.validate_settings().unwrap();
    let weights = vec![0.0; descriptor.structure.gate_count() * descriptor.h_size().pow(2)];
    let mut builder = builder.isa(Isa::Portable);
    for _ in 0..descriptor.cell_count() {
        builder = builder.weights(CellWeights::new(&weights, &weights));
    }
    builder.pack().unwrap()
}

fn create_shape(step_count: usize, batch_size: usize) -> BatchShape {
    BatchShape { step_count, batch_size, batch_first: false }
}

fn count_threads(plan: Plan) -> usize {
    plan.task_count() * plan.team.member_count
}

/// Every valid plan on at most `thread_count` threads.
fn list_all_plans(model: &CostModel<'_>, thread_count: usize) -> Vec<Plan> {
    let mut plans = Vec::new();
    for direction_task_count in 1..=model.direction_count {
        for batch_task_count in 1..=model.batch_size.min(thread_count) {
            let max_member_count = thread_count / (direction_task_count * batch_task_count);
            for member_count in 1..=max_member_count.min(MAX_TEAM_SIZE) {
                for fuses_two_steps in [false, model.can_fuse_two_steps] {
                    let team = TeamPlan { member_count, fuses_two_steps };
                    plans.push(Plan { direction_task_count, batch_task_count, team });
                }
            }
        }
    }
    plans
}

#[test]
fn the_plan_is_as_fast_as_exhaustive_search_on_4_to_64_threads() {
    let layers = [
        build_layer(Lstm::builder(512, 512)),
        build_layer(Lstm::builder(128, 128).direction(Direction::Bidirectional)),
        build_layer(Gru::builder(330, 330)),
        build_layer(Gru::builder(200, 200).linear_before_reset(false)),
        build_layer(Rnn::builder(700, 700)),
    ];
    for (layer, profile) in
        layers.iter().flat_map(|l| [(l, &CpuProfile::ZEN3), (l, &CpuProfile::ZEN5)])
    {
        for shape in
            [(1, 1), (25, 1), (25, 4), (25, 17), (25, 128)].map(|(t, n)| create_shape(t, n))
        {
            let model = CostModel::new(profile, layer, shape);
            for thread_count in 4..=64 {
                let plan = model.select_plan(thread_count);
                let all_plans = list_all_plans(&model, thread_count);
                assert!(all_plans.contains(&plan), "{plan:?} on {thread_count} threads");
                let all_cycles = all_plans.into_iter().map(|plan| model.estimate_cycles(plan));
                assert_eq!(
                    model.estimate_cycles(plan),
                    all_cycles.fold(f64::INFINITY, f64::min),
                    "{plan:?} on {thread_count} threads, for {shape:?} of {layer:?}"
                );
            }
        }
    }
}

#[test]
fn an_oversubscribed_pool_gets_one_thread_per_core() {
    let layer = build_layer(Lstm::builder(256, 256));
    let two_cores = CpuProfile { core_count: 2, ..CpuProfile::ZEN3 };
    for shape in [create_shape(50, 1), create_shape(50, 32)] {
        let plan_in_pool = |profile: &CpuProfile, thread_count| {
            test_support::run_in_pool(thread_count, || Plan::new(profile, &layer, shape))
        };
        let expected = plan_in_pool(&two_cores, 2);
        assert_eq!(count_threads(expected), 2);
        assert_eq!(plan_in_pool(&two_cores, 16), expected);
        assert_eq!(plan_in_pool(&two_cores, 64), expected);
        assert!(count_threads(plan_in_pool(&CpuProfile::ZEN3, 16)) > 2);
    }
}

/// The reproducibility tests use these shapes to cover each schedule.
#[test]
fn each_kind_of_parallelism_is_selected_where_it_applies() {
    let select_plan = |layer: &PackedLayer, shape, thread_count| {
        CostModel::new(&CpuProfile::ZEN3, layer, shape).select_plan(thread_count)
    };
    let wide = build_layer(Gru::builder(330, 330));
    assert!(select_plan(&wide, create_shape(48, 1), 1).team.fuses_two_steps);
    assert!(!select_plan(&wide, create_shape(1, 1), 1).team.fuses_two_steps);
    assert_eq!(select_plan(&wide, create_shape(48, 1), 3).team.member_count, 3);
    let narrow = build_layer(Gru::builder(24, 24));
    assert_eq!(select_plan(&narrow, create_shape(12, 150), 3).batch_task_count, 3);
    let bidirectional = build_layer(Gru::builder(330, 330).direction(Direction::Bidirectional));
    assert_eq!(select_plan(&bidirectional, create_shape(12, 2), 2).direction_task_count, 2);
}

#[test]
fn every_sequence_is_in_exactly_one_group() {
    for (batch_task_count, batch_size) in [(1, 1), (1, 300), (3, 3), (3, 1000)] {
        let plan = Plan { batch_task_count, ..Plan::SERIAL };
        let tasks = 0..batch_task_count;
        let groups: Vec<_> = tasks.flat_map(|task| plan.list_groups(task, batch_size)).collect();
        assert!(groups.iter().all(|group| group.len() <= plan.max_group_size(batch_size)));
        let mut samples: Vec<_> = groups.into_iter().flatten().collect();
        samples.sort_unstable();
        assert!(samples.into_iter().eq(0..batch_size));
    }
}
