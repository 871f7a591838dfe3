//! How clients log in, and the user and vhost that a new data directory starts with.

use serde::{Deserialize, Serialize};

use super::settings::Settings;
use super::value::keywords;
use super::{Backends, CertificateLogin, SanType, Secret};
use crate::base::pcre;

#[derive(Clone, Debug)]
pub struct Auth {
    /// In the order they are offered. `Anonymous` is here only if `anonymous` is set.
    pub(crate) mechanisms: Vec<Mechanism>,
    pub(crate) backends: Backends,
    /// Users who may log in only from this host.
    pub(crate) loopback_users: Vec<String>,
    /// The user and password that an `ANONYMOUS` login stands for.
    pub(crate) anonymous: Option<(String, Secret)>,
    pub(crate) certificate_login: CertificateLogin,
    pub(crate) password_hashing: PasswordHashing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Mechanism {
    Plain,
    AmqPlain,
    Anonymous,
    External,
}

keywords!(Mechanism { Plain = "PLAIN", AmqPlain = "AMQPLAIN", Anonymous = "ANONYMOUS", External = "EXTERNAL" });

impl Mechanism {
    /// Its name in SASL.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Mechanism::Plain => "PLAIN",
            Mechanism::AmqPlain => "AMQPLAIN",
            Mechanism::Anonymous => "ANONYMOUS",
            Mechanism::External => "EXTERNAL",
        }
    }
}

/// How new passwords are hashed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PasswordHashing {
    Sha256,
    Sha512,
    Md5,
}

keywords!(PasswordHashing {
    Sha256 = "rabbit_password_hashing_sha256",
    Sha512 = "rabbit_password_hashing_sha512",
    Md5 = "rabbit_password_hashing_md5",
});

impl Auth {
    pub(super) fn read(settings: &mut Settings) -> Auth {
        let password = settings.get("anonymous_login_pass", Secret::new("guest"));
        let anonymous = if settings.take_word("anonymous_login_user", "none") {
            None
        } else {
            let user = settings.get("anonymous_login_user", "guest".to_owned());
            Some((user, password))
        };

        let default = vec![Mechanism::Plain, Mechanism::AmqPlain, Mechanism::Anonymous];
        let mut mechanisms = settings.list("auth_mechanisms", default);
        mechanisms.retain(|mechanism| *mechanism != Mechanism::Anonymous || anonymous.is_some());
        settings.record_list("auth_mechanisms", &mechanisms);

        Auth {
            mechanisms,
            backends: Backends::read(settings),
            loopback_users: read_loopback_users(settings),
            anonymous,
            certificate_login: read_certificate_login(settings),
            password_hashing: settings.get("password_hashing_module", PasswordHashing::Sha256),
        }
    }
}

impl Default for Auth {
    fn default() -> Auth {
        Auth::read(&mut Settings::default())
    }
}

/// `guest` is held to loopback unless the file says `loopback_users = none` or
/// `loopback_users.guest = false`. Listing other users does not lift that.
fn read_loopback_users(settings: &mut Settings) -> Vec<String> {
    let written = settings.labelled::<bool>("loopback_users");
    let is_none = written.as_ref().is_some_and(Vec::is_empty);
    let mut users = written.unwrap_or_default();
    if !is_none && users.iter().all(|(name, _)| name != "guest") {
        users.push((
            "guest".to_owned(),
            settings.get("loopback_users.guest", true),
        ));
    }
    labels_set_true(users)
}

fn labels_set_true(items: Vec<(String, bool)>) -> Vec<String> {
    items
        .into_iter()
        .filter_map(|(label, set)| set.then_some(label))
        .collect()
}

fn read_certificate_login(settings: &mut Settings) -> CertificateLogin {
    enum Source {
        Subject,
        CommonName,
        AlternativeName,
    }
    keywords!(Source {
        Subject = "distinguished_name",
        CommonName = "common_name",
        AlternativeName = "subject_alternative_name" | "subject_alt_name",
    });

    let kind = settings
        .optional("ssl_cert_login_san_type")
        .unwrap_or(SanType::Dns);
    let index = settings
        .optional::<u16>("ssl_cert_login_san_index")
        .unwrap_or(0)
        .into();
    match settings.get("ssl_cert_login_from", Source::Subject) {
        Source::Subject => CertificateLogin::DistinguishedName,
        Source::CommonName => CertificateLogin::CommonName,
        Source::AlternativeName => CertificateLogin::SubjectAlternativeName { kind, index },
    }
}

/// What the first start creates, unless definitions are to be imported.
#[derive(Clone, Debug)]
pub struct DefaultAccount {
    pub(crate) user: String,
    pub(crate) password: Secret,
    pub(crate) tags: Vec<String>,
    pub(crate) vhost: String,
    pub(crate) configure: String,
    pub(crate) write: String,
    pub(crate) read: String,
}

impl DefaultAccount {
    pub(super) fn read(settings: &mut Settings) -> DefaultAccount {
        let tags = settings.labelled("default_user_tags").unwrap_or_else(|| {
            vec![(
                "administrator".to_owned(),
                settings.get("default_user_tags.administrator", true),
            )]
        });
        DefaultAccount {
            user: read_name(settings, "default_user", "guest"),
            password: settings.get("default_pass", Secret::new("guest")),
            tags: labels_set_true(tags),
            vhost: read_name(settings, "default_vhost", "/"),
            configure: read_pattern(settings, "default_permissions.configure"),
            write: read_pattern(settings, "default_permissions.write"),
            read: read_pattern(settings, "default_permissions.read"),
        }
    }
}

fn read_name(settings: &mut Settings, key: &str, default: &str) -> String {
    let name = settings.get(key, default.to_owned());
    if !(1..=255).contains(&name.len()) {
        settings.fail(key, format!("{key} must be 1 to 255 bytes long"));
    }
    name
}

pub(super) fn read_pattern(settings: &mut Settings, key: &str) -> String {
    let pattern = settings.get(key, ".*".to_owned());
    let translated = pcre::translate(&pattern);
    if let Err(error) = fancy_regex::Expr::parse_tree(&translated.expression) {
        settings.fail(key, format!("{key} is not a regular expression: {error}"));
    }
    pattern
}
