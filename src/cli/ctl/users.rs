//! Verbs for users, their passwords and their permissions.

use std::io::{self, IsTerminal};

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::{Value, json};

use super::done;
use super::failure::{NotFound, Result, Status};
use super::output::{Column, Output, Style, column, items, text};
use super::session::Session;
use crate::catalog::{Hashing, Password};

const PATTERNS: [Column; 3] = [column("configure"), column("write"), column("read")];
const TOPIC_PATTERNS: [Column; 3] = [column("exchange"), column("write"), column("read")];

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

    pub(crate) fn run(self, ctl: &Session) -> Result<Output> {
        if self.changes_definitions() {
            ctl.require_current_definitions()?;
        }
        match self {
            Verb::ListUsers => {
                ctl.banner("Listing users");
                let columns = [
                    column("user").from("name"),
                    column("tags").styled(Style::Words),
                ];
                Ok(Output::table(&ctl.get(&["users"])?, &columns))
            }
            Verb::AddUser {
                user,
                password,
                pre_hashed_password,
            } => add(ctl, &user, given_or_read(password)?, pre_hashed_password),
            Verb::DeleteUser { user } => {
                ctl.banner(format!("Deleting user \"{user}\""));
                ctl.delete(&["users", &user]).optional().map(done)
            }
            Verb::ChangePassword { user, password } => {
                ctl.banner(format!("Changing password for user \"{user}\""));
                set_password(ctl, &user, given_or_read(password)?)
            }
            Verb::ClearPassword { user } => {
                ctl.banner(format!("Clearing password for user \"{user}\""));
                set_password(ctl, &user, String::new())
            }
            Verb::AuthenticateUser { user, password } => {
                authenticate(ctl, &user, &given_or_read(password)?)
            }
            Verb::HashPassword {
                password,
                hashing_algorithm,
            } => {
                let hashing = Hashing::from_name(&hashing_algorithm).unwrap_or_default();
                Ok(Output::sentence(BASE64.encode(
                    Password::new(hashing, given_or_read(password)?.as_bytes()).hash,
                )))
            }
            Verb::SetUserTags { user, tags } => set_tags(ctl, &user, tags),
            Verb::ListPermissions => list_in_vhost(ctl, "permissions", PATTERNS),
            Verb::ListTopicPermissions => list_in_vhost(ctl, "topic-permissions", TOPIC_PATTERNS),
            Verb::ListUserPermissions { user } => list_of_user(ctl, &user, "permissions", PATTERNS),
            Verb::ListUserTopicPermissions { user } => {
                list_of_user(ctl, &user, "topic-permissions", TOPIC_PATTERNS)
            }
            Verb::SetPermissions {
                user,
                configure,
                write,
                read,
            } => grant(
                ctl,
                &user,
                "permissions",
                json!({ "configure": configure, "write": write, "read": read }),
            ),
            Verb::SetPermissionsGlobally {
                user,
                configure,
                write,
                read,
            } => grant_everywhere(
                ctl,
                &user,
                json!({ "configure": configure, "write": write, "read": read }),
            ),
            Verb::SetTopicPermissions {
                user,
                exchange,
                write,
                read,
            } => grant(
                ctl,
                &user,
                "topic-permissions",
                json!({ "exchange": exchange, "write": write, "read": read }),
            ),
            Verb::ClearPermissions { user } => revoke(ctl, &user, "permissions", None),
            Verb::ClearTopicPermissions { user, exchange } => {
                revoke(ctl, &user, "topic-permissions", exchange.as_deref())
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

fn credentials(password: String, is_hash: bool, tags: &Value) -> Value {
    let field = if is_hash || password.is_empty() {
        "password_hash"
    } else {
        "password"
    };
    json!({ field: password, "tags": tags })
}

fn add(ctl: &Session, user: &str, password: String, is_hash: bool) -> Result<Output> {
    ctl.banner(format!("Adding user \"{user}\""));
    if ctl.get(&["users", user]).optional()?.is_some() {
        return Err(Status::Other.because(format!("User \"{user}\" already exists")));
    }
    ctl.put(&["users", user], credentials(password, is_hash, &json!([])))
        .map(done)
}

fn set_password(ctl: &Session, user: &str, password: String) -> Result<Output> {
    let existing = ctl.require_user(user, Status::NoUser)?;
    ctl.put(
        &["users", user],
        credentials(password, false, &existing["tags"]),
    )
    .map(done)
}

fn set_tags(ctl: &Session, user: &str, tags: Vec<String>) -> Result<Output> {
    ctl.banner(format!(
        "Setting tags for user \"{user}\" to [{}]",
        tags.join(", ")
    ));
    let existing = ctl.require_user(user, Status::NoUser)?;
    let tags: Vec<&str> = tags
        .iter()
        .flat_map(|tag| tag.split([',', ' ']))
        .filter(|tag| !tag.is_empty())
        .collect();
    let (hash, algorithm) = (&existing["password_hash"], &existing["hashing_algorithm"]);
    ctl.put(
        &["users", user],
        json!({ "password_hash": hash, "hashing_algorithm": algorithm, "tags": tags }),
    )
    .map(done)
}

/// Checked here against the stored hash, since a user without tags cannot log in to the API.
fn authenticate(ctl: &Session, user: &str, password: &str) -> Result<Output> {
    ctl.banner(format!("Authenticating user \"{user}\""));
    let stored = ctl.get(&["users", user]).optional()?.and_then(|user| {
        let hashing = Hashing::from_name(text(&user["hashing_algorithm"]))?;
        Some(Password {
            hashing,
            hash: BASE64.decode(text(&user["password_hash"])).ok()?,
        })
    });
    match stored.is_some_and(|stored| stored.admits(password.as_bytes())) {
        true => Ok(Output::sentence("Success")),
        false => Err(Status::BadData.because(format!(
            "failed to authenticate user \"{user}\": invalid credentials"
        ))),
    }
}

fn list_in_vhost(ctl: &Session, kind: &str, [a, b, c]: [Column; 3]) -> Result<Output> {
    ctl.banner(format!(
        "Listing {} for vhost \"{}\"",
        kind.replace('-', " "),
        ctl.vhost()
    ));
    Ok(Output::table(
        &ctl.in_vhost(ctl.get(&["vhosts", ctl.vhost(), kind]))?,
        &[column("user"), a, b, c],
    ))
}

fn list_of_user(ctl: &Session, user: &str, kind: &str, [a, b, c]: [Column; 3]) -> Result<Output> {
    ctl.banner(format!(
        "Listing {} for user \"{user}\"",
        kind.replace('-', " ")
    ));
    let list = ctl
        .get(&["users", user, kind])
        .or_missing(Status::Unavailable, format!("User \"{user}\""))?;
    Ok(Output::table(&list, &[column("vhost"), a, b, c]))
}

fn grant(ctl: &Session, user: &str, kind: &str, patterns: Value) -> Result<Output> {
    ctl.banner(format!(
        "Setting {} for user \"{user}\" in vhost \"{}\"",
        kind.replace('-', " "),
        ctl.vhost()
    ));
    ctl.require_user(user, Status::NoUser)?;
    ctl.require_vhost(Status::Unavailable)?;
    ctl.put(&[kind, ctl.vhost(), user], patterns).map(done)
}

fn grant_everywhere(ctl: &Session, user: &str, patterns: Value) -> Result<Output> {
    ctl.banner(format!(
        "Setting permissions for user \"{user}\" in all virtual hosts"
    ));
    ctl.require_user(user, Status::NoUser)?;
    for vhost in items(&ctl.get(&["vhosts"])?) {
        ctl.put(
            &["permissions", text(&vhost["name"]), user],
            patterns.clone(),
        )?;
    }
    Ok(Output::Nothing)
}

fn revoke(ctl: &Session, user: &str, kind: &str, exchange: Option<&str>) -> Result<Output> {
    ctl.banner(format!(
        "Clearing {} for user \"{user}\" in vhost \"{}\"",
        kind.replace('-', " "),
        ctl.vhost()
    ));
    ctl.require_user(user, Status::NoUser)?;
    ctl.require_vhost(Status::Unavailable)?;
    let path: Vec<&str> = [kind, ctl.vhost(), user]
        .into_iter()
        .chain(exchange)
        .collect();
    ctl.delete(&path).optional().map(done)
}
