//! Says in words how far a migration is.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use indicatif::HumanCount;
use tokio::time::Instant;

use super::mover::MoverState;
use super::survey::{Queue, QueueKey, Scope, Survey};
use super::{Migration, say};

const REPORT_INTERVAL: Duration = Duration::from_secs(2);

/// Prints a report only if it differs from the last.
#[derive(Default)]
pub(super) struct Display {
    lines: Vec<String>,
    shown_at: Option<Instant>,
}

impl Display {
    pub(super) fn show(&mut self, lines: Vec<String>) {
        if self
            .shown_at
            .is_none_or(|time| time.elapsed() >= REPORT_INTERVAL)
        {
            self.show_at_once(lines);
        }
    }

    /// Returns for how long the report has been the same.
    pub(super) fn show_at_once(&mut self, lines: Vec<String>) -> Duration {
        if lines != self.lines {
            say("");
            lines.iter().for_each(say);
            self.lines = lines;
            self.shown_at = Some(Instant::now());
        }
        self.shown_at.map_or(Duration::ZERO, |time| time.elapsed())
    }
}

pub(super) fn total_moved(states: &BTreeMap<QueueKey, Rc<MoverState>>) -> HumanCount {
    HumanCount(states.values().map(|state| state.moved_count.get()).sum())
}

/// The totals, a line for each queue that there is something to say of, and the clients.
pub(super) fn describe(
    scope: &Scope,
    survey: &Survey,
    queues: &[&Queue],
    states: &BTreeMap<QueueKey, Rc<MoverState>>,
) -> Vec<String> {
    let left_count = queues
        .iter()
        .map(|queue| left_in(queue, states.get(&queue.key).map(Rc::as_ref)))
        .sum();
    let mut lines = vec![format!(
        "Moved {}, left {}",
        total_moved(states),
        HumanCount(left_count)
    )];
    lines.extend(
        queues
            .iter()
            .filter_map(|queue| describe_queue(queue, states.get(&queue.key).map(Rc::as_ref))),
    );

    let mut clients: BTreeMap<&str, usize> = BTreeMap::new();
    for connection in survey
        .connections
        .iter()
        .filter(|_| scope.queues.is_empty())
    {
        *clients.entry(&connection.client).or_default() += 1;
    }
    for (client, count) in clients {
        let times = if count > 1 {
            format!(", {count} times")
        } else {
            String::new()
        };
        lines.push(format!(
            "Still connected to the old broker: {client}{times}"
        ));
    }
    lines
}

/// A mover's count is current, but leaves out what other consumers have unacked.
fn left_in(queue: &Queue, state: Option<&MoverState>) -> u64 {
    match state.and_then(|state| state.left_count.get()) {
        Some(count) if queue.consumers.is_empty() => count,
        current => current.max(queue.message_count).unwrap_or(0),
    }
}

fn describe_queue(queue: &Queue, state: Option<&MoverState>) -> Option<String> {
    let moved_count = state.map_or(0, |state| state.moved_count.get());
    let left_count = left_in(queue, state);
    let hindrance = state.and_then(|state| state.hindrance.borrow().clone());
    if moved_count + left_count == 0 && queue.consumers.is_empty() && hindrance.is_none() {
        return None;
    }
    let mut line = format!(
        "  {}: moved {}, left {}",
        queue.key,
        HumanCount(moved_count),
        HumanCount(left_count)
    );
    if !queue.consumers.is_empty() {
        line += &format!(
            "; still consumed by {}",
            Vec::from_iter(queue.consumers.iter().cloned()).join(", ")
        );
    }
    if let Some(hindrance) = hindrance {
        line += &format!("; {hindrance}");
    }
    Some(line)
}

/// The messages that cannot be moved. `lacking` are the queues that the new broker does not have.
pub(super) fn out_of_reach(scope: &Scope, survey: &Survey, lacking: &[&Queue]) -> Vec<String> {
    let held_by = |count: Option<u64>, holder: &str| match count {
        Some(0) => None,
        Some(count) => Some(format!("{} messages in {holder}", HumanCount(count))),
        None => Some(format!("any messages in {holder}")),
    };
    let delayed = survey.delayed.iter().filter(|_| scope.queues.is_empty());
    let in_exchanges = delayed.filter_map(|(exchange, count)| held_by(*count, exchange));
    let in_queues = lacking.iter().filter_map(|queue| {
        held_by(
            queue.message_count,
            &format!("queue {}, which the new broker lacks", queue.key),
        )
    });
    in_exchanges.chain(in_queues).collect()
}

/// What to say once no client is left, and no message that can be moved.
pub(super) fn conclude(migration: &Migration, survey: &Survey, is_all_moved: bool) -> Vec<String> {
    let Migration { old, new, scope } = migration;
    let mut lines = Vec::from_iter(
        survey
            .bridges
            .iter()
            .map(|bridge| format!("Still working on the old broker: {bridge}")),
    );
    if !survey.bridges.is_empty() {
        let start = if new.is_lepus() {
            "run 'lepus ctl resume_bridges'"
        } else {
            "add them to the new broker"
        };
        lines.push(format!(
            "Stop those first, let this move what they have brought in, and then {start}"
        ));
    }
    let product = if old.is_lepus() {
        "The old broker"
    } else {
        "RabbitMQ"
    };
    lines.push(if !is_all_moved {
        "All that is within reach has been moved".into()
    } else if !survey.bridges.is_empty() {
        "Apart from those, no messages and no clients are left".into()
    } else if !scope.queues.is_empty() {
        "These queues are empty on the old broker, and have no consumers".into()
    } else if !scope.is_everything() {
        "These vhosts are empty on the old broker, and have no clients".into()
    } else {
        format!("{product} can be turned off: it has no messages and no clients")
    });
    lines
}
