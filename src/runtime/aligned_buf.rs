//! A growing buffer that direct I/O can write from as it is, which spares each commit a copy.

use std::ops::{Deref, DerefMut};
use std::rc::Rc;

use glommio::io::DmaBuffer;

/// A clone shares the bytes, and from then on neither may be changed.
#[derive(Clone)]
pub struct AlignedBuf {
    buffer: Rc<DmaBuffer>,
    len: usize,
    allocated_bytes: usize,
}

impl AlignedBuf {
    pub(crate) fn with_capacity(bytes: usize) -> Self {
        Self {
            buffer: glommio::allocate_dma_buffer_global(bytes.max(1)).into(),
            len: 0,
            allocated_bytes: bytes,
        }
    }

    pub(crate) fn allocated_bytes(&self) -> usize {
        self.allocated_bytes
    }

    /// Makes room for `bytes` more. If it must grow for that, it grows by `spare_bytes` besides.
    #[inline]
    pub(crate) fn reserve(&mut self, bytes: usize, spare_bytes: usize) {
        if self.len + bytes > self.buffer.len() {
            let old = std::mem::replace(self, Self::with_capacity(self.len + bytes + spare_bytes));
            self.extend(&old);
        }
    }

    /// Appends `bytes`. It panics unless room has been reserved for them.
    #[inline]
    pub(crate) fn extend(&mut self, bytes: &[u8]) {
        let start = self.len;
        self.len += bytes.len();
        self[start..].copy_from_slice(bytes);
    }

    /// Ends its growth, which lets it be written without a copy.
    pub(crate) fn close(&mut self) {
        let len = self.len;
        self.buffer_mut().trim_to_size(len);
    }

    /// The underlying buffer, if it holds these bytes and no spare room.
    pub(super) fn share_if_closed(&self) -> Option<Rc<DmaBuffer>> {
        (self.len == self.buffer.len()).then(|| self.buffer.clone())
    }

    #[inline]
    fn buffer_mut(&mut self) -> &mut DmaBuffer {
        Rc::get_mut(&mut self.buffer).expect("a shared buffer is not changed")
    }
}

impl From<&[u8]> for AlignedBuf {
    fn from(bytes: &[u8]) -> Self {
        let mut buffer = Self::with_capacity(bytes.len());
        buffer.extend(bytes);
        buffer
    }
}

impl Deref for AlignedBuf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.buffer.as_bytes()[..self.len]
    }
}

impl DerefMut for AlignedBuf {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        let len = self.len;
        &mut self.buffer_mut().as_bytes_mut()[..len]
    }
}
