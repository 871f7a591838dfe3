//! Imports and exports definitions on a caller's behalf. The format belongs to
//! [`crate::definitions`]; this module checks the caller's rights and submits the import.

use super::{Error, RequestContext, Result, UserTag};
use crate::catalog::Command;
use crate::client::RABBITMQ_VERSION;
use crate::definitions::{self, ExportScope, Import, OnRefusal, Plan, parameters};

/// What an import did, or what a dry run would do, in words.
#[derive(Debug, serde::Serialize)]
pub(crate) struct Report {
    pub(crate) changes: Vec<String>,
    pub(crate) warnings: Vec<String>,
}

/// The definitions file of one vhost or of the whole cluster, in pieces that are made on demand.
pub(crate) fn export(
    request: &RequestContext,
    vhost: Option<&str>,
) -> Result<impl Iterator<Item = Vec<u8>> + Send + use<>> {
    request.caller.require(UserTag::Administrator)?;
    let cluster_name = parameters::cluster_name(&request.catalog, request.context.config());
    let scope = match vhost {
        Some(name) => ExportScope::Vhost(request.vhost(name)?),
        None => ExportScope::Cluster {
            catalog: &request.catalog,
            name: &cluster_name,
        },
    };
    Ok(definitions::export(scope, RABBITMQ_VERSION))
}

impl RequestContext {
    /// Imports a file into one vhost or into the whole cluster, all or nothing. A dry run only
    /// reports what would change.
    pub(crate) async fn import(
        &self,
        file: &[u8],
        vhost: Option<&str>,
        dry_run: bool,
    ) -> Result<Report> {
        self.caller.require(UserTag::Administrator)?;
        if let Some(name) = vhost {
            self.vhost(name)?;
        }
        let config = self.context.config();
        let importer = self.caller.user().map(|user| user.name.clone());
        let mut import = Import::new(&self.catalog, &config.vhost_defaults, vhost, importer);
        import.read(file)?;
        let (entries, mut warnings) = import.finish();

        let rules = config.declares.into();
        let mut plan = Plan::new(&self.catalog, entries, rules, OnRefusal::Fail)?;
        warnings.append(&mut plan.warnings);
        if plan.changes_operator_policies {
            self.require_operator_policy_changes()?;
        }
        if !dry_run {
            let command = Command::Import(plan.entries);
            self.run(command).await.map_err(blame_file)?;
            for warning in &warnings {
                tracing::warn!(?warning, "imported definitions");
            }
        }
        Ok(Report {
            changes: plan.changes,
            warnings,
        })
    }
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
