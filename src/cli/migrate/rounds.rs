//! The last step, in rounds: keeps movers running, shows how far they are, and tells when nothing is left.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, sleep, timeout};

use super::copy::CopiedTopology;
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

/// For how long the old broker must seem empty. A message may pass from one queue to another while
/// they are counted, and RabbitMQ lists a new client only after a period of its statistics or two.
const QUIET_TIME_OF_LEPUS: Duration = Duration::from_secs(1);
const QUIET_TIME_OF_RABBITMQ: Duration = Duration::from_secs(11);

/// How often new exchanges and bindings are looked for. A new queue is copied at once.
const CATCH_UP_INTERVAL: Duration = Duration::from_secs(30);

/// How long `--until-empty` waits for a delayed exchange to release another message.
const DELAY_PATIENCE: Duration = Duration::from_secs(10);

const STOP_TIMEOUT: Duration = Duration::from_secs(5);

struct Rounds {
    migration: Rc<Migration>,
    states: BTreeMap<QueueKey, Rc<MoverState>>,
    movers: BTreeMap<QueueKey, JoinHandle<()>>,
    topology: CopiedTopology,
    caught_up_at: Instant,
    /// The queues that a copy has been tried for, and those that the new broker has.
    tried: BTreeSet<QueueKey>,
    copied: BTreeSet<QueueKey>,
    display: Display,
    /// Since when there has been no client, and nothing left to move.
    quiet_since: Option<Instant>,
}

/// Where the migration stands after a round.
enum Standing {
    UnderWay,
    Complete,
    /// Only these are left, and they cannot be moved.
    Stuck(Vec<String>),
}

pub(super) async fn run(
    migration: Rc<Migration>,
    topology: CopiedTopology,
    until_empty: bool,
) -> Result<()> {
    let is_interrupted = on_signals()?;
    let mut rounds = Rounds {
        migration,
        states: BTreeMap::new(),
        movers: BTreeMap::new(),
        topology,
        caught_up_at: Instant::now(),
        tried: BTreeSet::new(),
        copied: BTreeSet::new(),
        display: Display::default(),
        quiet_since: None,
    };
    say("Moving messages. Switch the consumers to the new broker, and then the publishers");
    let mut standing = Standing::UnderWay;
    while matches!(standing, Standing::UnderWay) && !is_interrupted.load(Ordering::Relaxed) {
        let began = Instant::now();
        match rounds.round().await {
            Ok(reached) if until_empty => standing = reached,
            Ok(_) => {}
            Err(failure) => {
                rounds.quiet_since = None;
                rounds
                    .display
                    .show(vec![format!("Waiting for {}", failure.text)]);
            }
        }
        // A broker with many queues takes long to list them, and must have time for its clients.
        sleep((3 * began.elapsed()).clamp(ROUND_INTERVAL, 10 * ROUND_INTERVAL)).await;
    }
    rounds.stop().await;
    match standing {
        Standing::UnderWay if until_empty => {
            Err(Status::Incomplete.because("interrupted. Run it again to go on"))
        }
        Standing::UnderWay | Standing::Complete => Ok(()),
        Standing::Stuck(left) => Err(Status::Incomplete.because(format!(
            "these are still on the old broker: {}",
            left.join("; ")
        ))),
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

impl Rounds {
    async fn round(&mut self) -> Result<Standing> {
        let migration = self.migration.clone();
        let mut survey = Survey::take(&migration).await?;
        self.copy_new_queues(&survey).await?;
        let is_quiet = self.is_quiet(&survey) && survey.count_afresh(&migration).await? == 0;
        let (movable, lacking): (Vec<_>, Vec<_>) = survey
            .chosen_queues(&migration.scope)
            .partition(|queue| self.copied.contains(&queue.key));
        self.schedule(&movable);
        self.keep_from_expiring(&movable).await;

        if !is_quiet || movable.iter().any(|queue| queue.message_count != Some(0)) {
            self.quiet_since = None;
        } else if self.quiet_since.is_none() {
            self.catch_up(&survey).await?;
            self.quiet_since = Some(Instant::now());
        }
        let out_of_reach = progress::out_of_reach(&migration.scope, &survey, &lacking);
        let mut lines = progress::describe(&migration.scope, &survey, &movable, &self.states);
        lines.extend(
            out_of_reach
                .iter()
                .map(|what| format!("Out of reach: {what}")),
        );
        let quiet_time = if migration.old.is_lepus() {
            QUIET_TIME_OF_LEPUS
        } else {
            QUIET_TIME_OF_RABBITMQ
        };
        if self
            .quiet_since
            .is_none_or(|time| time.elapsed() < quiet_time)
        {
            self.display.show(lines);
            return Ok(Standing::UnderWay);
        }
        lines.extend(progress::conclude(
            &migration,
            &survey,
            out_of_reach.is_empty(),
        ));
        let unchanged_for = self.display.show_at_once(lines);
        Ok(if out_of_reach.is_empty() {
            Standing::Complete
        } else if !survey.delayed.is_empty() && unchanged_for < DELAY_PATIENCE {
            Standing::UnderWay
        } else {
            Standing::Stuck(out_of_reach)
        })
    }

    async fn copy_new_queues(&mut self, survey: &Survey) -> Result<()> {
        for (key, _) in self
            .states
            .iter()
            .filter(|(_, state)| state.lacks_queue.take())
        {
            self.topology.forget(key);
            self.tried.remove(key);
        }
        // An auto-delete queue may be about to get its consumer.
        let is_wanted = |queue: &&Queue| !queue.is_auto_delete || queue.message_count > Some(0);
        let untried = survey
            .chosen_queues(&self.migration.scope)
            .filter(|queue| !self.tried.contains(&queue.key));
        let untried = Vec::from_iter(untried.filter(is_wanted).map(|queue| queue.key.clone()));
        if !untried.is_empty() || self.caught_up_at.elapsed() >= CATCH_UP_INTERVAL {
            self.catch_up(survey).await?;
            self.tried.extend(untried);
        }
        Ok(())
    }

    async fn catch_up(&mut self, survey: &Survey) -> Result<()> {
        self.topology.catch_up(&self.migration, survey).await?;
        let queues = self.migration.new.list("queues", "vhost,name").await?;
        self.copied = items(&queues).iter().map(QueueKey::of).collect();
        self.caught_up_at = Instant::now();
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
            state.left_count.get() > Some(0) || state.moved_at.get().elapsed() < ROUND_INTERVAL
        });
        !has_clients && !is_moving && !survey.chosen_queues(scope).any(is_busy)
    }

    fn schedule(&mut self, queues: &[&Queue]) {
        self.movers.retain(|_, task| !task.is_finished());
        let is_crowded = queues.len() > MAX_MOVERS;
        let by_key = BTreeMap::from_iter(queues.iter().map(|queue| (&queue.key, *queue)));
        let mut working_count = 0;
        for key in self.movers.keys() {
            let state = &self.states[key];
            let is_idle = state.left_count.get() == Some(0)
                && state.moved_at.get().elapsed() > 4 * ROUND_INTERVAL;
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
