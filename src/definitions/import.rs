//! Reads definitions into one command that the catalog carries out whole or not at all. An import adds and updates,
//! and never removes.

use std::collections::BTreeMap;

use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{Error, Result, parameters};
use super::{mirroring, with_defaults};
use crate::base::Name;
use crate::catalog::{Catalog, Command, Destination, Entry, PolicyKind};
use crate::config::VhostDefaults;
use crate::definitions::commands::{self, USER_LIMITS, VHOST_LIMITS, one_of};
use crate::definitions::json::{self, Object, missing};

/// Each after those it depends on, with what one of its entries is called.
const SECTIONS: [(&str, &str); 10] = [
    ("users", "user"),
    ("vhosts", "vhost"),
    ("permissions", "permissions"),
    ("topic_permissions", "topic permissions"),
    ("global_parameters", "global parameter"),
    ("parameters", "parameter"),
    ("policies", "policy"),
    ("exchanges", "exchange"),
    ("queues", "queue"),
    ("bindings", "binding"),
];

/// The sections that only a file for the whole broker has come before this.
const FIRST_VHOST_SECTION: usize = 5;

pub(crate) struct Import<'a> {
    catalog: &'a Catalog,
    vhost_defaults: &'a VhostDefaults,
    /// Takes every entry, whatever vhost it names.
    into: Option<&'a str>,
    /// Gets all permissions in the vhosts that are new.
    importer: Option<Name>,
    entries: [Vec<Entry>; SECTIONS.len()],
    warnings: Vec<String>,
}

impl<'a> Import<'a> {
    pub(crate) fn new(
        catalog: &'a Catalog,
        vhost_defaults: &'a VhostDefaults,
        into: Option<&'a str>,
        importer: Option<Name>,
    ) -> Self {
        Self {
            catalog,
            vhost_defaults,
            into,
            importer,
            entries: Default::default(),
            warnings: Vec::new(),
        }
    }

    /// Adds a file. Only one of its entries at a time is held as a JSON tree, which is many times its size.
    pub(crate) fn read(&mut self, file: &[u8]) -> Result<()> {
        let text = with_lower_case_literals(&json::decode(file)?);
        let sections: BTreeMap<String, &RawValue> =
            serde_json::from_str(&text).map_err(json::not_json)?;
        let misspelt = sections.iter().filter(|(name, value)| {
            value.get().starts_with('[')
                && *name != "limits"
                && SECTIONS.iter().all(|(known, _)| known != name)
        });
        self.warnings
            .extend(misspelt.map(|(name, _)| format!("skipped the unknown section '{name}'")));
        for (index, (section, noun)) in SECTIONS.into_iter().enumerate() {
            let Some(list) = sections.get(section) else {
                continue;
            };
            let list: Option<Vec<&RawValue>> = serde_json::from_str(list.get())
                .map_err(|_| Error::new(format!("'{section}' must be a list")))?;
            if self.into.is_some() && index < FIRST_VHOST_SECTION {
                self.warnings.push(format!(
                    "skipped '{section}', which an import into one vhost does not take"
                ));
                continue;
            }
            for (number, raw) in (1..).zip(list.unwrap_or_default()) {
                let fields = Object::parse(raw.get().as_bytes())
                    .map_err(|error| error.within(&format!("entry {number} of '{section}'")))?;
                let label = self
                    .label(noun, &fields)
                    .unwrap_or_else(|| format!("entry {number} of '{section}'"));
                let commands = self
                    .commands(section, &fields, &label)
                    .map_err(|error| error.within(&label))?;
                self.entries[index].extend(commands.into_iter().map(|command| Entry {
                    label: label.clone(),
                    command,
                }));
            }
        }
        Ok(())
    }

    /// The entries in the order in which they must be applied, and the warnings.
    pub(crate) fn finish(self) -> (Vec<Entry>, Vec<String>) {
        (self.entries.into_iter().flatten().collect(), self.warnings)
    }

    fn label(&self, noun: &str, fields: &Object) -> Option<String> {
        let text = |name| fields.get(name).and_then(Value::as_str);
        let what = match noun {
            "binding" => format!(
                "from '{}' to '{}' with key '{}'",
                text("source")?,
                text("destination")?,
                text("routing_key").unwrap_or_default()
            ),
            "permissions" | "topic permissions" => format!("of user '{}'", text("user")?),
            "parameter" => format!("'{}' of {}", text("name")?, text("component")?),
            _ => format!("'{}'", text("name")?),
        };
        Some(match self.into.or(text("vhost")) {
            Some(vhost) => format!("{noun} {what} in vhost '{vhost}'"),
            None => format!("{noun} {what}"),
        })
    }

    fn commands(&mut self, section: &str, fields: &Object, label: &str) -> Result<Vec<Command>> {
        let into = self.into;
        let name = || fields.required_text("name");
        let vhost = || into.map_or_else(|| fields.required_text("vhost"), Ok);
        let with_limits = |command, known| {
            Ok([
                vec![command],
                commands::limits(known, name()?, &fields.object("limits")?)?,
            ]
            .concat())
        };
        let command = match section {
            "users" => {
                return with_limits(
                    commands::user(name()?, &with_tags(fields), self.catalog)?,
                    USER_LIMITS,
                );
            }
            "vhosts" => {
                let put = commands::vhost(name()?, fields, self.importer.clone())?;
                let put = with_defaults(put, self.vhost_defaults, self.catalog)?;
                return with_limits(put, VHOST_LIMITS);
            }
            "permissions" => {
                commands::permissions(vhost()?, fields.required_text("user")?, fields)?
            }
            "topic_permissions" => {
                commands::topic_permissions(vhost()?, fields.required_text("user")?, fields)?
            }
            "global_parameters" if parameters::is_private(name()?) => return Ok(Vec::new()),
            "global_parameters" => parameters::set(
                name()?,
                fields.get("value").ok_or_else(|| missing("value"))?,
            ),
            "parameters" => match fields.required_text("component")?.trim() {
                "vhost-limits" => {
                    return commands::limits(VHOST_LIMITS, vhost()?, &fields.object("value")?);
                }
                "operator_policy" => commands::policy(
                    vhost()?,
                    PolicyKind::Operator,
                    name()?,
                    &fields.object("value")?,
                )?,
                other => return Err(commands::unknown_component(other)),
            },
            "policies" => commands::policy(vhost()?, PolicyKind::Ordinary, name()?, fields)?,
            "exchanges" if name()?.is_empty() || name()?.starts_with("amq.") => {
                self.warnings
                    .push(format!("skipped {label}: the name is reserved"));
                return Ok(Vec::new());
            }
            "exchanges" => commands::exchange(vhost()?, name()?, fields)?,
            "queues" => commands::queue(vhost()?, name()?, fields)?,
            _ if fields.required_text("source")?.is_empty() => return Ok(Vec::new()),
            _ => Command::Bind(commands::binding(
                vhost()?,
                fields.required_text("source")?,
                destination(fields)?,
                fields,
            )?),
        };
        Ok(Vec::from_iter(self.adapt(command, label)))
    }

    /// Allows for what an export holds and a request may not.
    fn adapt(&mut self, mut command: Command, label: &str) -> Option<Command> {
        match &mut command {
            Command::DeclareQueue {
                name, server_named, ..
            } => *server_named = name.starts_with("amq.gen-"),
            Command::PutPolicy { policy, .. } => {
                if let Some(dropped) = mirroring::drop_keys(policy) {
                    self.warnings.push(dropped.warning(label));
                    if dropped.skips_policy() {
                        return None;
                    }
                }
            }
            _ => {}
        }
        Some(command)
    }
}

fn destination(fields: &Object) -> Result<Destination> {
    let name = fields.required_text("destination")?.into();
    match fields
        .word("destination_type")?
        .ok_or_else(|| missing("destination_type"))?
        .as_str()
    {
        "queue" => Ok(Destination::Queue(name)),
        "exchange" => Ok(Destination::Exchange(name)),
        other => Err(one_of("destination_type", "queue or exchange", other)),
    }
}

/// A file need not give a user's tags.
fn with_tags(fields: &Object) -> Object {
    let mut fields = fields.clone();
    fields.0.entry("tags").or_insert(json!([]));
    fields
}

/// Lets `TRUE` and `False` pass. Outside its strings, the case of JSON means nothing else.
fn with_lower_case_literals(text: &str) -> String {
    let (mut in_string, mut escaped) = (false, false);
    text.chars()
        .map(|letter| {
            in_string ^= letter == '"' && !escaped;
            escaped = in_string && letter == '\\' && !escaped;
            if in_string {
                letter
            } else {
                letter.to_ascii_lowercase()
            }
        })
        .collect()
}
