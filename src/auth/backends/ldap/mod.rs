//! The LDAP backend. A login is a bind, and permissions and tags are the results of queries.

mod connection;
mod pool;
mod query;
mod variables;

use std::fmt;

use ldap3_proto::proto::LdapFilter;

use self::connection::Connection;
use self::pool::Pool;
use self::query::Evaluation;
use self::variables::Variables;
use super::Failure;
use crate::auth::verdicts::{Question, ResourceKind};
use crate::base::Name;
use crate::config::{self, LdapBind, LdapQuery, SearchScope, Secret};

const ALLOW: LdapQuery = LdapQuery::Constant(true);

pub(super) struct LdapBackend {
    settings: config::Ldap,
    pool: Pool,
}

/// A user whom the directory has accepted.
#[derive(Debug)]
pub(super) struct LdapUser {
    name: Name,
    dn: String,
    /// The name and the password of its bind. They are kept only if later queries need them.
    account: Option<(String, Secret)>,
}

impl LdapBackend {
    pub(super) fn load(settings: &config::Ldap) -> anyhow::Result<Self> {
        Ok(Self {
            settings: settings.clone(),
            pool: Pool::new(settings)?,
        })
    }

    pub(super) fn allows_everything(&self) -> bool {
        let settings = &self.settings;
        settings.vhost_query == ALLOW
            && settings.resource_query == ALLOW
            && self.allows_all_topics()
    }

    pub(super) fn allows_all_topics(&self) -> bool {
        self.settings.topic_query == ALLOW
    }

    /// Returns the user and its tags. A login with a certificate has no password.
    pub(super) async fn log_in(
        &self,
        name: &Name,
        password: Option<&str>,
    ) -> Result<(LdapUser, Vec<String>), Failure> {
        // A server would take either for an anonymous bind, and accept it.
        if name.is_empty() || password == Some("") {
            return Err(Failure::refused("the name or the password is empty"));
        }
        let mut checkout = self.pool.check_out();
        loop {
            let mut connection = checkout.connect().await?;
            let result = checkout.in_time(self.log_in_on(&mut connection, name, password));
            if let Some(result) = checkout.finish(result.await, connection) {
                return result;
            }
        }
    }

    pub(super) async fn ask(&self, user: &LdapUser, question: &Question) -> Result<bool, Failure> {
        let mut variables = user.variables();
        let query = match question {
            Question::Vhost { vhost, .. } => {
                variables.set("vhost", vhost);
                &self.settings.vhost_query
            }
            Question::Resource {
                vhost,
                kind,
                name,
                permission,
                routing_key,
            } => {
                variables.set("vhost", vhost);
                variables.set("resource", kind.name());
                variables.set("name", name);
                variables.set("permission", permission.name());
                if *kind == ResourceKind::Topic {
                    variables.set("routing_key", &String::from_utf8_lossy(routing_key));
                    &self.settings.topic_query
                } else {
                    &self.settings.resource_query
                }
            }
        };
        if let LdapQuery::Constant(answer) = query {
            return Ok(*answer);
        }
        let mut checkout = self.pool.check_out();
        loop {
            let mut connection = checkout.connect().await?;
            let result = checkout.in_time(async {
                bind_as(&mut connection, &self.settings.other_bind, user).await?;
                self.evaluate(query, &variables, user, &mut connection)
                    .await
            });
            if let Some(result) = checkout.finish(result.await, connection) {
                return result;
            }
        }
    }

    async fn log_in_on(
        &self,
        connection: &mut Connection,
        name: &Name,
        password: Option<&str>,
    ) -> Result<(LdapUser, Vec<String>), Failure> {
        let settings = &self.settings;
        let mut user = self.authenticate(connection, name, password).await?;
        let binds_as_user = matches!(settings.other_bind, LdapBind::AsUser);
        if password.is_none() || (!binds_as_user && !settings.tag_queries.is_empty()) {
            bind_as(connection, &settings.other_bind, &user).await?;
        }

        let mut variables = user.variables();
        variables.set("vhost", "");
        let mut tags = Vec::new();
        for (tag, query) in &settings.tag_queries {
            if self.evaluate(query, &variables, &user, connection).await? {
                tags.push(tag.clone());
            }
        }
        if !binds_as_user {
            user.account = None;
        }
        Ok((user, tags))
    }

    /// Finds the user's DN. With a password, it leaves the connection bound as the user.
    async fn authenticate(
        &self,
        connection: &mut Connection,
        name: &Name,
        password: Option<&str>,
    ) -> Result<LdapUser, Failure> {
        let settings = &self.settings;
        let variables = Variables::of_user(name);
        let mut user = LdapUser {
            name: name.clone(),
            dn: variables.fill_dn(&settings.user_dn_pattern),
            account: None,
        };
        let lookup_bind = settings.dn_lookup.as_ref().map(|lookup| &lookup.bind);
        let looks_up_first = lookup_bind.is_some_and(|bind| !matches!(bind, LdapBind::AsUser));

        let mut bind_name = match &settings.user_bind_pattern {
            Some(pattern) => variables.fill_dn(pattern),
            None => user.dn.clone(),
        };
        if looks_up_first && let Some(bind) = lookup_bind {
            bind_as(connection, bind, &user).await?;
            let found = self.look_up_dn(connection, &variables).await?;
            user.dn = found.ok_or_else(|| Failure::refused("the search finds no single user"))?;
            bind_name.clone_from(&user.dn);
        }
        if let Some(password) = password {
            // A pattern may come to nothing, and that would make the bind anonymous.
            if bind_name.is_empty() || !connection.bind(&bind_name, password).await? {
                return Err(Failure::refused(
                    "the directory refuses the name or the password",
                ));
            }
            user.account = Some((bind_name, Secret::new(password)));
        } else if !looks_up_first {
            bind_as(connection, &settings.other_bind, &user).await?;
        }
        if !looks_up_first && let Some(dn) = self.look_up_dn(connection, &variables).await? {
            user.dn = dn;
        }
        Ok(user)
    }

    /// `None` if no lookup is set up, or if it does not find exactly one entry.
    async fn look_up_dn(
        &self,
        connection: &mut Connection,
        variables: &Variables,
    ) -> Result<Option<String>, Failure> {
        let Some(lookup) = &self.settings.dn_lookup else {
            return Ok(None);
        };
        // A filter is sent as a structure and not as text, so its value needs no escaping.
        let value = variables.fill(&self.settings.user_dn_pattern);
        let filter = LdapFilter::Equality(lookup.attribute.clone(), value);
        let search = connection.search(&lookup.base, SearchScope::Subtree, filter, None);
        let entries = search.await?.unwrap_or_default();
        Ok(<[_; 1]>::try_from(entries).ok().map(|[entry]| entry.dn))
    }

    async fn evaluate(
        &self,
        query: &LdapQuery,
        variables: &Variables,
        user: &LdapUser,
        connection: &mut Connection,
    ) -> Result<bool, Failure> {
        let mut evaluation = Evaluation {
            connection,
            variables,
            user_dn: &user.dn,
            group_base: self
                .settings
                .group_lookup_base
                .as_deref()
                .unwrap_or_default(),
        };
        Ok(evaluation.evaluate(query).await? == Some(true))
    }
}

/// Binds with an account that the directory is expected to accept.
async fn bind_as(
    connection: &mut Connection,
    bind: &LdapBind,
    user: &LdapUser,
) -> Result<(), Failure> {
    let (name, password) = match (bind, &user.account) {
        (LdapBind::Anonymous, _) => ("", ""),
        (LdapBind::Account { dn, password }, _) | (LdapBind::AsUser, Some((dn, password))) => {
            (dn.as_str(), password.expose())
        }
        (LdapBind::AsUser, None) => {
            return Err(Failure::refused(
                "a login without a password needs auth_ldap.other_bind",
            ));
        }
    };
    if connection.bind(name, password).await? {
        return Ok(());
    }
    Err(Failure::Unavailable(format!(
        "the directory refuses a bind as '{name}'"
    )))
}

impl LdapUser {
    fn variables(&self) -> Variables {
        let mut variables = Variables::of_user(&self.name);
        variables.set(variables::USER_DN, &self.dn);
        variables
    }
}

impl fmt::Debug for LdapBackend {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("LdapBackend")
            .finish_non_exhaustive()
    }
}
