//! Proves to each end of a TLS session that the other knows the cluster's secret. Neither end
//! learns anything that it could test guesses against later: a session tests one guess.
//!
//! The ends run SPAKE2, and each confirms the resulting key with an HMAC. The session's exporter
//! goes into that key, so a man in the middle, who has one session with each end, gains nothing by
//! passing the messages on.
//!
//! 1. The dialer sends its share, and the listener its own.
//! 2. The dialer sends its confirmation.
//! 3. The listener sends its verdict, and its confirmation only if the dialer's was right.

use ring::hmac;
use spake2::{Ed25519Group, Identity, Password, Spake2};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::guesses::Verdict;
use super::tls::{self, Stream};
use crate::cluster::links::LinkError;
use crate::config::Secret;

const SHARE_BYTES: usize = 33;
const CONFIRMATION_BYTES: usize = 32;
const DIALER: &[u8] = b"lepus dialer";
const LISTENER: &[u8] = b"lepus listener";

const RIGHT: u8 = 0;
const WRONG: u8 = 1;
const NOT_CHECKED: u8 = 2;

pub(crate) async fn as_dialer(stream: &mut Stream, secret: &Secret) -> Result<(), LinkError> {
    let inputs = Inputs::new(stream, secret)?;
    let (spake, share) = Spake2::start_a(&inputs.password, &inputs.dialer, &inputs.listener);
    send(stream, &share).await?;
    let key = finish(spake, &receive(stream).await?)?;
    send(stream, hmac::sign(&key, DIALER).as_ref()).await?;

    // A fake listener has now tested a guess. However it ends the session, that must count as a
    // refusal, after which the endpoint waits before it dials again.
    let [verdict] = receive(stream).await.map_err(|_| LinkError::Unproven)?;
    match verdict {
        RIGHT => {}
        WRONG => return Err(LinkError::WrongSecret),
        NOT_CHECKED => return Err(LinkError::TooManyGuesses),
        _ => return Err(LinkError::Unproven),
    }
    let confirmation: [u8; CONFIRMATION_BYTES] =
        receive(stream).await.map_err(|_| LinkError::Unproven)?;
    hmac::verify(&key, LISTENER, &confirmation).map_err(|_| LinkError::Unproven)
}

/// `judge` is told whether the dialer's secret is right, and decides what the dialer hears.
pub(crate) async fn as_listener(
    stream: &mut Stream,
    secret: &Secret,
    judge: impl FnOnce(bool) -> Verdict,
) -> Result<(), LinkError> {
    let their_share = receive(stream).await?;
    let inputs = Inputs::new(stream, secret)?;
    let (spake, share) = Spake2::start_b(&inputs.password, &inputs.dialer, &inputs.listener);
    send(stream, &share).await?;
    let key = finish(spake, &their_share)?;

    let confirmation: [u8; CONFIRMATION_BYTES] = receive(stream).await?;
    match judge(hmac::verify(&key, DIALER, &confirmation).is_ok()) {
        Verdict::Right => {
            let confirmation = hmac::sign(&key, LISTENER);
            send(stream, &[&[RIGHT], confirmation.as_ref()].concat()).await
        }
        Verdict::Wrong => {
            _ = send(stream, &[WRONG]).await;
            Err(LinkError::WrongSecret)
        }
        Verdict::NotChecked => {
            _ = send(stream, &[NOT_CHECKED]).await;
            Err(LinkError::TooManyGuesses)
        }
    }
}

/// What both ends give to SPAKE2. It hashes all three into its key.
struct Inputs {
    password: Password,
    dialer: Identity,
    listener: Identity,
}

impl Inputs {
    fn new(stream: &Stream, secret: &Secret) -> Result<Self, LinkError> {
        let exporter = tls::exporter(stream)?;
        Ok(Self {
            password: Password::new(secret.expose()),
            dialer: Identity::new(&[DIALER, &exporter].concat()),
            listener: Identity::new(&[LISTENER, &exporter].concat()),
        })
    }
}

fn finish(
    spake: Spake2<Ed25519Group>,
    their_share: &[u8; SHARE_BYTES],
) -> Result<hmac::Key, LinkError> {
    let key = spake.finish(their_share).map_err(|_| LinkError::Unproven)?;
    Ok(hmac::Key::new(hmac::HMAC_SHA256, &key))
}

async fn send(stream: &mut Stream, bytes: &[u8]) -> Result<(), LinkError> {
    stream.write_all(bytes).await?;
    Ok(stream.flush().await?)
}

async fn receive<const N: usize>(stream: &mut Stream) -> Result<[u8; N], LinkError> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}
