//! Builds the command that a starting node applies before it serves clients: the configured
//! definitions or, in a new data directory, the default user and vhost.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::parameters::{self, CLUSTER_TAGS, IMPORTED_DIGEST};
use super::plan::Plan;
use super::{Import, vhost_defaults, with_defaults};
use crate::base::BootEpoch;
use crate::base::Name;
use crate::catalog::{CLUSTER_NAME, Catalog, Command, Defaults, ImportEntry, Password};
use crate::config::{Config, Definitions};

/// Returns one command for all of it, so that a crash or a faulty entry leaves nothing half done.
/// `is_new` says whether the data directory has just been created.
pub fn boot_command(config: &Config, catalog: &Catalog, is_new: bool) -> anyhow::Result<Command> {
    let mut warnings = Vec::new();
    let command = build_command(config, catalog, is_new, &mut warnings)?;
    for warning in warnings {
        tracing::warn!(?warning, "loading definitions");
    }
    Ok(command)
}

/// Rehearses a start on a new data directory, and changes nothing. Returns the warnings.
pub(crate) fn check_first_start(config: &Config) -> anyhow::Result<Vec<String>> {
    let mut catalog = empty_catalog(config.into());
    let mut warnings = Vec::new();
    let is_new = true;
    let command = build_command(config, &catalog, is_new, &mut warnings)?;
    catalog
        .dry_run(&command)
        .map_err(|error| anyhow!("cannot apply the configured definitions: {}", error.text))?;
    Ok(warnings)
}

fn empty_catalog(defaults: Defaults) -> Catalog {
    Catalog::new(BootEpoch::default(), 1, defaults)
}

fn build_command(
    config: &Config,
    catalog: &Catalog,
    is_new: bool,
    warnings: &mut Vec<String>,
) -> anyhow::Result<Command> {
    vhost_defaults::check(&config.vhost_defaults, &empty_catalog(Defaults::default()))?;
    let mut entries = match &config.definitions {
        Some(definitions) => load_definitions(definitions, config, catalog, warnings)?,
        None if is_new => default_user_and_vhost(config, catalog)?,
        None => Vec::new(),
    };

    if config.events.vhost != "/" {
        let vhost = Name::from(config.events.vhost.as_str());
        let label = "event_exchange.vhost";
        entries.push(entry(label, Command::ensure_vhost(vhost.clone())));
        entries.push(entry(label, Command::AddEventExchange { vhost }));
    }
    let is_name_configured = config.cluster_name != config.node_name;
    // Without a name in the catalog, each member would call the cluster by its own node name.
    let is_nameless_cluster = catalog.members().is_some() && catalog.cluster_name().is_none();
    if is_name_configured || is_nameless_cluster {
        let name = Value::from(config.cluster_name.as_str());
        entries.push(parameter_entry(CLUSTER_NAME, &name));
    }
    if !config.cluster_tags.is_empty() {
        let tags = parameters::tags(&config.cluster_tags);
        entries.push(parameter_entry(CLUSTER_TAGS, &tags));
    }
    Ok(Command::Import(entries))
}

fn parameter_entry(name: &str, value: &Value) -> ImportEntry {
    entry(name, parameters::set(name, value))
}

fn entry(label: &str, command: Command) -> ImportEntry {
    ImportEntry {
        label: label.into(),
        command,
    }
}

/// Each entry is labelled with the setting that it comes from, which an error then names.
fn default_user_and_vhost(config: &Config, catalog: &Catalog) -> anyhow::Result<Vec<ImportEntry>> {
    let seed = &config.seed;
    let put_vhost = Command::PutVhost {
        name: seed.vhost.as_str().into(),
        description: Some("Default virtual host".into()),
        tags: None,
        default_queue_type: None,
        protected: None,
        creator: None,
    };
    let put_vhost = with_defaults(put_vhost, &config.vhost_defaults, catalog)?;
    let password = Password::new(
        catalog.defaults().hashing,
        seed.password.expose().as_bytes(),
    );
    let put_user = Command::PutUser {
        name: seed.user.as_str().into(),
        password: Some(password),
        tags: Some(seed.tags.clone()),
    };
    let set_permissions = Command::SetPermissions {
        vhost: seed.vhost.as_str().into(),
        user: seed.user.as_str().into(),
        configure: seed.configure.clone(),
        write: seed.write.clone(),
        read: seed.read.clone(),
    };
    Ok(vec![
        entry("default_vhost", put_vhost),
        entry("default_user", put_user),
        entry("default_permissions", set_permissions),
    ])
}

fn load_definitions(
    definitions: &Definitions,
    config: &Config,
    catalog: &Catalog,
    warnings: &mut Vec<String>,
) -> anyhow::Result<Vec<ImportEntry>> {
    let path = &definitions.path;
    let cannot_load = |path: &Path| format!("cannot load definitions from {}", path.display());
    let mut import = Import::new(catalog, &config.vhost_defaults, None, None);
    let mut hasher = Sha256::new();
    for file in json_files(path).with_context(|| cannot_load(path))? {
        let bytes = fs::read(&file).with_context(|| cannot_load(&file))?;
        import.read(&bytes).with_context(|| cannot_load(&file))?;
        hasher.update(&bytes);
    }
    let digest = Value::from(BASE64_STANDARD.encode(hasher.finalize()));
    let is_unchanged = parameters::get(catalog, IMPORTED_DIGEST).as_ref() == Some(&digest);
    if definitions.skip_if_unchanged && is_unchanged {
        tracing::info!(path = %path.display(), "skipped definitions that have not changed");
        return Ok(Vec::new());
    }
    let read = import.finish();

    // Only a fault of the file may stop a start, and never what clients or operators have done
    // since the last one, such as reaching a limit. The file is sound if an earlier start accepted
    // it, or if an empty broker would. The entries that are refused now are then skipped.
    let rules = config.declares.into();
    let mut plan = Plan::new(catalog, read.clone(), rules);
    if plan.check().is_err() {
        let empty = empty_catalog(catalog.defaults());
        if is_unchanged || Plan::new(&empty, read, rules).check().is_ok() {
            plan.skip_faults();
        }
    }
    plan.check().with_context(|| cannot_load(path))?;
    warnings.extend(plan.warnings);

    let mut entries = plan.entries;
    let member_count = catalog.members().map(|members| members.ids().len());
    if member_count.is_none_or(|count| config.clustering.is_complete(count)) {
        entries.push(parameter_entry(IMPORTED_DIGEST, &digest));
    } else {
        // The users are needed now, because a probe may have to pass before the next node starts.
        entries.retain(|entry| !is_topology(&entry.command));
        tracing::warn!(
            "the queues, exchanges and bindings of the definitions wait until the cluster has \
             target_cluster_size_hint members"
        );
    }
    Ok(entries)
}

fn is_topology(command: &Command) -> bool {
    matches!(
        command,
        Command::DeclareQueue { .. }
            | Command::DeclareExchange { .. }
            | Command::DeclareUnder { .. }
            | Command::Bind(_)
    )
}

/// The file itself, or the JSON files of a directory in the order of their names.
fn json_files(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files = Vec::new();
    for directory_entry in fs::read_dir(path)? {
        let file = directory_entry?.path();
        let extension = file.extension().unwrap_or_default();
        if extension.eq_ignore_ascii_case("json") {
            files.push(file);
        }
    }
    files.sort();
    Ok(files)
}
