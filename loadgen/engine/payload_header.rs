//! The first bytes of each body, which identify the message and say when it was due.

use super::shared::Nanos;

pub const PAYLOAD_HEADER_BYTES: usize = 24;

/// No UTF-8 text starts with this byte, so other applications' messages are seldom taken for the
/// load generator's.
const MARK: u8 = 0xF7;

const NUMBER_LIMIT: u64 = 1 << 48;

/// The messages of one publisher at one priority, which a queue must keep in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SeriesId(u64);

impl SeriesId {
    #[inline]
    pub fn new(run: u32, publisher: u16, priority: u8) -> Self {
        Self(
            u64::from(run) << 32
                | u64::from(publisher) << 16
                | u64::from(priority) << 8
                | u64::from(MARK),
        )
    }

    pub fn run(self) -> u32 {
        (self.0 >> 32) as u32
    }

    pub fn priority(self) -> u8 {
        (self.0 >> 8) as u8
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PayloadHeader {
    pub series_id: SeriesId,
    /// Counts from 0 in each series.
    pub number: u64,
    /// When the message was to be sent, on its run's clock.
    pub due: Nanos,
}

impl PayloadHeader {
    #[inline]
    pub fn to_bytes(self) -> [u8; PAYLOAD_HEADER_BYTES] {
        let mut bytes = [0; PAYLOAD_HEADER_BYTES];
        bytes.copy_from_slice(
            [self.series_id.0, self.number, self.due]
                .map(u64::to_le_bytes)
                .as_flattened(),
        );
        bytes
    }

    #[inline]
    pub fn read(body: &[u8]) -> Option<Self> {
        let [series_id, number, due] = body.as_chunks().0.first_chunk()?.map(u64::from_le_bytes);
        (series_id as u8 == MARK && number < NUMBER_LIMIT).then_some(Self {
            series_id: SeriesId(series_id),
            number,
            due,
        })
    }
}
