//! Finds all that stands in the way of a migration, and changes nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use indicatif::{HumanBytes, HumanCount};
use serde_json::Value;

use super::copy::Definitions;
use super::survey::{QueueKey, Survey};
use super::{Migration, say};
use crate::catalog::Pattern;
use crate::cli::ctl::failure::{NotFound, Result};
use crate::cli::ctl::output::{items, text};
use crate::config::plugins::BUILT_IN;

const LOW_DELIVERY_LIMIT: u64 = 5;

#[derive(Default)]
struct Verdict {
    /// What cannot be taken.
    problems: Vec<String>,
    /// What will differ.
    notes: Vec<String>,
}

/// Prints what it finds, and returns how many problems there are.
pub(super) async fn run(
    migration: &Migration,
    survey: &Survey,
    definitions: &Definitions,
) -> Result<usize> {
    let mut verdict = Verdict::default();
    if migration.new.is_lepus() {
        verdict.add_import_report(&definitions.try_import(migration).await?);
        verdict.check_plugins(migration);
        verdict.check_clients(survey);
        verdict.check_static_shovels(migration).await?;
    } else {
        verdict.check_exchange_types(migration, definitions);
    }
    verdict.check_access(migration, survey, definitions).await?;
    verdict.notes.extend(definitions.notes.iter().cloned());
    for (exchange, count) in &survey.delayed {
        let count = count.map_or("its".into(), |count| format!("its {}", HumanCount(count)));
        verdict.notes.push(format!(
            "{exchange} keeps {count} messages out of reach until their delays are over"
        ));
    }
    for queue in survey
        .queues
        .values()
        .filter(|queue| queue.is_temporary() && queue.message_count > Some(0))
    {
        verdict.notes.push(format!(
            "queue {} goes with its client, and its messages are not moved",
            queue.key
        ));
    }

    for queue in survey.chosen_queues(&migration.scope) {
        if let Some(limit) = queue
            .delivery_limit
            .filter(|&limit| limit < LOW_DELIVERY_LIMIT)
        {
            verdict.notes.push(format!("queue {} has a delivery limit of {limit}. A kill of this command counts as one delivery of the batch in hand", queue.key));
        }
    }

    print_backlog(migration, survey);
    for note in &verdict.notes {
        say(format!("Note: {note}"));
    }
    for problem in &verdict.problems {
        say(format!("Problem: {problem}"));
    }
    if verdict.problems.is_empty() {
        say("The check found no problem");
    }
    Ok(verdict.problems.len())
}

impl Verdict {
    fn add_import_report(&mut self, report: &Value) {
        let warnings = items(&report["warnings"]);
        let fault_count = report["faults"].as_u64().unwrap_or(0) as usize;
        let (notes, faults) = warnings.split_at(warnings.len().saturating_sub(fault_count));
        self.notes
            .extend(notes.iter().map(|note| text(note).to_owned()));
        self.problems.extend(
            faults
                .iter()
                .map(|fault| text(fault).trim_start_matches("skipped ").to_owned()),
        );
        // These replace something that the new broker has.
        let updates = items(&report["changes"])
            .iter()
            .map(text)
            .filter(|change| change.starts_with("update"));
        self.notes
            .extend(updates.map(|change| format!("the copy will {change}")));
    }

    fn check_plugins(&mut self, migration: &Migration) {
        let enabled = items(&migration.old.nodes)
            .iter()
            .flat_map(|node| items(&node["enabled_plugins"]));
        let lacking: BTreeSet<_> = enabled
            .map(text)
            .filter(|name| !BUILT_IN.contains(name))
            .collect();
        self.notes.extend(
            lacking
                .iter()
                .map(|name| format!("Lepus lacks the plugin {name}")),
        );
    }

    async fn check_static_shovels(&mut self, migration: &Migration) -> Result<()> {
        let shovels = migration
            .old
            .get(&["shovels"])
            .await
            .optional()?
            .unwrap_or_default();
        for shovel in items(&shovels)
            .iter()
            .filter(|it| it["type"] == "static" && migration.scope.is_everything())
        {
            self.problems.push(format!(
                "shovel '{}' is in advanced.config. Define it as a parameter",
                text(&shovel["name"])
            ));
        }
        Ok(())
    }

    fn check_clients(&mut self, survey: &Survey) {
        let foreign = survey
            .connections
            .iter()
            .filter(|it| !it.protocol.starts_with("AMQP 0-") && !it.protocol.is_empty());
        let clients: BTreeSet<_> = foreign
            .map(|it| {
                format!(
                    "client {} speaks {}, which Lepus does not",
                    it.client, it.protocol
                )
            })
            .collect();
        self.problems.extend(clients);
    }

    /// RabbitMQ has no dry run, so its other objections come only with the import.
    fn check_exchange_types(&mut self, migration: &Migration, definitions: &Definitions) {
        let known = items(&migration.new.overview["exchange_types"]);
        for exchange in items(&definitions.file["exchanges"]) {
            if exchange["internal"] != true
                && !known.iter().any(|it| it["name"] == exchange["type"])
            {
                self.problems.push(format!(
                    "exchange {} has the type {}, which needs a plugin",
                    QueueKey::of(exchange),
                    exchange["type"]
                ));
            }
        }
    }

    /// No tag stands in for the permission to read a queue.
    async fn check_access(
        &mut self,
        migration: &Migration,
        survey: &Survey,
        definitions: &Definitions,
    ) -> Result<()> {
        let user = migration.old.user().unwrap_or_default();
        let mut by_vhost: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        for queue in survey.chosen_queues(&migration.scope) {
            by_vhost
                .entry(&queue.key.vhost)
                .or_default()
                .push(&queue.key.name);
        }
        for (vhost, queues) in by_vhost {
            let remedy =
                format!("rabbitmqctl set_permissions -p '{vhost}' '{user}' '.*' '.*' '.*'");
            match migration.old.connect(vhost, Rc::default()).await {
                Ok(end) => end.close().await,
                Err(failure) => {
                    self.problems.push(format!(
                        "vhost '{vhost}' cannot be opened on {}. See --from-amqp, or run: {remedy}",
                        failure.text
                    ));
                    continue;
                }
            }
            let granted = items(&definitions.file["permissions"])
                .iter()
                .find(|it| it["vhost"] == vhost && it["user"] == user);
            if let Some(Ok(pattern)) = granted.map(|it| Pattern::new(text(&it["read"])))
                && let Some(queue) = queues
                    .iter()
                    .find(|queue| !pattern.matches(queue.as_bytes()))
            {
                self.problems.push(format!(
                    "user '{user}' may not read queue '{queue}' in vhost '{vhost}'. Run: {remedy}"
                ));
            }
        }
        Ok(())
    }
}

fn print_backlog(migration: &Migration, survey: &Survey) {
    let queues = Vec::from_iter(survey.chosen_queues(&migration.scope));
    let count = queues.iter().filter_map(|queue| queue.message_count).sum();
    let bytes = queues.iter().map(|queue| queue.bytes).sum();
    say(format!(
        "To move: {} messages, {}, from {} queues",
        HumanCount(count),
        HumanBytes(bytes),
        queues.len()
    ));
    for queue in queues.iter().filter(|queue| queue.message_count > Some(0)) {
        say(format!(
            "  {}: {}",
            queue.key,
            HumanCount(queue.message_count.unwrap_or(0))
        ));
    }
}
