//! The last step: keeps movers running, shows how far they are, and tells when nothing is left.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, sleep, timeout};

use super::copy::Definitions;
use super::mover::{self, MoverState};
use super::progress::{self, Display};
use super::sink::Sink;
use super::survey::{Queue, QueueKey, Survey};
use super::{Migration, say};
use crate::cli::ctl::failure::{Result, Status};
use crate::cli::ctl::output::items;

/// Each mover has a connection. With more queues than this, idle movers make way for others.
const MAX_MOVERS: usize = 100;

const ROUND_INTERVAL: Duration = Duration::from_millis(500);

/// A message may pass from one queue to another while they are counted, so once is not enough.
const EMPTY_ROUNDS: u32 = 3;

/// How long `--until-empty` waits for a delayed exchange to release another message.
const DELAY_PATIENCE: Duration = Duration::from_secs(10);

const STOP_TIMEOUT: Duration = Duration::from_secs(5);

struct Forwarding {
    migration: Rc<Migration>,
    states: BTreeMap<QueueKey, Rc<MoverState>>,
    movers: BTreeMap<QueueKey, JoinHandle<()>>,
    /// The queues that a copy of the definitions has been tried for, and those that the new broker has.
    tried: BTreeSet<QueueKey>,
    copied: BTreeSet<QueueKey>,
    display: Display,
    /// For how many rounds in a row nothing was left to move.
    empty_rounds: u32,
}

pub(super) async fn run(
    migration: Rc<Migration>,
    first_survey: Survey,
    until_empty: bool,
) -> Result<()> {
    let is_interrupted = on_signals()?;
    let mut forwarding = Forwarding {
        copied: queues_of_new_broker(&migration).await?,
        tried: first_survey
            .chosen_queues(&migration.scope)
            .map(|queue| queue.key.clone())
            .collect(),
        migration,
        states: BTreeMap::new(),
        movers: BTreeMap::new(),
        display: Display::default(),
        empty_rounds: 0,
    };
    say("Moving messages. Switch the consumers to the new broker, and then the publishers");
    let mut result = None;
    while result.is_none() && !is_interrupted.load(Ordering::Relaxed) {
        let began = Instant::now();
        match forwarding.round().await {
            Ok(ending) => result = ending.filter(|_| until_empty),
            Err(failure) => {
                forwarding.empty_rounds = 0;
                forwarding
                    .display
                    .show(vec![format!("Waiting for {}", failure.text)]);
            }
        }
        // A broker with many queues takes long to list them, and must have time for its clients.
        sleep(
            ROUND_INTERVAL
                .max(3 * began.elapsed())
                .min(10 * ROUND_INTERVAL),
        )
        .await;
    }
    forwarding.stop().await;
    match result {
        Some(result) => result,
        None if until_empty => {
            Err(Status::Incomplete.because("interrupted. Run it again to go on"))
        }
        None => Ok(()),
    }
}

/// The first signal sets the flag, and the second ends the process.
fn on_signals() -> Result<Arc<AtomicBool>> {
    let flag = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_default(signal, flag.clone())
            .and_then(|_| signal_hook::flag::register(signal, flag.clone()))
            .map_err(|error| Status::Other.because(error.to_string()))?;
    }
    Ok(flag)
}

async fn queues_of_new_broker(migration: &Migration) -> Result<BTreeSet<QueueKey>> {
    let queues = migration.new.list("queues", "vhost,name").await?;
    Ok(items(&queues).iter().map(QueueKey::of).collect())
}

impl Forwarding {
    /// Returns how `--until-empty` would end now, if it would.
    async fn round(&mut self) -> Result<Option<Result<()>>> {
        let migration = self.migration.clone();
        let mut survey = Survey::take(&migration).await?;
        self.copy_new_queues(&survey).await?;
        let is_quiet = self.is_quiet(&survey);
        if is_quiet {
            self.count_exactly(&mut survey).await?;
        }
        let (movable, lacking): (Vec<_>, Vec<_>) = survey
            .chosen_queues(&migration.scope)
            .partition(|queue| self.copied.contains(&queue.key));
        self.schedule(&movable);
        self.keep_from_expiring(&movable).await;

        let is_empty = is_quiet && movable.iter().all(|queue| queue.message_count == Some(0));
        self.empty_rounds = if is_empty { self.empty_rounds + 1 } else { 0 };
        let out_of_reach = progress::out_of_reach(&migration.scope, &survey, &lacking);
        let mut lines = progress::describe(&migration.scope, &survey, &movable, &self.states);
        lines.extend(
            out_of_reach
                .iter()
                .map(|what| format!("Out of reach: {what}")),
        );
        if self.empty_rounds < EMPTY_ROUNDS {
            self.display.show(lines);
            return Ok(None);
        }
        lines.extend(progress::conclude(
            &migration,
            &survey,
            out_of_reach.is_empty(),
        ));
        let unchanged_for = self.display.show_at_once(lines);
        if out_of_reach.is_empty() {
            return Ok(Some(Ok(())));
        }
        let may_yet_come = !survey.delayed.is_empty() && unchanged_for < DELAY_PATIENCE;
        let left = Status::Incomplete.because(format!(
            "these are still on the old broker: {}",
            out_of_reach.join("; ")
        ));
        Ok((!may_yet_come).then_some(Err(left)))
    }

    async fn copy_new_queues(&mut self, survey: &Survey) -> Result<()> {
        let migration = &*self.migration;
        // An auto-delete queue may be about to get its consumer.
        let is_wanted = |queue: &&Queue| !queue.is_auto_delete || queue.message_count > Some(0);
        let untried = survey
            .chosen_queues(&migration.scope)
            .filter(|queue| !self.tried.contains(&queue.key));
        let untried = Vec::from_iter(untried.filter(is_wanted).map(|queue| queue.key.clone()));
        if !untried.is_empty() {
            Definitions::read(migration, survey)
                .await?
                .copy_topology(migration)
                .await?;
            self.copied = queues_of_new_broker(migration).await?;
            self.tried.extend(untried);
        }
        Ok(())
    }

    /// Whether, by the listings, no client is left and no message that could be moved.
    fn is_quiet(&self, survey: &Survey) -> bool {
        let scope = &self.migration.scope;
        let has_clients = scope.queues.is_empty() && !survey.connections.is_empty();
        let is_busy = |queue: &Queue| {
            !queue.consumers.is_empty()
                || (queue.message_count > Some(0) && self.copied.contains(&queue.key))
        };
        let is_moving = self.states.values().any(|state| {
            state.held_count.get() > 0 || state.moved_at.get().elapsed() < ROUND_INTERVAL
        });
        !has_clients && !is_moving && !survey.chosen_queues(scope).any(is_busy)
    }

    /// Replaces the listing's counts, which may be seconds old, with those of this moment.
    async fn count_exactly(&self, survey: &mut Survey) -> Result<()> {
        let Migration { old, scope, .. } = &*self.migration;
        let mut queues = Vec::from_iter(
            survey
                .queues
                .values_mut()
                .filter(|queue| scope.has_queue(&queue.key) && !queue.is_temporary()),
        );
        for of_vhost in queues.chunk_by_mut(|one, other| one.key.vhost == other.key.vhost) {
            let end = old.connect(&of_vhost[0].key.vhost, Rc::default()).await?;
            for queue in of_vhost {
                let ready_count = end.count_ready(&queue.key.name).await.ok().map(u64::from);
                queue.message_count =
                    ready_count.map(|count| count.max(queue.message_count.unwrap_or(0)));
            }
            end.close().await;
        }
        Ok(())
    }

    fn schedule(&mut self, queues: &[&Queue]) {
        self.movers.retain(|_, task| !task.is_finished());
        let is_crowded = queues.len() > MAX_MOVERS;
        let by_key = BTreeMap::from_iter(queues.iter().map(|queue| (&queue.key, *queue)));
        let mut working_count = 0;
        for key in self.movers.keys() {
            let state = &self.states[key];
            let is_idle =
                state.held_count.get() == 0 && state.moved_at.get().elapsed() > 4 * ROUND_INTERVAL;
            if !by_key.contains_key(key) || (is_crowded && is_idle) {
                state.must_stop.set(true);
            }
            working_count += usize::from(state.hindrance.borrow().is_none());
        }
        let waiting = queues
            .iter()
            .filter(|queue| !self.movers.contains_key(&queue.key));
        let mut waiting =
            Vec::from_iter(waiting.filter(|queue| !is_crowded || queue.message_count != Some(0)));
        fastrand::shuffle(&mut waiting);
        for &queue in waiting
            .into_iter()
            .take(MAX_MOVERS.saturating_sub(working_count))
        {
            let state = self.states.entry(queue.key.clone()).or_default();
            state.must_stop.set(false);
            state.moved_at.set(Instant::now());
            let task = spawn_local(mover::run(
                self.migration.clone(),
                queue.clone(),
                state.clone(),
            ));
            self.movers.insert(queue.key.clone(), task);
        }
    }

    /// A queue with `x-expires` would otherwise go, with what was moved, before its consumer came.
    async fn keep_from_expiring(&self, queues: &[&Queue]) {
        for queue in queues.iter().filter(|queue| queue.expires) {
            Sink::touch(&self.migration.new, &queue.key).await;
        }
    }

    /// Lets each mover finish its batch, so that nothing is moved twice.
    async fn stop(self) {
        for state in self.states.values() {
            state.must_stop.set(true);
        }
        let all_ended = async {
            for task in self.movers.into_values() {
                _ = task.await;
            }
        };
        _ = timeout(STOP_TIMEOUT, all_ended).await;
        say(format!(
            "Moved {} messages in this run",
            progress::total_moved(&self.states)
        ));
    }
}
