//! One connection to a directory, with one operation under way at a time. It follows no referral.

use std::sync::Arc;

use anyhow::{Context, bail};
use bytes::BytesMut;
use ldap3_proto::LdapCodec;
use ldap3_proto::proto::{
    LdapBindCred, LdapBindRequest, LdapDerefAliases, LdapExtendedRequest, LdapFilter, LdapMsg,
    LdapOp, LdapResult, LdapResultCode, LdapSearchRequest, LdapSearchResultEntry, LdapSearchScope,
};
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_util::codec::{Decoder, Encoder};

use crate::config::{LdapSecurity, SearchScope};

const VERSION: i64 = 3;
const START_TLS: &str = "1.3.6.1.4.1.1466.20037";
/// Asks for an entry without any attribute.
const NO_ATTRIBUTES: &str = "1.1";
const MAX_MESSAGE_BYTES: usize = 4 << 20;
const MAX_ENTRIES: usize = 10_000;
const READ_BYTES: usize = 16 << 10;

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub(super) struct Connection {
    stream: Box<dyn Stream>,
    codec: LdapCodec,
    input: BytesMut,
    last_id: i32,
    /// Whether the server has answered the last request in full. If not, the connection is useless.
    is_settled: bool,
}

impl Connection {
    pub(super) async fn open(
        host: &str,
        port: u16,
        security: LdapSecurity,
        tls: &Arc<ClientConfig>,
    ) -> anyhow::Result<Self> {
        let stream = TcpStream::connect((host, port)).await?;
        stream.set_nodelay(true)?;
        let mut plain = Self::over(Box::new(stream));
        match security {
            LdapSecurity::Plain => return Ok(plain),
            LdapSecurity::StartTls => plain.start_tls().await?,
            LdapSecurity::Tls => {}
        }
        // Whatever the server has sent in the clear and is still unread is dropped here.
        let name = ServerName::try_from(host.to_owned())?;
        let secure = TlsConnector::from(tls.clone()).connect(name, plain.stream);
        Ok(Self::over(Box::new(secure.await?)))
    }

    pub(super) fn is_settled(&self) -> bool {
        self.is_settled
    }

    /// Returns whether the directory accepts the name and the password.
    pub(super) async fn bind(&mut self, name: &str, password: &str) -> anyhow::Result<bool> {
        let request = LdapBindRequest {
            version: VERSION,
            dn: name.to_owned(),
            cred: LdapBindCred::Simple(password.to_owned()),
        };
        self.send(LdapOp::BindRequest(request)).await?;
        let LdapOp::BindResponse(response) = self.receive().await? else {
            bail!("the server has answered a bind with something else");
        };
        self.is_settled = is_at_work(&response.res);
        match response.res.code {
            LdapResultCode::Success => Ok(true),
            LdapResultCode::InvalidCredentials
            | LdapResultCode::InvalidDNSyntax
            | LdapResultCode::NoSuchObject => Ok(false),
            _ => Err(failure("a bind", &response.res)),
        }
    }

    /// The entries that match, with `attribute` or with none. It is `None` if the base does not
    /// exist, or may not be seen.
    pub(super) async fn search(
        &mut self,
        base: &str,
        scope: SearchScope,
        filter: LdapFilter,
        attribute: Option<&str>,
    ) -> anyhow::Result<Option<Vec<LdapSearchResultEntry>>> {
        let request = LdapSearchRequest {
            base: base.to_owned(),
            scope: match scope {
                SearchScope::Base => LdapSearchScope::Base,
                SearchScope::OneLevel => LdapSearchScope::OneLevel,
                SearchScope::Subtree => LdapSearchScope::Subtree,
            },
            aliases: LdapDerefAliases::Always,
            sizelimit: 0,
            timelimit: 0,
            typesonly: false,
            filter,
            attrs: vec![attribute.unwrap_or(NO_ATTRIBUTES).to_owned()],
        };
        self.send(LdapOp::SearchRequest(request)).await?;
        let mut entries = Vec::new();
        let result = loop {
            match self.receive().await? {
                LdapOp::SearchResultEntry(entry) if entries.len() < MAX_ENTRIES => {
                    entries.push(entry)
                }
                LdapOp::SearchResultEntry(_) => bail!("a search finds over {MAX_ENTRIES} entries"),
                LdapOp::SearchResultReference(_) => {}
                LdapOp::SearchResultDone(result) => break result,
                _ => bail!("the server has answered a search with something else"),
            }
        };
        self.is_settled = is_at_work(&result);
        match result.code {
            LdapResultCode::Success => Ok(Some(entries)),
            LdapResultCode::NoSuchObject
            | LdapResultCode::InvalidDNSyntax
            | LdapResultCode::Referral => Ok(None),
            _ => Err(failure("a search", &result)),
        }
    }

    fn over(stream: Box<dyn Stream>) -> Self {
        Self {
            stream,
            codec: LdapCodec::new(Some(MAX_MESSAGE_BYTES), None),
            input: BytesMut::new(),
            last_id: 0,
            is_settled: true,
        }
    }

    async fn start_tls(&mut self) -> anyhow::Result<()> {
        let request = LdapExtendedRequest {
            name: START_TLS.to_owned(),
            value: None,
        };
        self.send(LdapOp::ExtendedRequest(request)).await?;
        match self.receive().await? {
            LdapOp::ExtendedResponse(response) if response.res.code == LdapResultCode::Success => {
                Ok(())
            }
            LdapOp::ExtendedResponse(response) => Err(failure("StartTLS", &response.res)),
            _ => bail!("the server has answered StartTLS with something else"),
        }
    }

    async fn send(&mut self, operation: LdapOp) -> anyhow::Result<()> {
        self.is_settled = false;
        self.last_id = self.last_id.checked_add(1).unwrap_or(1);
        let mut output = BytesMut::new();
        self.codec
            .encode(LdapMsg::new(self.last_id, operation), &mut output)?;
        self.stream.write_all(&output).await?;
        Ok(self.stream.flush().await?)
    }

    async fn receive(&mut self) -> anyhow::Result<LdapOp> {
        loop {
            let decoded = self.codec.decode(&mut self.input);
            if let Some(message) = decoded.context("the answer is not LDAP")? {
                // A server announces that it will hang up with the id 0.
                if message.msgid != self.last_id {
                    bail!("the server is closing the connection");
                }
                return Ok(message.op);
            }
            self.input.reserve(READ_BYTES);
            if self.stream.read_buf(&mut self.input).await? == 0 {
                bail!("the server has closed the connection");
            }
        }
    }
}

/// If not, another server is to be tried.
fn is_at_work(result: &LdapResult) -> bool {
    !matches!(
        result.code,
        LdapResultCode::Busy | LdapResultCode::Unavailable
    )
}

fn failure(operation: &str, result: &LdapResult) -> anyhow::Error {
    anyhow::anyhow!(
        "{operation} has failed with {:?}: {:.200}",
        result.code,
        result.message
    )
}
