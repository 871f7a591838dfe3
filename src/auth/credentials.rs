//! What a client presents in order to log in, and the check of it against the catalog's users.
//!
//! The reason for a refusal is for the broker's log. It must never reach the client, who could
//! learn from it which users exist.

use std::net::IpAddr;
use std::sync::Arc;

use super::Principal;
use crate::catalog::{Catalog, User};
use crate::config::{Auth, Mechanism, PeerCertificate};
use crate::message::TableView;

/// It has no `Debug`, so that a password cannot end up in a log.
pub(crate) enum Credentials<'a> {
    Password {
        user: &'a [u8],
        password: &'a [u8],
    },
    /// The client asks to be the user that the configuration names for anonymous logins.
    Anonymous,
    /// The certificate that the TLS handshake verified, if there was one.
    Certificate(Option<&'a PeerCertificate>),
    /// What the client sent cannot be decoded, for this reason.
    Malformed(String),
}

impl<'a> Credentials<'a> {
    /// Decodes a client's response to a SASL mechanism.
    pub(crate) fn from_sasl(
        mechanism: Mechanism,
        response: &'a [u8],
        certificate: Option<&'a PeerCertificate>,
    ) -> Self {
        match mechanism {
            Mechanism::Plain => Self::from_plain(response),
            Mechanism::AmqPlain => Self::from_amqplain(response).unwrap_or_else(Self::Malformed),
            Mechanism::Anonymous => Self::Anonymous,
            Mechanism::External => Self::Certificate(certificate),
        }
    }

    /// Returns who the credentials prove the client to be, or else the reason for the refusal.
    pub(crate) fn authenticate(
        self,
        remote: IpAddr,
        auth: &Auth,
        catalog: &Catalog,
    ) -> Result<Principal, String> {
        let user = match self {
            Self::Password { user, password } => check_password(user, password, catalog)?,
            Self::Anonymous => {
                let (user, password) = auth.anonymous.as_ref().ok_or("anonymous logins are off")?;
                check_password(user.as_bytes(), password.expose().as_bytes(), catalog)?
            }
            Self::Certificate(certificate) => {
                let name = certificate
                    .and_then(|certificate| certificate.login_name(auth.certificate_login))
                    .ok_or("the certificate lacks the field that ssl_cert_login_from names")?;
                catalog
                    .user(&name)
                    .ok_or_else(|| format!("the certificate names the unknown user '{name}'"))?
            }
            Self::Malformed(reason) => return Err(reason),
        };

        let is_loopback_only = auth.loopback_users.iter().any(|name| **name == *user.name);
        if is_loopback_only && !remote.is_loopback() {
            return Err(format!(
                "user '{}' can only connect via localhost (see loopback_users)",
                user.name
            ));
        }
        // Neither a password nor a certificate limits how long a login lasts.
        Ok(Principal::new(user.clone(), catalog, None))
    }

    /// The response is an authorisation identity, which is ignored, a user and a password, with a
    /// zero byte between them.
    fn from_plain(response: &'a [u8]) -> Self {
        let mut fields = response.splitn(3, |&byte| byte == 0).skip(1);
        match (fields.next(), fields.next()) {
            (Some(user), Some(password)) => Self::Password { user, password },
            _ => Self::Malformed("the response is malformed".into()),
        }
    }

    /// The response is a field table without its length.
    fn from_amqplain(response: &'a [u8]) -> Result<Self, String> {
        let fields = TableView::parse(response).map_err(|error| error.text)?;
        let field = |name| {
            fields
                .get(name)
                .and_then(|value| value.as_bytes())
                .ok_or_else(|| format!("{name} is missing"))
        };
        Ok(Self::Password {
            user: field("LOGIN")?,
            password: field("PASSWORD")?,
        })
    }
}

fn check_password<'a>(
    user: &[u8],
    password: &[u8],
    catalog: &'a Catalog,
) -> Result<&'a Arc<User>, String> {
    let user = String::from_utf8_lossy(user);
    catalog
        .authenticate(&user, password)
        .ok_or_else(|| format!("user '{user}' is unknown or has another password"))
}
