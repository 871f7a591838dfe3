//! Reads definitions files into catalog commands. An import adds and updates, and never removes.

use std::collections::BTreeMap;

use serde_json::Value;
use serde_json::value::RawValue;

use super::bridges;
use super::commands::{self, USER_LIMITS, VHOST_LIMITS, one_of};
use super::json::{self, Object, RawFields, missing};
use super::plan::Entries;
use super::{Error, Result, mirroring, oddities, parameters, with_defaults};
use crate::base::Name;
use crate::catalog::{Catalog, Command, Destination, ImportEntry, PolicyKind};
use crate::catalog::{Component, ParameterKey};
use crate::config::VhostDefaults;

/// A list in a definitions file. Sections are applied in this order, in which each comes after
/// those that it depends on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Section {
    Users,
    Vhosts,
    Permissions,
    TopicPermissions,
    GlobalParameters,
    Parameters,
    Policies,
    Exchanges,
    Queues,
    Bindings,
}

impl Section {
    const ALL: [Self; 10] = [
        Self::Users,
        Self::Vhosts,
        Self::Permissions,
        Self::TopicPermissions,
        Self::GlobalParameters,
        Self::Parameters,
        Self::Policies,
        Self::Exchanges,
        Self::Queues,
        Self::Bindings,
    ];

    /// The section's key in the file.
    fn key(self) -> &'static str {
        match self {
            Self::Users => "users",
            Self::Vhosts => "vhosts",
            Self::Permissions => "permissions",
            Self::TopicPermissions => "topic_permissions",
            Self::GlobalParameters => "global_parameters",
            Self::Parameters => "parameters",
            Self::Policies => "policies",
            Self::Exchanges => "exchanges",
            Self::Queues => "queues",
            Self::Bindings => "bindings",
        }
    }

    /// Whether only an import into the whole cluster takes the section.
    fn is_cluster_wide(self) -> bool {
        matches!(
            self,
            Self::Users
                | Self::Vhosts
                | Self::Permissions
                | Self::TopicPermissions
                | Self::GlobalParameters
        )
    }
}

/// Collects the entries of one or more files.
///
/// Call [`read`](Self::read) for each file, and then [`finish`](Self::finish). The entries have not
/// been tried on the catalog yet: give them to [`Plan::new`](super::Plan::new).
pub(crate) struct Import<'a> {
    catalog: &'a Catalog,
    vhost_defaults: &'a VhostDefaults,
    /// If set, every entry goes into this vhost, whatever vhost it names.
    target_vhost: Option<&'a str>,
    /// The user who gets all permissions in the vhosts that the import creates.
    importer: Option<Name>,
    /// Kept by section, so that a binding in one file can name a queue in a later one.
    entries: BTreeMap<Section, Vec<ImportEntry>>,
    warnings: Vec<String>,
    faults: Vec<String>,
    has_sections: bool,
}

impl<'a> Import<'a> {
    pub(crate) fn new(
        catalog: &'a Catalog,
        vhost_defaults: &'a VhostDefaults,
        target_vhost: Option<&'a str>,
        importer: Option<Name>,
    ) -> Self {
        Self {
            catalog,
            vhost_defaults,
            target_vhost,
            importer,
            entries: BTreeMap::new(),
            warnings: Vec::new(),
            faults: Vec::new(),
            has_sections: false,
        }
    }

    /// Adds a file. A JSON tree is many times the size of its text, so only one entry at a time is
    /// parsed into one. It fails only if the file is no JSON object: a faulty entry is noted, and
    /// reading goes on.
    pub(crate) fn read(&mut self, file: &[u8]) -> Result<()> {
        let text = with_lower_case_literals(&json::decode(file)?);
        if text.trim().is_empty() {
            self.warnings.push("the file is empty".into());
            return Ok(());
        }
        let RawFields(top_level) = serde_json::from_str(&text).map_err(json::not_json)?;
        for (key, value) in &top_level {
            if is_unknown_section(key, value) {
                self.warnings
                    .push(format!("skipped the unknown section '{key}'"));
            }
        }
        for section in Section::ALL {
            if let Some(list) = top_level.get(section.key()) {
                self.has_sections = true;
                self.read_section(section, list);
            }
        }
        Ok(())
    }

    /// Fails unless some file has been a definitions file, if only one with empty lists.
    pub(crate) fn require_definitions(&self) -> Result<()> {
        if self.has_sections {
            return Ok(());
        }
        let keys = Section::ALL.map(Section::key).join(", ");
        Err(Error::new(format!(
            "the file holds no definitions: it has none of the lists {keys}"
        )))
    }

    pub(crate) fn finish(self) -> Entries {
        Entries {
            entries: self.entries.into_values().flatten().collect(),
            warnings: self.warnings,
            faults: self.faults,
        }
    }

    fn read_section(&mut self, section: Section, list: &RawValue) {
        let key = section.key();
        let Ok(list) = serde_json::from_str::<Option<Vec<&RawValue>>>(list.get()) else {
            self.faults.push(format!("'{key}' must be a list"));
            return;
        };
        if self.target_vhost.is_some() && section.is_cluster_wide() {
            self.warnings.push(format!(
                "skipped '{key}', which an import into one vhost does not take"
            ));
            return;
        }
        for (index, raw) in list.unwrap_or_default().into_iter().enumerate() {
            if let Err(fault) = self.read_entry(section, index, raw) {
                self.faults.push(fault.reason);
            }
        }
    }

    fn read_entry(&mut self, section: Section, index: usize, raw: &RawValue) -> Result<()> {
        let position = || format!("entry {} of '{}'", index + 1, section.key());
        let mut fields =
            Object::parse(raw.get().as_bytes()).map_err(|error| error.within(&position()))?;
        let label = self.label(section, &fields).unwrap_or_else(position);
        match section {
            Section::Users => oddities::normalise_user(&mut fields),
            Section::Vhosts => {
                let warning = oddities::normalise_vhost(&mut fields);
                self.warnings
                    .extend(warning.map(|text| format!("{label}: {text}")));
            }
            Section::Exchanges => oddities::normalise_exchange(&mut fields),
            Section::Queues => oddities::normalise_queue(&mut fields),
            _ => {}
        }
        let commands = self
            .commands(section, &fields, &label)
            .map_err(|error| error.within(&label))?;
        let entries = self.entries.entry(section).or_default();
        for command in commands {
            let label = label.clone();
            entries.push(ImportEntry { label, command });
        }
        Ok(())
    }

    /// Leaves an entry out, as RabbitMQ does. It returns the entry's commands, which are none.
    fn skip(&mut self, label: &str, why: &str) -> Result<Vec<Command>> {
        self.warnings.push(format!("skipped {label}: {why}"));
        Ok(Vec::new())
    }

    /// What errors, warnings and the list of changes call an entry. `None` if the entry lacks the
    /// fields that identify it.
    fn label(&self, section: Section, fields: &Object) -> Option<String> {
        let text = |name| fields.get(name).and_then(Value::as_str);
        let object = match section {
            Section::Users => format!("user '{}'", text("name")?),
            Section::Vhosts => format!("vhost '{}'", text("name")?),
            Section::Permissions => format!("permissions of user '{}'", text("user")?),
            Section::TopicPermissions => format!("topic permissions of user '{}'", text("user")?),
            Section::GlobalParameters => format!("global parameter '{}'", text("name")?),
            Section::Parameters => {
                format!("parameter '{}' of {}", text("name")?, text("component")?)
            }
            Section::Policies => format!("policy '{}'", text("name")?),
            Section::Exchanges => format!("exchange '{}'", text("name")?),
            Section::Queues => format!("queue '{}'", text("name")?),
            Section::Bindings => format!(
                "binding from '{}' to '{}' with key '{}'",
                text("source")?,
                text("destination")?,
                text("routing_key").unwrap_or_default()
            ),
        };
        match self.target_vhost.or(text("vhost")) {
            Some(vhost) => Some(format!("{object} in vhost '{vhost}'")),
            None => Some(object),
        }
    }

    /// The commands for one entry of the file. There are none if the entry is skipped.
    fn commands(&mut self, section: Section, fields: &Object, label: &str) -> Result<Vec<Command>> {
        let commands = match section {
            Section::Users => self.user(fields)?,
            Section::Vhosts => self.vhost(fields)?,
            Section::Permissions => {
                let vhost = self.vhost_of(fields)?;
                let user = fields.required_text("user")?;
                vec![commands::permissions(vhost, user, fields)?]
            }
            Section::TopicPermissions => {
                let vhost = self.vhost_of(fields)?;
                let user = fields.required_text("user")?;
                vec![commands::topic_permissions(vhost, user, fields)?]
            }
            Section::GlobalParameters => global_parameter(fields)?,
            Section::Parameters => self.parameter(fields, label)?,
            Section::Policies => {
                let vhost = self.vhost_of(fields)?;
                let name = fields.required_text("name")?;
                let put = commands::policy(vhost, PolicyKind::Ordinary, name, fields)?;
                self.without_mirroring(put, label)
            }
            Section::Exchanges => self.exchange(fields, label)?,
            Section::Queues => self.queue(fields, label)?,
            Section::Bindings => self.binding(fields, label)?,
        };
        Ok(commands)
    }

    fn vhost_of<'f>(&self, fields: &'f Object) -> Result<&'f str>
    where
        'a: 'f,
    {
        match self.target_vhost {
            Some(vhost) => Ok(vhost),
            None => fields.required_text("vhost"),
        }
    }

    fn user(&self, fields: &Object) -> Result<Vec<Command>> {
        let name = fields.required_text("name")?;
        let mut commands = vec![commands::user(name, fields, self.catalog)?];
        let limits = fields.object("limits")?;
        commands.extend(commands::limits(USER_LIMITS, name, &limits)?);
        Ok(commands)
    }

    fn vhost(&self, fields: &Object) -> Result<Vec<Command>> {
        let name = fields.required_text("name")?;
        let put = commands::vhost(name, fields, self.importer.clone())?;
        let mut commands = vec![with_defaults(put, self.vhost_defaults, self.catalog)?];
        let limits = fields.object("limits")?;
        commands.extend(commands::limits(VHOST_LIMITS, name, &limits)?);
        Ok(commands)
    }

    fn parameter(&mut self, fields: &Object, label: &str) -> Result<Vec<Command>> {
        match fields.required_text("component")?.trim() {
            "vhost-limits" => {
                let vhost = self.vhost_of(fields)?;
                commands::limits(VHOST_LIMITS, vhost, &fields.object("value")?)
            }
            "operator_policy" => {
                let vhost = self.vhost_of(fields)?;
                let name = fields.required_text("name")?;
                let value = fields.object("value")?;
                let put = commands::policy(vhost, PolicyKind::Operator, name, &value)?;
                Ok(self.without_mirroring(put, label))
            }
            other => {
                let component = Component::from_name(other)
                    .ok_or_else(|| commands::unknown_component(other))?;
                let key = ParameterKey::new(
                    self.vhost_of(fields)?,
                    component,
                    fields.required_text("name")?,
                );
                Ok(vec![bridges::Checked::read(key, fields)?.command])
            }
        }
    }

    /// Drops a policy's `ha-*` keys, and the whole policy if it has no use without them.
    fn without_mirroring(&mut self, mut put: Command, label: &str) -> Vec<Command> {
        if let Command::PutPolicy { policy, .. } = &mut put
            && let Some(dropped) = mirroring::drop_keys(policy)
        {
            self.warnings.push(dropped.warning(label));
            if dropped.skips_policy() {
                return Vec::new();
            }
        }
        vec![put]
    }

    fn exchange(&mut self, fields: &Object, label: &str) -> Result<Vec<Command>> {
        let name = fields.required_text("name")?;
        if name.is_empty() || name.starts_with("amq.") {
            return self.skip(label, "the name is reserved");
        }
        let vhost = self.vhost_of(fields)?;
        Ok(vec![commands::exchange(vhost, name, fields)?])
    }

    fn queue(&mut self, fields: &Object, label: &str) -> Result<Vec<Command>> {
        let vhost = self.vhost_of(fields)?;
        let name = fields.required_text("name")?;
        // An export may hold a queue that the broker named, though no client may ask for the name.
        let is_generated_name = name.starts_with("amq.gen-");
        if name.starts_with("amq.") && !is_generated_name {
            return self.skip(label, "the name is reserved");
        }
        let mut declare = commands::queue(vhost, name, fields)?;
        if let Command::DeclareQueue {
            server_named,
            durable,
            auto_delete,
            arguments,
            ..
        } = &mut declare
        {
            *server_named = is_generated_name;
            let kind = arguments.get("x-queue-type").and_then(|kind| kind.as_str());
            if kind == Some("quorum") && (!*durable || *auto_delete) {
                return self.skip(label, "a quorum queue must be durable, and not auto-delete");
            }
        }
        Ok(vec![declare])
    }

    fn binding(&mut self, fields: &Object, label: &str) -> Result<Vec<Command>> {
        let source = fields.required_text("source")?;
        // Every queue is bound to the default exchange already.
        if source.is_empty() {
            return Ok(Vec::new());
        }
        let vhost = self.vhost_of(fields)?;
        let destination = destination(fields)?;
        if matches!(&destination, Destination::Exchange(name) if name.is_empty()) {
            return self.skip(label, "nothing can be bound to the default exchange");
        }
        let binding = commands::binding(vhost, source, destination, fields)?;
        Ok(vec![Command::Bind(binding)])
    }
}

/// A list under an unknown key is probably a misspelt section. `limits` is not: RabbitMQ's export
/// of one vhost has it.
fn is_unknown_section(key: &str, value: &RawValue) -> bool {
    let is_list = value.get().starts_with('[');
    let is_known = key == "limits" || Section::ALL.iter().any(|section| section.key() == key);
    is_list && !is_known
}

fn global_parameter(fields: &Object) -> Result<Vec<Command>> {
    let name = fields.required_text("name")?;
    if parameters::is_private(name) {
        return Ok(Vec::new());
    }
    let value = fields.0.get("value").ok_or_else(|| missing("value"))?;
    Ok(vec![parameters::set(name, value)])
}

fn destination(fields: &Object) -> Result<Destination> {
    let name = fields.required_text("destination")?.into();
    match fields.keyword("destination_type")?.as_deref() {
        Some("queue") => Ok(Destination::Queue(name)),
        Some("exchange") => Ok(Destination::Exchange(name)),
        Some(other) => Err(one_of("destination_type", "queue or exchange", other)),
        None => Err(missing("destination_type")),
    }
}

/// Lowers the case of everything outside strings, so that `TRUE` and `False` are accepted. That
/// changes the meaning of no valid JSON.
fn with_lower_case_literals(text: &str) -> String {
    let mut lowered = String::with_capacity(text.len());
    let mut in_string = false;
    let mut is_escaped = false;
    for character in text.chars() {
        if is_escaped {
            is_escaped = false;
        } else if character == '"' {
            in_string = !in_string;
        } else if character == '\\' && in_string {
            is_escaped = true;
        }
        lowered.push(if in_string {
            character
        } else {
            character.to_ascii_lowercase()
        });
    }
    lowered
}
