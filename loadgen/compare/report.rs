//! The report of `compare`.

use super::{Cell, Comparison, Row};
use crate::engine::Plan;
use crate::floor::{Floor, FloorFigures};
use crate::report::units::{self, or_dash};
use crate::report::{BarChart, Chart, Document, Table, Trend, describe_rounds};

pub fn document(comparison: &Comparison, rows: &[Row], plan: &Plan) -> Document {
    let brokers = comparison.brokers.iter();
    let labels: Vec<_> = brokers.map(|broker| broker.label.clone()).collect();
    let server = |(index, label): (usize, &String)| {
        let mut runs = rows.iter().flat_map(|row| &row.brokers[index].medians.runs);
        Some(format!("{label} is {}", runs.next()?.server))
    };
    let mut preface: Vec<_> = labels.iter().enumerate().filter_map(server).collect();
    preface.push(describe_rounds(comparison.rounds, plan));

    let mut tables = vec![
        figures(&labels, rows, comparison.floor.is_some()),
        spreads(&labels, rows),
    ];
    if comparison.brokers[0].pid.is_some() {
        tables.push(costs(&labels, rows));
    }
    let mut floors = FloorFigures::table();
    let floor_row = |row: &Row| Some(row.floor.as_ref()?.table_row(row.scenario));
    floors.rows.extend(rows.iter().filter_map(floor_row));
    tables.push(floors);

    let mut notes = vec!["A ratio above 1 means more throughput or, if paced, a lower p99.".into()];
    notes.extend(comparison.floor.iter().flat_map(Floor::notes));
    Document {
        title: labels.join(" vs "),
        preface,
        tables,
        notes,
        problems: Vec::new(),
        charts: vec![ratio_chart(labels, rows)],
        trends: rows.iter().map(trend).collect(),
    }
}

impl Row {
    fn figure(&self, throughput: Option<f64>, p99_us: Option<f64>) -> String {
        match (p99_us, throughput) {
            (Some(p99), _) if self.is_paced => format!("p99 {}", units::microseconds(p99)),
            (_, Some(throughput)) => format!("{}/s", units::count(throughput)),
            _ => "-".into(),
        }
    }

    fn figure_of(&self, cell: &Cell) -> String {
        if cell.medians.failed {
            return "failed".into();
        }
        self.figure(cell.medians.throughput, cell.medians.p99_us)
    }
}

fn figures(labels: &[String], rows: &[Row], has_floor: bool) -> Table {
    let mut table = Table::new(["scenario"]);
    table.header.extend_from_slice(labels);
    for label in &labels[1..] {
        table.header.push(format!("{label} vs {}", labels[0]));
    }
    if has_floor {
        table.header.push("floor".into());
        let ratios = labels.iter().map(|label| format!("{label} vs floor"));
        table.header.extend(ratios);
    }
    for row in rows {
        let mut cells: Vec<_> = row.brokers.iter().map(|cell| row.figure_of(cell)).collect();
        for cell in &row.brokers[1..] {
            cells.push(or_dash(cell.ratio, units::ratio));
        }
        if has_floor {
            let figure = |floor: &FloorFigures| row.figure(Some(floor.throughput), floor.p99_us);
            cells.push(or_dash(row.floor.as_ref(), figure));
            for cell in &row.brokers {
                cells.push(or_dash(cell.ratio_to_floor, units::ratio));
            }
        }
        table.push(row.scenario, cells);
    }
    table
}

fn spreads(labels: &[String], rows: &[Row]) -> Table {
    let mut table = Table::new(["spread"]);
    table.header.extend_from_slice(labels);
    for row in rows {
        let spread = |Cell { medians, .. }: &Cell| match medians.p99_us_spread {
            Some(spread) if row.is_paced => spread.range(units::microseconds),
            _ => or_dash(medians.throughput_spread, |spread| {
                spread.range(units::compact)
            }),
        };
        table.push(row.scenario, row.brokers.iter().map(spread));
    }
    table
}

fn costs(labels: &[String], rows: &[Row]) -> Table {
    let mut table = Table::new(["scenario"]);
    for label in labels {
        let headers = ["% of a core", "CPU/message", "memory"];
        table
            .header
            .extend(headers.map(|header| format!("{label} {header}")));
    }
    for row in rows {
        let costs = |Cell { medians, .. }: &Cell| {
            [
                or_dash(medians.cpu_percent, units::percent),
                or_dash(medians.cpu_us_per_message, units::microseconds),
                or_dash(medians.peak_resident_bytes, units::bytes),
            ]
        };
        table.push(row.scenario, row.brokers.iter().flat_map(costs));
    }
    table
}

fn ratio_chart(labels: Vec<String>, rows: &[Row]) -> Chart {
    let group = |row: &Row| {
        let bar = |(index, cell): (usize, &Cell)| match cell.ratio {
            Some(ratio) if index > 0 => (
                ratio,
                format!("{}, {}", units::ratio(ratio), row.figure_of(cell)),
            ),
            ratio => (ratio.unwrap_or(0.0), row.figure_of(cell)),
        };
        let bars = row.brokers.iter().enumerate().map(bar).collect();
        (row.scenario.to_owned(), bars)
    };
    Chart::Bar(BarChart {
        title: format!("Speed relative to {}", labels[0]),
        names: labels,
        groups: rows.iter().map(group).collect(),
    })
}

fn trend(row: &Row) -> Trend {
    let series = |cell: &Cell| Trend::p99_of(&cell.broker, &cell.medians.runs);
    Trend {
        name: row.scenario.into(),
        series: row.brokers.iter().map(series).collect(),
    }
}
