//! What a link carries: frames of a length, a queue's id and that many bytes. Those with the id 0 are the nodes' own.

use std::cell::Cell;
use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::{Parcel, Priority, Status};
use crate::message::QueueId;

/// Nodes link only if they speak the same one. It rises with any change to frames, notes, commands or parcels.
pub const PROTOCOL: u32 = 2;
/// No queue has it, since ids start above the first boot epoch.
pub const NO_QUEUE: QueueId = QueueId(0);
const MAX_FRAME_BYTES: usize = 1 << 30;

#[derive(Serialize, Deserialize)]
pub enum Signal {
    /// Sent at each change, and as a heartbeat.
    Status(Status),
    /// For the catalog's Raft group.
    Note(Vec<u8>),
    Question(u64, Vec<u8>),
    Answer(u64, Vec<u8>),
}

pub fn encode(value: &impl Serialize) -> Parcel {
    Parcel {
        priority: Priority::Control,
        queue: NO_QUEUE,
        bytes: postcard::to_stdvec(value).expect("frames have known lengths"),
    }
}

pub fn decode<T: DeserializeOwned>(frame: &Parcel) -> io::Result<T> {
    postcard::from_bytes(&frame.bytes).map_err(io::Error::other)
}

pub async fn write(output: &mut (impl AsyncWrite + Unpin), frame: &Parcel) -> io::Result<()> {
    let mut head = [0; 12];
    head[..4].copy_from_slice(
        &u32::try_from(frame.bytes.len())
            .map_err(io::Error::other)?
            .to_le_bytes(),
    );
    head[4..].copy_from_slice(&frame.queue.0.to_le_bytes());
    output.write_all(&head).await?;
    output.write_all(&frame.bytes).await
}

/// Clears `silence` whenever bytes come, so that a long frame is not taken for a dead peer.
pub async fn read(input: &mut (impl AsyncRead + Unpin), silence: &Cell<u32>) -> io::Result<Parcel> {
    let length = input.read_u32_le().await? as usize;
    let queue = QueueId(input.read_u64_le().await?);
    if length > MAX_FRAME_BYTES {
        return Err(io::Error::other(format!(
            "it sent a frame of {length} bytes"
        )));
    }
    let (mut bytes, mut rest) = (Vec::with_capacity(length), input.take(length as u64));
    while bytes.len() < length {
        if rest.read_buf(&mut bytes).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        silence.set(0);
    }
    Ok(Parcel {
        queue,
        priority: Priority::Bulk,
        bytes,
    })
}
