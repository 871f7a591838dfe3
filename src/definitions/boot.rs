//! What a start puts in the catalog before any client is served: the configured definitions or, in a new data
//! directory, the default user and vhost.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

use super::plan::{OnRefusal, Plan};
use super::{Import, vhost_defaults, with_defaults};
use crate::base::BootEpoch;
use crate::catalog::{CLUSTER_NAME, Catalog, Command, Defaults, Entry, Password};
use crate::config::{Config, Definitions, Seed};
use crate::definitions::parameters::{self, CLUSTER_TAGS, IMPORTED_DIGEST};

/// One command, so that a crash or a faulty entry leaves nothing half done.
pub fn boot_command(config: &Config, catalog: &Catalog, is_new: bool) -> anyhow::Result<Command> {
    let (command, warnings) = prepare(config, catalog, is_new)?;
    for warning in warnings {
        tracing::warn!(?warning, "loading definitions");
    }
    Ok(command)
}

/// Does what a start on a new data directory would, and changes nothing. Returns the warnings.
pub(crate) fn check_first_start(config: &Config) -> anyhow::Result<Vec<String>> {
    let mut catalog = empty_catalog(config.into());
    let (command, warnings) = prepare(config, &catalog, true)?;
    catalog
        .rehearse(&command)
        .map_err(|error| anyhow!("cannot apply the configured definitions: {}", error.text))?;
    Ok(warnings)
}

fn empty_catalog(defaults: Defaults) -> Catalog {
    Catalog::new(BootEpoch::default(), 1, defaults)
}

fn prepare(
    config: &Config,
    catalog: &Catalog,
    is_new: bool,
) -> anyhow::Result<(Command, Vec<String>)> {
    vhost_defaults::check(&config.vhost_defaults, &empty_catalog(Defaults::default()))?;
    let mut warnings = Vec::new();
    let mut entries = match &config.definitions {
        Some(definitions) => load(definitions, config, catalog, &mut warnings)?,
        None if is_new => seed(config, catalog)?,
        None => Vec::new(),
    };
    let mut set = |name: &str, value| {
        entries.push(Entry {
            label: name.into(),
            command: parameters::set(name, &value),
        })
    };
    // Otherwise each member would call the cluster by its own name.
    let is_nameless_cluster = catalog.roster().is_some() && catalog.cluster_name().is_none();
    if config.cluster_name != config.node_name || is_nameless_cluster {
        set(CLUSTER_NAME, config.cluster_name.as_str().into());
    }
    if !config.cluster_tags.is_empty() {
        set(CLUSTER_TAGS, parameters::tags(&config.cluster_tags));
    }
    Ok((Command::Import(entries), warnings))
}

fn seed(config: &Config, catalog: &Catalog) -> anyhow::Result<Vec<Entry>> {
    let Seed {
        user,
        password,
        tags,
        vhost,
        configure,
        write,
        read,
    } = config.seed.clone();
    let password = Some(Password::new(
        catalog.defaults().hashing,
        password.expose().as_bytes(),
    ));
    let put_vhost = Command::PutVhost {
        name: vhost.as_str().into(),
        description: Some("Default virtual host".into()),
        tags: None,
        default_queue_type: None,
        protected: None,
        creator: None,
    };
    let steps = [
        (
            "default_vhost",
            with_defaults(put_vhost, &config.vhost_defaults, catalog)?,
        ),
        (
            "default_user",
            Command::PutUser {
                name: user.as_str().into(),
                password,
                tags: Some(tags),
            },
        ),
        (
            "default_permissions",
            Command::SetPermissions {
                vhost: vhost.into(),
                user: user.into(),
                configure,
                write,
                read,
            },
        ),
    ];
    let entries = steps.into_iter().map(|(label, command)| Entry {
        label: label.into(),
        command,
    });
    Ok(entries.collect())
}

fn load(
    Definitions {
        path,
        skip_if_unchanged,
    }: &Definitions,
    config: &Config,
    catalog: &Catalog,
    warnings: &mut Vec<String>,
) -> anyhow::Result<Vec<Entry>> {
    let cannot_load = |path: &Path| format!("cannot load definitions from {}", path.display());
    let mut import = Import::new(catalog, &config.vhost_defaults, None, None);
    let mut digest = Sha256::new();
    for file in files(path).with_context(|| cannot_load(path))? {
        let bytes = fs::read(&file).with_context(|| cannot_load(&file))?;
        import.read(&bytes).with_context(|| cannot_load(&file))?;
        digest.update(&bytes);
    }
    let digest = BASE64_STANDARD.encode(digest.finalize()).into();
    let is_unchanged = parameters::get(catalog, IMPORTED_DIGEST).as_ref() == Some(&digest);
    if *skip_if_unchanged && is_unchanged {
        tracing::info!(path = %path.display(), "skipped definitions that have not changed");
        return Ok(Vec::new());
    }
    let (entries, mut of_the_file) = import.finish();
    warnings.append(&mut of_the_file);

    // Only a fault of the file may stop a start, and never what clients or operators have done since the last one,
    // such as reaching a limit. A file is sound if an earlier start took it, or if an empty broker would.
    let rules = config.declares.into();
    let plan_for = |catalog, on_refusal| Plan::new(catalog, entries.clone(), rules, on_refusal);
    let empty = empty_catalog(catalog.defaults());
    let mut plan = match plan_for(catalog, OnRefusal::Fail) {
        Err(_) if is_unchanged || plan_for(&empty, OnRefusal::Fail).is_ok() => {
            plan_for(catalog, OnRefusal::Skip)
        }
        planned => planned,
    }
    .with_context(|| cannot_load(path))?;
    warnings.append(&mut plan.warnings);

    let mut entries = plan.entries;
    entries.push(Entry {
        label: IMPORTED_DIGEST.into(),
        command: parameters::set(IMPORTED_DIGEST, &digest),
    });
    Ok(entries)
}

/// The file itself, or the JSON files of a directory in the order of their names.
fn files(path: &Path) -> std::io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files = fs::read_dir(path)?
        .map(|entry| Ok(entry?.path()))
        .collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|file| {
        file.extension()
            .is_some_and(|extension| extension.eq_ignore_ascii_case("json"))
    });
    files.sort();
    Ok(files)
}
