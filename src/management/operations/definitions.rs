//! Exports and imports definitions. The file format belongs to [`crate::definitions`].

use crate::catalog::Command;
use crate::client::RABBITMQ_VERSION;
use crate::definitions::{self, ExportScope, Import, Plan, parameters};
use crate::management::access::rule::{Admin, Admitted, Leased};
use crate::management::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ImportMode {
    Apply,
    /// Reports what would change, and changes nothing.
    DryRun,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OnFault {
    /// Nothing is imported.
    Fail,
    /// The faulty entry is left out, with a warning.
    Skip,
}

/// What an import did, or what a dry run would do, in words.
#[derive(Debug, serde::Serialize)]
pub(crate) struct ImportReport {
    pub(crate) changes: Vec<String>,
    pub(crate) warnings: Vec<String>,
    /// So many of the last warnings are about faulty entries.
    #[serde(rename = "faults", skip_serializing_if = "is_zero")]
    pub(crate) fault_count: usize,
}

/// The definitions file of one vhost or of the whole cluster, in pieces that are made on demand.
pub(crate) fn export(
    context: &Admitted<Admin>,
    vhost: Option<&str>,
) -> Result<impl Iterator<Item = Vec<u8>> + Send + use<>> {
    let cluster_name = parameters::cluster_name(&context.catalog, context.config());
    let scope = match vhost {
        Some(name) => ExportScope::Vhost(context.vhost(name)?),
        None => ExportScope::Cluster {
            catalog: &context.catalog,
            name: &cluster_name,
        },
    };
    Ok(definitions::export(scope, RABBITMQ_VERSION))
}

/// Imports a file into one vhost or into the whole cluster, as one change.
pub(crate) async fn import(
    context: &Admitted<Leased<Admin>>,
    file: &[u8],
    vhost: Option<&str>,
    mode: ImportMode,
    on_fault: OnFault,
) -> Result<ImportReport> {
    if let Some(name) = vhost {
        context.vhost(name)?;
    }
    let config = context.config();
    let importer = context.caller.user().map(|user| user.name.clone());
    let mut import = Import::new(&context.catalog, &config.vhost_defaults, vhost, importer);
    import.read(file)?;
    import.require_definitions()?;

    let mut plan = Plan::new(&context.catalog, import.finish(), config.declares.into());
    let fault_count = match on_fault {
        OnFault::Fail => plan.check().map(|()| 0)?,
        OnFault::Skip => plan.skip_faults(),
    };
    if plan.changes_operator_policies {
        context.require_operator_policy_changes()?;
    }
    if mode == ImportMode::Apply {
        let command = Command::Import(plan.entries);
        context.run(command).await.map_err(blame_file)?;
        for warning in &plan.warnings {
            tracing::warn!(?warning, "imported definitions");
        }
    }
    Ok(ImportReport {
        changes: plan.changes,
        warnings: plan.warnings,
        fault_count,
    })
}

/// A refused entry makes the request a bad one. A 404 or a 401 would be taken to mean the route or
/// the login.
fn blame_file(error: Error) -> Error {
    if error.status.is_client_error() {
        Error::bad_request(error.reason)
    } else {
        error
    }
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}
