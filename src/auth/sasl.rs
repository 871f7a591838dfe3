//! Decodes what a client answers to a SASL mechanism.

use std::net::IpAddr;

use super::{LoginAttempt, Proof};
use crate::config::{Auth, Mechanism, PeerCertificate};
use crate::message::TableView;

impl LoginAttempt {
    /// `certificate` is the one that the TLS handshake verified. An error is for the broker's log.
    pub(crate) fn from_sasl(
        mechanism: Mechanism,
        response: &[u8],
        certificate: Option<&PeerCertificate>,
        address: IpAddr,
        auth: &Auth,
    ) -> Result<Self, String> {
        let (user, password) = match mechanism {
            Mechanism::Plain => decode_plain(response)?,
            Mechanism::AmqPlain => decode_amqplain(response)?,
            Mechanism::Anonymous => {
                let (user, password) = auth.anonymous.as_ref().ok_or("anonymous logins are off")?;
                (user.as_bytes(), password.expose().as_bytes())
            }
            Mechanism::External => {
                let certificate = certificate.ok_or("the client has shown no certificate")?;
                return Self::from_certificate(certificate, address, auth);
            }
        };
        Ok(Self {
            user: String::from_utf8_lossy(user).into(),
            proof: Proof::Password(password.into()),
            address,
        })
    }

    fn from_certificate(
        certificate: &PeerCertificate,
        address: IpAddr,
        auth: &Auth,
    ) -> Result<Self, String> {
        let user = certificate
            .login_name(auth.certificate_login)
            .ok_or("the certificate lacks the field that ssl_cert_login_from names")?;
        let former_name = certificate.former_login_name(auth.certificate_login);
        Ok(Self {
            user: user.into(),
            proof: Proof::Certificate { former_name },
            address,
        })
    }
}

/// The response is an authorisation identity, which is ignored, a user and a password, with a zero
/// byte between them.
fn decode_plain(response: &[u8]) -> Result<(&[u8], &[u8]), String> {
    let mut fields = response.splitn(3, |&byte| byte == 0).skip(1);
    let user_and_password = fields.next().zip(fields.next());
    user_and_password.ok_or_else(|| "the response is malformed".into())
}

/// The response is a field table without its length.
fn decode_amqplain(response: &[u8]) -> Result<(&[u8], &[u8]), String> {
    let fields = TableView::parse(response).map_err(|error| error.text)?;
    let field = |name| {
        fields
            .get(name)
            .and_then(|value| value.as_bytes())
            .ok_or_else(|| format!("{name} is missing"))
    };
    Ok((field("LOGIN")?, field("PASSWORD")?))
}
