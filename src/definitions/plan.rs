//! Tries the entries of an import on a copy of the catalog, to tell what they would change and
//! which must be left out.
//!
//! As in RabbitMQ, an existing queue or exchange is never a reason to refuse an import, however it
//! differs from the file's.

use foldhash::HashSet;

use super::{Error, Result};
use crate::base::Name;
use crate::catalog::{
    Catalog, Command, DeclareRules, Destination, ImportEntry, Outcome, PolicyKind,
};

/// What becomes of an entry that the catalog refuses, other than for a queue or exchange that
/// differs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OnRefusal {
    /// The whole import fails.
    Fail,
    /// The entry is skipped with a warning. This is for a file that is known to be sound, so that
    /// only the state of the broker can be the cause.
    Skip,
}

/// What an import would do. Nothing has changed until `entries` are submitted.
#[derive(Default)]
pub(crate) struct Plan {
    /// What to submit as one [`Command::Import`].
    pub(crate) entries: Vec<ImportEntry>,
    /// In words, one for each entry of the file that changes something.
    pub(crate) changes: Vec<String>,
    pub(crate) warnings: Vec<String>,
    /// The configuration can forbid such a change, which the caller must check.
    pub(crate) changes_operator_policies: bool,
}

impl Plan {
    pub(crate) fn new(
        catalog: &Catalog,
        entries: Vec<ImportEntry>,
        rules: DeclareRules,
        on_refusal: OnRefusal,
    ) -> Result<Self> {
        let mut planner = Planner {
            catalog: catalog.clone(),
            rules,
            on_refusal,
            differing_exchanges: HashSet::default(),
            last_changed_label: String::new(),
            plan: Self::default(),
        };
        for entry in entries {
            planner.add(entry)?;
        }
        Ok(planner.plan)
    }
}

struct Planner {
    /// A copy of the catalog, with the entries so far applied.
    catalog: Catalog,
    rules: DeclareRules,
    on_refusal: OnRefusal,
    /// The existing exchanges that differ from the file's, by vhost and name.
    differing_exchanges: HashSet<(Name, Name)>,
    /// The label of the last entry that changed something. One entry of the file may have become
    /// several commands.
    last_changed_label: String,
    plan: Plan,
}

impl Planner {
    fn add(&mut self, ImportEntry { label, command }: ImportEntry) -> Result<()> {
        // The binding is meant for the file's queue, and would hand its messages to whichever
        // client holds the name.
        if self.binds_exclusive_queue(&command) {
            let warning =
                format!("skipped {label}: a connection has a queue of that name to itself");
            self.plan.warnings.push(warning);
            return Ok(());
        }
        let with_rules = self.rules.attach(command.clone());
        match self.catalog.dry_run(&with_rules) {
            Ok(outcome) => {
                if outcome.is_change() {
                    self.record_change(&label, &command, outcome);
                }
                self.plan.entries.push(ImportEntry {
                    label,
                    command: with_rules,
                });
            }
            Err(error) if self.declares_what_exists(&command) => {
                if let Command::DeclareExchange { vhost, name, .. } = command {
                    self.differing_exchanges.insert((vhost, name));
                }
                let warning = format!("left {label} as it is, unlike the file's: {}", error.text);
                self.plan.warnings.push(warning);
            }
            Err(error)
                if self.on_refusal == OnRefusal::Skip
                    || self.binds_differing_exchange(&command) =>
            {
                self.plan
                    .warnings
                    .push(format!("skipped {label}: {}", error.text));
            }
            Err(error) => return Err(Error::new(error.text).within(&label)),
        }
        Ok(())
    }

    fn record_change(&mut self, label: &str, command: &Command, outcome: Outcome) {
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
