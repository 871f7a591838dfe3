//! TLS 1.3 between nodes. The listener's key is random and nobody checks whose it is, so nothing
//! here depends on the secret, and a stream from here is not yet to be trusted: see `proof`.

use std::io;
use std::sync::Arc;

use ring::rand::SystemRandom;
use ring::signature::Ed25519KeyPair;
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{
    CertificateDer, PrivateKeyDer, ServerName, SubjectPublicKeyInfoDer, UnixTime,
};
use rustls::server::{Acceptor, AlwaysResolvesServerRawPublicKeys};
use rustls::sign::CertifiedKey;
use rustls::{
    AlertDescription, ClientConfig, DigitallySignedStruct, Error, PeerIncompatible, ServerConfig,
    SignatureScheme,
};
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio_rustls::{LazyConfigAcceptor, TlsConnector, TlsStream};

use crate::cluster::links::LinkError;
use crate::config::crypto_provider;

/// Identifies the way in which the secret is proved. The version of all that follows the proof is
/// negotiated by the endpoint.
const ALPN: &[u8] = b"lepus-cluster";
const READ_BUFFER_BYTES: usize = 256 << 10;
/// A TLS record with the fatal alert `protocol_version`.
const PROTOCOL_VERSION_ALERT: [u8; 7] = [21, 3, 3, 0, 2, 2, 70];

pub(crate) type Stream = TlsStream<BufReader<TcpStream>>;

pub(crate) struct Tls {
    client: TlsConnector,
    server: Arc<ServerConfig>,
}

impl Tls {
    pub(crate) fn new() -> Result<Self, Error> {
        let provider = Arc::new(crypto_provider());
        let pkcs8 = Ed25519KeyPair::generate_pkcs8(&SystemRandom::new())
            .map_err(|_| Error::FailedToGetRandomBytes)?;
        let private = PrivateKeyDer::Pkcs8(pkcs8.as_ref().to_vec().into());
        let private = provider.key_provider.load_private_key(private)?;
        let public = private
            .public_key()
            .expect("an Ed25519 key has a public half")
            .to_vec();
        let key = Arc::new(CertifiedKey::new(vec![public.into()], private));

        let any_key = AnyKey(provider.signature_verification_algorithms);
        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(any_key))
            .with_no_client_auth();
        client.resumption = Resumption::disabled();
        client.alpn_protocols = vec![ALPN.into()];

        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key)));
        server.send_tls13_tickets = 0;
        server.alpn_protocols = vec![ALPN.into()];
        Ok(Self {
            client: Arc::new(client).into(),
            server: Arc::new(server),
        })
    }

    pub(crate) async fn connect(&self, socket: TcpStream) -> Result<Stream, LinkError> {
        let server = ServerName::from(socket.peer_addr()?.ip());
        let connect = self.client.connect_with(server, buffered(socket)?, |tls| {
            // The writer limits what it hands over.
            tls.set_buffer_limit(None);
        });
        match connect.await {
            Ok(stream) if stream.get_ref().1.alpn_protocol() == Some(ALPN) => Ok(stream.into()),
            Ok(_) => Err(LinkError::Foreign("it is another TLS server".into())),
            Err(error) => match tls_error(&error) {
                // This is how a node of protocol 2 ends a handshake in which it gets no client key.
                Some(Error::AlertReceived(AlertDescription::HandshakeFailure)) => {
                    Err(LinkError::Protocol2)
                }
                _ => Err(error.into()),
            },
        }
    }

    pub(crate) async fn accept(&self, socket: TcpStream) -> Result<Stream, LinkError> {
        let mut start = LazyConfigAcceptor::new(Acceptor::default(), buffered(socket)?).await?;
        let hello = start.client_hello();
        let is_lepus = hello
            .alpn()
            .is_some_and(|mut names| names.any(|name| name == ALPN));
        if !is_lepus {
            let why = match hello.client_cert_types() {
                Some(_) => LinkError::Protocol2,
                None => LinkError::Foreign("it is another TLS client".into()),
            };
            // Shown this node's key, a node of protocol 2 would log that the secrets differ.
            _ = start.io.write_all(&PROTOCOL_VERSION_ALERT).await;
            return Err(why);
        }
        let accept = start.into_stream_with(self.server.clone(), |tls| tls.set_buffer_limit(None));
        Ok(accept.await?.into())
    }
}

/// A value that the two ends of one TLS session share, and no other session has (RFC 8446, 7.5).
pub(crate) fn exporter(stream: &Stream) -> Result<[u8; 32], LinkError> {
    const LABEL: &[u8] = b"EXPORTER-lepus-cluster-secret";
    let output = [0; 32];
    let result = match stream {
        TlsStream::Client(tls) => tls.get_ref().1.export_keying_material(output, LABEL, None),
        TlsStream::Server(tls) => tls.get_ref().1.export_keying_material(output, LABEL, None),
    };
    result.map_err(|error| LinkError::Foreign(error.to_string()))
}

fn buffered(socket: TcpStream) -> io::Result<BufReader<TcpStream>> {
    socket.set_nodelay(true)?;
    Ok(BufReader::with_capacity(READ_BUFFER_BYTES, socket))
}

fn tls_error(error: &io::Error) -> Option<&Error> {
    error.get_ref()?.downcast_ref()
}

impl From<io::Error> for LinkError {
    fn from(error: io::Error) -> Self {
        match tls_error(&error) {
            Some(cause) => Self::Foreign(cause.to_string()),
            None if error.kind() == io::ErrorKind::UnexpectedEof => Self::Closed,
            None => Self::Io(error.to_string()),
        }
    }
}

/// Accepts any raw public key (RFC 7250) whose holder signs the handshake.
#[derive(Debug)]
struct AnyKey(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyKey {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        key: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = SubjectPublicKeyInfoDer::from(key.as_ref());
        verify_tls13_signature_with_raw_key(message, &key, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}
