//! What a start puts in the catalog before any client is served: the configured definitions or, in a new data
//! directory, the default user and vhost.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

use super::Import;
use crate::catalog::{CLUSTER_NAME, Catalog, Command, Entry, Password};
use crate::config::{Config, Definitions, Seed};
use crate::management::parameters::{self, CLUSTER_TAGS, IMPORTED_DIGEST};

/// One command, so that a crash or a faulty entry leaves nothing half done.
pub fn boot_command(config: &Config, catalog: &Catalog, is_new: bool) -> anyhow::Result<Command> {
    let mut entries = match &config.definitions {
        Some(definitions) => load(definitions, catalog)?,
        None if is_new => seed(&config.seed, catalog),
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
    Ok(Command::Import(entries))
}

fn seed(seed: &Seed, catalog: &Catalog) -> Vec<Entry> {
    let Seed {
        user,
        password,
        tags,
        vhost,
        configure,
        write,
        read,
    } = seed.clone();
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
        ("default_vhost", put_vhost),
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
    steps
        .into_iter()
        .map(|(label, command)| Entry {
            label: label.into(),
            command,
        })
        .collect()
}

fn load(
    Definitions {
        path,
        skip_if_unchanged,
    }: &Definitions,
    catalog: &Catalog,
) -> anyhow::Result<Vec<Entry>> {
    let cannot_load = |path: &Path| format!("cannot load definitions from {}", path.display());
    let (mut import, mut digest) = (Import::new(catalog, None, None), Sha256::new());
    for file in files(path).with_context(|| cannot_load(path))? {
        let bytes = fs::read(&file).with_context(|| cannot_load(&file))?;
        import.read(&bytes).with_context(|| cannot_load(&file))?;
        digest.update(&bytes);
    }
    let digest = BASE64_STANDARD.encode(digest.finalize()).into();
    if *skip_if_unchanged && parameters::get(catalog, IMPORTED_DIGEST).as_ref() == Some(&digest) {
        tracing::info!(path = %path.display(), "skipped definitions that have not changed");
        return Ok(Vec::new());
    }
    let (mut entries, warnings) = import.finish();
    warnings
        .iter()
        .for_each(|warning| tracing::warn!(?warning, "loading definitions"));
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
