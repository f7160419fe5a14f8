//! Non-maximum suppression.

use super::emit::Lowering;
use super::view::View;
use crate::program::{Kernel, Operands};
use crate::tensor::DataType;
use tilework_core::{Error, Result};

struct Suppression {
    box_count: usize,
    class_count: usize,
    max_boxes_per_class: usize,
    iou_threshold: f32,
    score_threshold: f32,
    /// Whether a box is its centre and size, rather than two corners.
    has_center_points: bool,
}

impl Lowering {
    /// Returns room for the most `[sample, class, box]` rows that can be selected, and their count.
    pub(super) fn suppress_boxes(
        &mut self,
        [boxes, scores]: [View; 2],
        [max_count, iou_threshold, score_threshold]: [Option<View>; 3],
        has_center_points: bool,
    ) -> Result<Vec<View>> {
        scores.check_rank("scores", 3..=3)?;
        let [batch, class_count, box_count] = [0, 1, 2].map(|axis| scores.shape[axis]);
        if boxes.shape[..] != [batch, box_count, 4] {
            return Err(Error::shape(
                "boxes",
                format_args!("[{batch}, {box_count}, 4]"),
                boxes.shape,
            ));
        }
        let max_count =
            self.read_optional::<i64>(max_count)?.first().map_or(0, |&count| count.max(0));
        let suppression = Suppression {
            box_count,
            class_count,
            max_boxes_per_class: usize::try_from(max_count).unwrap_or(usize::MAX).min(box_count),
            iou_threshold: self.read_optional(iou_threshold)?.first().copied().unwrap_or(0.0),
            score_threshold: self
                .read_optional(score_threshold)?
                .first()
                .copied()
                .unwrap_or(f32::NEG_INFINITY),
            has_center_points,
        };
        let row_count = batch * class_count * suppression.max_boxes_per_class;
        let rows = self.declare_output(DataType::I64, &[row_count, 3], &[])?;
        let count = self.declare_output(DataType::I64, &[1], &[])?;
        let scratch = self.declare_output(DataType::I64, &[box_count], &[])?;
        let inputs =
            vec![self.make_row_major(boxes)?.access(), self.make_row_major(scores)?.access()];
        let kernel = Kernel::other("NonMaxSuppression", move |operands| {
            suppression.run(operands);
            Ok(())
        });
        self.emit_step(kernel, inputs, &[rows, count, scratch], None)?;
        Ok(vec![rows, count])
    }
}

impl Suppression {
    fn run(&self, operands: &Operands<'_>) {
        let (boxes, _) = operands.input::<f32>(0).as_chunks::<4>();
        let (rows, _) = operands.output::<i64>(0).as_chunks_mut::<3>();
        let (scratch, mut row_count) = (operands.output::<i64>(2), 0);
        for (line, scores) in operands.input::<f32>(1).chunks(self.box_count.max(1)).enumerate() {
            let (sample, class) = (line / self.class_count, line % self.class_count);
            let get_box =
                |index: i64| self.to_intervals(boxes[sample * self.box_count + index as usize]);
            let passing = (0..).zip(scores).filter(|&(_, &score)| score > self.score_threshold);
            let candidate_count =
                scratch.iter_mut().zip(passing).map(|(slot, (index, _))| *slot = index).count();
            let candidates = &mut scratch[..candidate_count];
            candidates.sort_unstable_by(|&a, &b| {
                scores[b as usize].total_cmp(&scores[a as usize]).then(a.cmp(&b))
            });
            let first_row = row_count;
            for &index in &*candidates {
                if row_count - first_row == self.max_boxes_per_class {
                    break;
                }
                let overlaps = |row: &[i64; 3]| {
                    compute_iou(get_box(row[2]), get_box(index)) > self.iou_threshold
                };
                if !rows[first_row..row_count].iter().any(overlaps) {
                    rows[row_count] = [sample as i64, class as i64, index];
                    row_count += 1;
                }
            }
        }
        operands.output::<i64>(1)[0] = row_count as i64;
    }

    /// The box's `[min, max]` on each of its two axes.
    fn to_intervals(&self, [a, b, c, d]: [f32; 4]) -> [[f32; 2]; 2] {
        [[a, c], [b, d]].map(|[first, second]| match self.has_center_points {
            true => [first - second / 2.0, first + second / 2.0],
            false => [first.min(second), first.max(second)],
        })
    }
}

/// The area of the intersection over that of the union. It is NaN if both boxes are empty.
fn compute_iou(a: [[f32; 2]; 2], b: [[f32; 2]; 2]) -> f32 {
    let compute_area =
        |sides: [[f32; 2]; 2]| sides.iter().map(|[min, max]| (max - min).max(0.0)).product::<f32>();
    let intersection =
        compute_area([0, 1].map(|axis| [a[axis][0].max(b[axis][0]), a[axis][1].min(b[axis][1])]));
    intersection / (compute_area(a) + compute_area(b) - intersection)
}
