//! The ratios to the peers, as a strip chart.

use crate::peers::MODEL_PEERS;
use crate::record::{Record, find_fastest, geometric_mean};
use svg::node::element::{Circle, Group, Line, Rectangle, TSpan, Text, Title};
use svg::{Document, Node};

const WIDTH: f64 = 820.0;
const ROW_HEIGHT: f64 = 34.0;
/// The margins around the plot.
const LEFT_MARGIN: f64 = 270.0;
const RIGHT_MARGIN: f64 = 90.0;
const TOP_MARGIN: f64 = 66.0;
const BOTTOM_MARGIN: f64 = 52.0;

const TEXT_COLOR: &str = "#1f2328";
const SECONDARY_COLOR: &str = "#656d76";
const GRID_COLOR: &str = "#e3e6ea";
const FASTER_COLOR: &str = "#0b6bcb";
const SLOWER_COLOR: &str = "#d9600f";
const PEER_COLORS: [&str; MODEL_PEERS.len()] =
    [FASTER_COLOR, "#57606a", SLOWER_COLOR, "#1a7f37", "#8250df"];

/// The ratios that may get a grid line. Of two that are closer than `TICK_SPACING`, the earlier is kept.
const TICKS: [f64; 14] =
    [1.0, 10.0, 0.1, 100.0, 0.01, 2.0, 0.5, 5.0, 0.2, 20.0, 3.0, 1.5, 0.75, 1.25];
const TICK_SPACING: f64 = 44.0;

/// What a chart shows.
struct Plot {
    rows: Vec<Row>,
    caption: Text,
    /// The heading of the column of markers.
    marker_name: &'static str,
}

struct Row {
    title: String,
    dots: Vec<Dot>,
    /// The ratio that is drawn as a bar, and printed on the right.
    marker: f64,
}

/// One ratio, and its tooltip.
struct Dot {
    ratio: f64,
    colour: &'static str,
    label: String,
}

/// A logarithmic axis, so that twice as fast and twice as slow lie equally far from 1.
struct Axis {
    min_ratio: f64,
    max_ratio: f64,
}

impl Axis {
    fn x(&self, ratio: f64) -> f64 {
        let fraction = (ratio / self.min_ratio).ln() / (self.max_ratio / self.min_ratio).ln();
        (LEFT_MARGIN + fraction * (WIDTH - LEFT_MARGIN - RIGHT_MARGIN)).round()
    }

    fn ticks(&self) -> Vec<f64> {
        let mut ticks = Vec::new();
        for tick in TICKS.into_iter().filter(|tick| (self.min_ratio..self.max_ratio).contains(tick))
        {
            if ticks.iter().all(|&other| (self.x(tick) - self.x(other)).abs() >= TICK_SPACING) {
                ticks.push(tick);
            }
        }
        ticks
    }
}

/// Draws the chart, or returns `None` if no case has a peer.
pub fn draw_chart(records: &[Record]) -> Option<Document> {
    let Plot { rows, caption, marker_name } = match records.iter().all(|r| r.footprint.is_some()) {
        true => plot_models(records),
        false => plot_files(records),
    };
    let ratios = || rows.iter().flat_map(|row| &row.dots).map(|dot| dot.ratio);
    let axis = Axis {
        min_ratio: ratios().reduce(f64::min)?.min(0.75) / 1.08,
        max_ratio: ratios().reduce(f64::max)?.max(2.0) * 1.08,
    };

    let bottom = TOP_MARGIN + ROW_HEIGHT * rows.len() as f64;
    let mut chart = Document::new()
        .set("viewBox", (0.0, 0.0, WIDTH, bottom + BOTTOM_MARGIN))
        .set("width", WIDTH)
        .set("font-family", "system-ui, Helvetica, Arial, sans-serif")
        .set("font-size", 13)
        .add(Rectangle::new().set("width", "100%").set("height", "100%").set("fill", "white"))
        .add(
            draw_text("Tilework against the fastest other library", 16.0, 26.0)
                .set("font-size", 17),
        )
        .add(caption)
        .add(
            draw_right_aligned_text(marker_name, WIDTH - 24.0, TOP_MARGIN - 4.0)
                .set("fill", SECONDARY_COLOR),
        )
        .add(draw_grid(&axis, bottom));
    for (index, row) in rows.iter().enumerate() {
        chart.append(draw_row(&axis, row, TOP_MARGIN + ROW_HEIGHT * (index as f64 + 0.5)));
    }
    Some(chart)
}

/// A row for each file, and a dot for each case.
fn plot_files(records: &[Record]) -> Plot {
    let create_dot = |record: &Record| {
        let (peer, ratio) = find_fastest(&record.peers)?;
        let colour = if ratio < 1.0 { SLOWER_COLOR } else { FASTER_COLOR };
        Some(Dot { ratio, colour, label: format!("{}: {ratio:.2}× {peer}", record.case) })
    };
    let create_row = |run: &[Record]| {
        let title = run[0].title().replace(".txt,", ",");
        let dots = run.iter().filter_map(create_dot).collect();
        Some(Row { title, dots, marker: compute_mean_ratio(run)? })
    };
    let mut rows = Vec::from_iter(records.chunk_by(Record::is_same_run).filter_map(create_row));
    rows.sort_by(|a, b| a.title.cmp(&b.title));
    let caption =
        "Each dot is a case, and the bar is their geometric mean. Orange cases are slower.";
    Plot { rows, caption: create_caption(caption), marker_name: "mean" }
}

/// A row for each model, and a dot for each peer. A row of geometric means ends each run.
fn plot_models(records: &[Record]) -> Plot {
    let peers = || MODEL_PEERS.into_iter().zip(PEER_COLORS);
    let create_row = |title: String, records: &[Record]| {
        let create_dot = |(peer, colour)| {
            let ratios =
                Vec::from_iter(records.iter().filter_map(|r| Some(r.peers.get(peer)?.ratio)));
            let ratio = (!ratios.is_empty()).then(|| geometric_mean(&ratios))?;
            Some(Dot { ratio, colour, label: format!("{ratio:.2}× {peer}") })
        };
        let dots = peers().filter_map(create_dot).collect();
        Some(Row { title, dots, marker: compute_mean_ratio(records)? })
    };
    let mut rows = Vec::new();
    for run in records.chunk_by(Record::is_same_run) {
        rows.extend(run.chunks(1).filter_map(|model| create_row(model[0].case.clone(), model)));
        rows.extend(create_row(run[0].title(), run));
    }
    let caption =
        create_caption("The bar is the fastest peer. A run's last row is its geometric mean.");
    let add_legend = |caption: Text, (peer, colour)| {
        caption.add(TSpan::new(format!("● {peer}")).set("dx", 10).set("fill", colour))
    };
    Plot { rows, caption: peers().fold(caption, add_legend), marker_name: "fastest" }
}

/// The geometric mean of the ratios to each case's fastest peer, if any case has one.
fn compute_mean_ratio(records: &[Record]) -> Option<f64> {
    let ratios = Vec::from_iter(records.iter().filter_map(|r| Some(find_fastest(&r.peers)?.1)));
    (!ratios.is_empty()).then(|| geometric_mean(&ratios))
}

fn create_caption(content: &str) -> Text {
    draw_text(content, 16.0, 46.0).set("fill", SECONDARY_COLOR)
}

fn draw_grid(axis: &Axis, bottom: f64) -> Group {
    let centred = |label: &str, x, y| draw_text(label, x, y).set("text-anchor", "middle");
    let middle = (LEFT_MARGIN + WIDTH - RIGHT_MARGIN) / 2.0;
    let name = centred("the peer's time over Tilework's", middle, bottom + 38.0);
    let mut grid = Group::new().add(name.set("fill", SECONDARY_COLOR));
    for tick in axis.ticks() {
        let x = axis.x(tick);
        grid.append(draw_vertical_line(
            x,
            TOP_MARGIN,
            bottom,
            if tick == 1.0 { SECONDARY_COLOR } else { GRID_COLOR },
        ));
        grid.append(centred(&format!("{tick}×"), x, bottom + 17.0));
    }
    grid
}

fn draw_row(axis: &Axis, Row { title, dots, marker }: &Row, y: f64) -> Group {
    let mut row = Group::new().add(draw_right_aligned_text(title, LEFT_MARGIN - 14.0, y + 4.0));
    for (index, dot) in dots.iter().enumerate() {
        // Vertical jitter keeps dots with equal ratios from overlapping.
        let offset = (index * 2 % 5) as f64 * 3.0 - 6.0;
        let circle = Circle::new().set("cx", axis.x(dot.ratio)).set("cy", y + offset).set("r", 4);
        row.append(circle.set("fill", dot.colour).set("opacity", 0.6).add(Title::new(&dot.label)));
    }
    row.add(
        draw_vertical_line(axis.x(*marker), y - 12.0, y + 12.0, TEXT_COLOR)
            .set("stroke-width", 2.5),
    )
    .add(
        draw_right_aligned_text(&format!("{marker:.2}×"), WIDTH - 24.0, y + 4.0)
            .set("font-weight", "bold"),
    )
}

fn draw_text(content: &str, x: f64, y: f64) -> Text {
    Text::new(content).set("x", x).set("y", y).set("fill", TEXT_COLOR)
}

/// Draws text that is right-aligned at `x`.
fn draw_right_aligned_text(content: &str, x: f64, y: f64) -> Text {
    draw_text(content, x, y).set("text-anchor", "end")
}

fn draw_vertical_line(x: f64, top: f64, bottom: f64, colour: &str) -> Line {
    Line::new().set("x1", x).set("x2", x).set("y1", top).set("y2", bottom).set("stroke", colour)
}
