//! Verbs for users, their passwords and their permissions.

use std::io::{self, IsTerminal};

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::{Value, json};

use super::failure::{NotFound, Result, Status};
use super::output::{Column, Output, Style, column, items, text};
use super::session::Session;
use crate::catalog::{Hashing, Password};

/// One of the two kinds of permission.
struct PermissionKind {
    route: &'static str,
    /// What a banner calls it.
    noun: &'static str,
    columns: [Column; 3],
}

const PERMISSIONS: PermissionKind = PermissionKind {
    route: "permissions",
    noun: "permissions",
    columns: [column("configure"), column("write"), column("read")],
};

const TOPIC_PERMISSIONS: PermissionKind = PermissionKind {
    route: "topic-permissions",
    noun: "topic permissions",
    columns: [column("exchange"), column("write"), column("read")],
};

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
pub(crate) enum Verb {
    /// List users and their tags
    ListUsers,
    /// Create a user
    #[command(after_help = "Example:\n  lepus ctl add_user billing < password.txt")]
    AddUser {
        user: String,
        /// Read from standard input if it is left out
        password: Option<String>,
        /// The password is the output of hash_password
        #[arg(long = "pre-hashed-password")]
        pre_hashed_password: bool,
    },
    /// Delete a user, and close its connections
    DeleteUser { user: String },
    /// Change a user's password
    ChangePassword {
        user: String,
        password: Option<String>,
    },
    /// Take away a user's password, leaving login by certificate
    ClearPassword { user: String },
    /// Check a user's password
    AuthenticateUser {
        user: String,
        password: Option<String>,
    },
    /// Print a password's hash, for a definitions file
    HashPassword {
        password: Option<String>,
        #[arg(long = "hashing-algorithm", default_value = "sha256", value_parser = ["sha256", "sha512", "md5"])]
        hashing_algorithm: String,
    },
    /// Replace a user's tags: administrator, monitoring, policymaker, management
    SetUserTags { user: String, tags: Vec<String> },
    /// List who may do what in a vhost
    ListPermissions,
    /// List what a user may do in each vhost
    ListUserPermissions { user: String },
    /// Let a user configure, write and read the names that match three patterns
    #[command(
        after_help = "Example:\n  lepus ctl set_permissions -p shop billing '^billing\\.' '.*' '.*'"
    )]
    SetPermissions {
        user: String,
        configure: String,
        write: String,
        read: String,
    },
    /// Do set_permissions in every vhost
    SetPermissionsGlobally {
        user: String,
        configure: String,
        write: String,
        read: String,
    },
    /// Shut a user out of a vhost
    ClearPermissions { user: String },
    /// List the topic permissions in a vhost
    ListTopicPermissions,
    /// List a user's topic permissions
    ListUserTopicPermissions { user: String },
    /// Limit the routing keys that a user may publish and bind with on a topic exchange
    SetTopicPermissions {
        user: String,
        exchange: String,
        write: String,
        read: String,
    },
    /// Remove a user's topic permissions, on one exchange or on all
    ClearTopicPermissions {
        user: String,
        exchange: Option<String>,
    },
}

impl Verb {
    fn changes_definitions(&self) -> bool {
        !matches!(
            self,
            Self::ListUsers
                | Self::AuthenticateUser { .. }
                | Self::HashPassword { .. }
                | Self::ListPermissions
                | Self::ListUserPermissions { .. }
                | Self::ListTopicPermissions
                | Self::ListUserTopicPermissions { .. }
        )
    }

    pub(crate) fn run(self, session: &Session) -> Result<Output> {
        if self.changes_definitions() {
            session.require_current_definitions()?;
        }
        match self {
            Verb::ListUsers => {
                session.banner("Listing users");
                let columns = [
                    column("user").from("name"),
                    column("tags").styled(Style::List),
                ];
                Ok(Output::table(&session.get(&["users"])?, &columns))
            }
            Verb::AddUser {
                user,
                password,
                pre_hashed_password,
            } => {
                let password = given_or_read(password)?;
                add_user(session, &user, password, pre_hashed_password)
            }
            Verb::DeleteUser { user } => {
                session.banner(format!("Deleting user \"{user}\""));
                session.delete(&["users", &user]).optional()?;
                Ok(Output::Nothing)
            }
            Verb::ChangePassword { user, password } => {
                session.banner(format!("Changing password for user \"{user}\""));
                set_password(session, &user, given_or_read(password)?)
            }
            Verb::ClearPassword { user } => {
                session.banner(format!("Clearing password for user \"{user}\""));
                set_password(session, &user, String::new())
            }
            Verb::AuthenticateUser { user, password } => {
                authenticate(session, &user, &given_or_read(password)?)
            }
            Verb::HashPassword {
                password,
                hashing_algorithm,
            } => {
                let hashing = Hashing::from_name(&hashing_algorithm).unwrap_or_default();
                let password = Password::new(hashing, given_or_read(password)?.as_bytes());
                Ok(Output::sentence(BASE64.encode(password.hash)))
            }
            Verb::SetUserTags { user, tags } => set_tags(session, &user, tags),
            Verb::ListPermissions => PERMISSIONS.list_in_vhost(session),
            Verb::ListTopicPermissions => TOPIC_PERMISSIONS.list_in_vhost(session),
            Verb::ListUserPermissions { user } => PERMISSIONS.list_of_user(session, &user),
            Verb::ListUserTopicPermissions { user } => {
                TOPIC_PERMISSIONS.list_of_user(session, &user)
            }
            Verb::SetPermissions {
                user,
                configure,
                write,
                read,
            } => {
                let patterns = json!({ "configure": configure, "write": write, "read": read });
                PERMISSIONS.grant(session, &user, patterns)
            }
            Verb::SetPermissionsGlobally {
                user,
                configure,
                write,
                read,
            } => {
                let patterns = json!({ "configure": configure, "write": write, "read": read });
                grant_everywhere(session, &user, patterns)
            }
            Verb::SetTopicPermissions {
                user,
                exchange,
                write,
                read,
            } => {
                let patterns = json!({ "exchange": exchange, "write": write, "read": read });
                TOPIC_PERMISSIONS.grant(session, &user, patterns)
            }
            Verb::ClearPermissions { user } => PERMISSIONS.revoke(session, &user, None),
            Verb::ClearTopicPermissions { user, exchange } => {
                TOPIC_PERMISSIONS.revoke(session, &user, exchange.as_deref())
            }
        }
    }
}

/// Standard input keeps a password out of the process list and the shell's history.
fn given_or_read(password: Option<String>) -> Result<String> {
    if let Some(password) = password {
        return Ok(password);
    }
    if io::stdin().is_terminal() {
        eprint!("Password (it will be shown): ");
    }
    let line = io::stdin().lines().next().transpose();
    let line = line
        .map_err(|error| Status::BadData.because(format!("cannot read the password: {error}")))?;
    // Notepad starts a file with a byte order mark, which nobody could type at a login.
    match line.unwrap_or_default().trim_start_matches('\u{feff}') {
        "" => Err(Status::Usage.because("give the password as an argument or on standard input")),
        password => Ok(password.into()),
    }
}

/// The body that sets a user's password. An empty hash is how the API is told to clear it.
fn credentials(password: String, is_hash: bool, tags: &Value) -> Value {
    let field = if is_hash || password.is_empty() {
        "password_hash"
    } else {
        "password"
    };
    json!({ field: password, "tags": tags })
}

fn add_user(session: &Session, user: &str, password: String, is_hash: bool) -> Result<Output> {
    session.banner(format!("Adding user \"{user}\""));
    if session.get(&["users", user]).optional()?.is_some() {
        return Err(Status::Other.because(format!("User \"{user}\" already exists")));
    }
    session.put(&["users", user], credentials(password, is_hash, &json!([])))?;
    Ok(Output::Nothing)
}

fn set_password(session: &Session, user: &str, password: String) -> Result<Output> {
    let existing = session.require_user(user, Status::NoUser)?;
    let body = credentials(password, false, &existing["tags"]);
    session.put(&["users", user], body)?;
    Ok(Output::Nothing)
}

fn set_tags(session: &Session, user: &str, tags: Vec<String>) -> Result<Output> {
    session.banner(format!(
        "Setting tags for user \"{user}\" to [{}]",
        tags.join(", ")
    ));
    let existing = session.require_user(user, Status::NoUser)?;
    let tags: Vec<&str> = tags
        .iter()
        .flat_map(|tag| tag.split([',', ' ']))
        .filter(|tag| !tag.is_empty())
        .collect();
    // A PUT without a password would clear it, so the hash is sent again.
    let body = json!({
        "password_hash": existing["password_hash"],
        "hashing_algorithm": existing["hashing_algorithm"],
        "tags": tags,
    });
    session.put(&["users", user], body)?;
    Ok(Output::Nothing)
}

/// Checked here against the stored hash, since a user without tags cannot log in to the API.
fn authenticate(session: &Session, user: &str, password: &str) -> Result<Output> {
    session.banner(format!("Authenticating user \"{user}\""));
    let body = json!({ "password": password });
    if session.post(&["users", user, "authenticate"], body)?["authenticated"] == true {
        return Ok(Output::sentence("Success"));
    }
    Err(Status::BadData.because(format!(
        "failed to authenticate user \"{user}\": invalid credentials"
    )))
}

impl PermissionKind {
    fn list_in_vhost(&self, session: &Session) -> Result<Output> {
        let vhost = session.vhost();
        session.banner(format!("Listing {} for vhost \"{vhost}\"", self.noun));
        let list = session.in_vhost(session.get(&["vhosts", vhost, self.route]))?;
        Ok(self.table(&list, "user"))
    }

    fn list_of_user(&self, session: &Session, user: &str) -> Result<Output> {
        session.banner(format!("Listing {} for user \"{user}\"", self.noun));
        let list = session
            .get(&["users", user, self.route])
            .or_missing(Status::Unavailable, format!("User \"{user}\""))?;
        Ok(self.table(&list, "vhost"))
    }

    fn table(&self, list: &Value, first_column: &'static str) -> Output {
        let mut columns = vec![column(first_column)];
        columns.extend(self.columns);
        Output::table(list, &columns)
    }

    fn grant(&self, session: &Session, user: &str, patterns: Value) -> Result<Output> {
        let vhost = session.vhost();
        session.banner(format!(
            "Setting {} for user \"{user}\" in vhost \"{vhost}\"",
            self.noun
        ));
        session.require_user(user, Status::NoUser)?;
        session.require_vhost(Status::Unavailable)?;
        session.put(&[self.route, vhost, user], patterns)?;
        Ok(Output::Nothing)
    }

    /// Revoking what the user does not have is no failure.
    fn revoke(&self, session: &Session, user: &str, exchange: Option<&str>) -> Result<Output> {
        let vhost = session.vhost();
        session.banner(format!(
            "Clearing {} for user \"{user}\" in vhost \"{vhost}\"",
            self.noun
        ));
        session.require_user(user, Status::NoUser)?;
        session.require_vhost(Status::Unavailable)?;
        let mut path = vec![self.route, vhost, user];
        if let Some(exchange) = exchange {
            path.push(exchange);
        }
        session.delete(&path).optional()?;
        Ok(Output::Nothing)
    }
}

fn grant_everywhere(session: &Session, user: &str, patterns: Value) -> Result<Output> {
    session.banner(format!(
        "Setting permissions for user \"{user}\" in all virtual hosts"
    ));
    session.require_user(user, Status::NoUser)?;
    for vhost in items(&session.get(&["vhosts"])?) {
        session.put(
            &["permissions", text(&vhost["name"]), user],
            patterns.clone(),
        )?;
    }
    Ok(Output::Nothing)
}
