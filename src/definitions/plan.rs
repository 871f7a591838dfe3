//! Tries the entries of an import on a copy of the catalog, to tell what they would change and
//! which must be left out.
//!
//! As in RabbitMQ, an existing queue or exchange is never a reason to refuse an import, however it
//! differs from the file's.

use std::collections::BTreeMap;
use std::mem;

use foldhash::HashSet;

use super::{Error, Result, differences};
use crate::base::Name;
use crate::catalog::{
    Catalog, Command, DeclareRules, Destination, Edit, ImportEntry, Limit, Outcome, PolicyKind,
};

/// An error lists no more faults than this.
const MAX_FAULTS_LISTED: usize = 100;

/// What [`Import`](super::Import) has read.
#[derive(Clone)]
pub(crate) struct Entries {
    /// In the order in which they must be applied.
    pub(super) entries: Vec<ImportEntry>,
    pub(super) warnings: Vec<String>,
    /// One for each entry that could not be read.
    pub(super) faults: Vec<String>,
}

/// What an import would do. Nothing has changed until `entries` are submitted.
///
/// Faulty entries are left out. Call [`check`](Self::check) or [`skip_faults`](Self::skip_faults)
/// to say whether the rest may go ahead.
#[derive(Default)]
pub(crate) struct Plan {
    /// What to submit as one [`Command::Import`].
    pub(crate) entries: Vec<ImportEntry>,
    /// In words, one for each entry of the file that changes something.
    pub(crate) changes: Vec<String>,
    pub(crate) warnings: Vec<String>,
    /// The configuration can forbid such a change, which the caller must check.
    pub(crate) changes_operator_policies: bool,
    /// One for each entry that could not be read, or that the catalog refuses.
    faults: Vec<String>,
}

impl Plan {
    pub(crate) fn new(catalog: &Catalog, read: Entries, rules: DeclareRules) -> Self {
        let mut planner = Planner {
            catalog: catalog.clone(),
            rules,
            differing_exchanges: HashSet::default(),
            queue_limits: BTreeMap::new(),
            last_changed_label: String::new(),
            plan: Self {
                warnings: read.warnings,
                faults: read.faults,
                ..Self::default()
            },
        };
        for entry in read.entries {
            planner.add(entry);
        }
        for limit in mem::take(&mut planner.queue_limits).into_values() {
            planner.add_unlisted(limit);
        }
        if catalog.has_administrator() && !planner.catalog.has_administrator() {
            let warning = "no user is left with the tag 'administrator' and a password";
            planner.plan.warnings.push(warning.into());
        }
        planner.plan
    }

    /// Fails with every fault, one to a line.
    pub(crate) fn check(&self) -> Result<()> {
        let count = self.faults.len();
        let listed = self.faults[..count.min(MAX_FAULTS_LISTED)].join("\n");
        match count {
            0 => Ok(()),
            1 => Err(Error::new(listed)),
            2..=MAX_FAULTS_LISTED => {
                Err(Error::new(format!("{count} entries are faulty:\n{listed}")))
            }
            _ => Err(Error::new(format!(
                "{count} entries are faulty, and these are the first {MAX_FAULTS_LISTED}:\n{listed}"
            ))),
        }
    }

    /// Turns each fault into a warning, at the end of the list, and returns how many there were.
    pub(crate) fn skip_faults(&mut self) -> usize {
        let count = self.faults.len();
        let skipped = self
            .faults
            .drain(..)
            .map(|fault| format!("skipped {fault}"));
        self.warnings.extend(skipped);
        count
    }
}

struct Planner {
    /// A copy of the catalog, with the entries so far applied.
    catalog: Catalog,
    rules: DeclareRules,
    /// The existing exchanges that differ from the file's, by vhost and name.
    differing_exchanges: HashSet<(Name, Name)>,
    /// By vhost, the entries that set `max-queues`. A vhost may have more queues than that, and so
    /// may its export, so such a limit is lifted until the file's queues are declared.
    queue_limits: BTreeMap<Name, ImportEntry>,
    /// The label of the last entry that changed something. One entry of the file may have become
    /// several commands.
    last_changed_label: String,
    plan: Plan,
}

impl Planner {
    fn add(&mut self, ImportEntry { label, command }: ImportEntry) {
        // The binding is meant for the file's queue, and would hand its messages to whichever
        // client holds the name.
        if self.binds_exclusive_queue(&command) {
            let warning =
                format!("skipped {label}: a connection has a queue of that name to itself");
            self.plan.warnings.push(warning);
            return;
        }
        let with_rules = self.rules.attach(command.clone());
        match self.catalog.dry_run(&with_rules) {
            Ok((outcome, edits)) => {
                if outcome.is_change() {
                    self.record_change(&label, &command, outcome, &edits);
                }
                self.plan.entries.push(ImportEntry {
                    label: label.clone(),
                    command: with_rules,
                });
                self.lift_if_queue_limit(ImportEntry { label, command });
            }
            Err(error) if self.declares_what_exists(&command) => {
                if let Command::DeclareExchange { vhost, name, .. } = command {
                    self.differing_exchanges.insert((vhost, name));
                }
                let warning = format!("left {label} as it is, unlike the file's: {}", error.text);
                self.plan.warnings.push(warning);
            }
            Err(error) if self.binds_differing_exchange(&command) => {
                let warning = format!("skipped {label}: {}", error.text);
                self.plan.warnings.push(warning);
            }
            Err(error) => self.plan.faults.push(format!("{label}: {}", error.text)),
        }
    }

    fn lift_if_queue_limit(&mut self, entry: ImportEntry) {
        let Command::SetLimit {
            limit: Limit::VhostQueues,
            of: vhost,
            ..
        } = &entry.command
        else {
            return;
        };
        self.add_unlisted(ImportEntry {
            label: entry.label.clone(),
            command: Command::SetLimit {
                limit: Limit::VhostQueues,
                of: vhost.clone(),
                value: None,
            },
        });
        self.queue_limits.insert(vhost.clone(), entry);
    }

    /// Adds a step that is no change in the eyes of the file's author.
    fn add_unlisted(&mut self, entry: ImportEntry) {
        if self.catalog.dry_run(&entry.command).is_ok() {
            self.plan.entries.push(entry);
        }
    }

    fn record_change(&mut self, label: &str, command: &Command, outcome: Outcome, edits: &[Edit]) {
        self.plan.changes_operator_policies |= matches!(
            command,
            Command::PutPolicy {
                kind: PolicyKind::Operator,
                ..
            }
        );
        if self.last_changed_label != label {
            let verb = match outcome {
                Outcome::Created => "create",
                _ => "update",
            };
            self.plan.changes.push(format!("{verb} {label}"));
            label.clone_into(&mut self.last_changed_label);
        }
        let change = self
            .plan
            .changes
            .last_mut()
            .expect("the entry has just been listed");
        if change.starts_with("update") {
            for difference in edits.iter().flat_map(differences::describe) {
                *change += if change.ends_with(label) { ": " } else { "; " };
                *change += &difference;
            }
        }
    }

    fn declares_what_exists(&self, command: &Command) -> bool {
        match command {
            Command::DeclareQueue { vhost, name, .. } => {
                let vhost = self.catalog.vhost(vhost);
                vhost.is_some_and(|vhost| vhost.queue(name).is_some())
            }
            Command::DeclareExchange { vhost, name, .. } => {
                let vhost = self.catalog.vhost(vhost);
                vhost.is_some_and(|vhost| vhost.exchange(name).is_some())
            }
            _ => false,
        }
    }

    fn binds_exclusive_queue(&self, command: &Command) -> bool {
        let Command::Bind(binding) = command else {
            return false;
        };
        let Destination::Queue(name) = &binding.destination else {
            return false;
        };
        let vhost = self.catalog.vhost(&binding.vhost);
        vhost
            .and_then(|vhost| vhost.queue(name))
            .is_some_and(|queue| queue.owner.is_some())
    }

    /// An existing exchange of another type may refuse a binding key that is valid for the type in
    /// the file.
    fn binds_differing_exchange(&self, command: &Command) -> bool {
        let Command::Bind(binding) = command else {
            return false;
        };
        self.differing_exchanges
            .contains(&(binding.vhost.clone(), binding.source.clone()))
    }
}
