//! `floor`: the bare relay for each scenario, and then the disk alone.

use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;

use super::disk::{BLOCK_BYTES, Disk};
use super::{Floor, FloorFigures, Pattern};
use crate::report::{BarChart, Chart, Document, Table, describe_rounds, units};
use crate::scenario::Scenario;
use crate::session::{Session, Status, Usage};
use crate::spread::Spread;

const LARGE_WRITE_BYTES: usize = 1024 * 1024;

#[derive(Serialize)]
struct Figures {
    scenarios: Vec<Row>,
    disk: Vec<DiskRow>,
}

#[derive(Serialize)]
struct Row {
    scenario: &'static str,
    #[serde(flatten)]
    floor: FloorFigures,
}

#[derive(Serialize)]
struct DiskRow {
    write_bytes: usize,
    at_a_time: usize,
    writes_per_second: Spread,
}

pub fn floor(
    session: &Session,
    floor: &Floor,
    scenarios: &[Scenario],
    rounds: u16,
) -> Result<Status> {
    let pattern = |scenario| Pattern::of(&session.plan(scenario)?).context(Usage);
    let patterns = scenarios.iter().map(pattern).collect::<Result<Vec<_>>>()?;
    let mut rows = Vec::new();
    for (scenario, pattern) in scenarios.iter().zip(&patterns) {
        let mut runs = Vec::new();
        for round in 1..=rounds {
            runs.extend(floor.measure(session, pattern, scenario.name, round)?);
        }
        rows.extend(FloorFigures::of(runs).map(|floor| Row {
            scenario: scenario.name,
            floor,
        }));
    }
    let disk = match &floor.disk {
        Some(disk) => measure_disk(session, disk, patterns[0].duration, rounds)?,
        None => Vec::new(),
    };
    let figures = Figures {
        scenarios: rows,
        disk,
    };
    let mut document = document(floor, &figures);
    let plan = session.plan(&scenarios[0])?;
    document.preface.push(describe_rounds(rounds, &plan));
    session.publish(document, &session.stamp(&figures))?;
    Ok(session.worst_of(Status::Success))
}

fn measure_disk(
    session: &Session,
    disk: &Disk,
    duration: Duration,
    rounds: u16,
) -> Result<Vec<DiskRow>> {
    let is_interrupted = || session.is_interrupted();
    let mut rows = Vec::new();
    for (write_bytes, at_a_time) in [
        (BLOCK_BYTES, 1),
        (LARGE_WRITE_BYTES, 1),
        (LARGE_WRITE_BYTES, 4),
    ] {
        let size = units::bytes(write_bytes as f64);
        let _shown = session.announce(format!("disk, {size}, {at_a_time} at a time"));
        let mut rates = Vec::new();
        for _ in 0..rounds {
            let rate = disk.measure(write_bytes, at_a_time, duration, &is_interrupted)?;
            rates.extend((!is_interrupted()).then_some(rate));
        }
        rows.extend(Spread::of(rates).map(|writes_per_second| DiskRow {
            write_bytes,
            at_a_time,
            writes_per_second,
        }));
    }
    Ok(rows)
}

fn document(floor: &Floor, figures: &Figures) -> Document {
    let mut relay = FloorFigures::table();
    let mut groups = Vec::new();
    for Row { scenario, floor } in &figures.scenarios {
        relay.rows.push(floor.table_row(scenario));
        let caption = format!("{}/s", units::count(floor.throughput));
        groups.push((scenario.to_string(), vec![(floor.throughput, caption)]));
    }
    let mut disk = Table::new(["synced direct writes", "writes/s", "spread", "bytes/s"]);
    for row in &figures.disk {
        let write_bytes = row.write_bytes as f64;
        let rate = row.writes_per_second;
        disk.rows.push(vec![
            format!("{}, {} at a time", units::bytes(write_bytes), row.at_a_time),
            units::count(rate.median),
            rate.range(units::compact),
            units::bytes((rate.median * write_bytes).round()),
        ]);
    }
    Document {
        title: "The floor: a bare relay, and the disk alone".into(),
        tables: vec![relay, disk],
        notes: floor.notes(),
        charts: vec![Chart::Bar(BarChart {
            title: "Messages a second".into(),
            names: vec!["floor".into()],
            groups,
        })],
        ..Document::default()
    }
}
