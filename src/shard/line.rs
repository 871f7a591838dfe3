//! One connection and its socket: moves bytes between the two.

use std::io::{self, ErrorKind};

use super::timers::TimerHandle;
use super::transport::{ReadBuffer, Transport};
use crate::connection::{Connection, Context};
use crate::message::SteadyTime;

#[derive(Debug)]
pub struct Line {
    pub connection: Connection,
    /// `None` once the socket has failed or the client has hung up. The connection may still have work to finish.
    transport: Option<Transport>,
    /// When the TLS handshake must be over, until it is.
    tls_deadline: Option<SteadyTime>,
    pub timer: TimerHandle,
    pub is_touched: bool,
    pub is_unwritten: bool,
    pub is_readable: bool,
}

impl Line {
    pub fn new(connection: Connection, transport: Transport, tls_deadline: SteadyTime) -> Self {
        Self {
            connection,
            tls_deadline: transport.is_handshaking().then_some(tls_deadline),
            transport: Some(transport),
            timer: TimerHandle::default(),
            is_touched: false,
            is_unwritten: false,
            is_readable: false,
        }
    }

    /// Whether the client may have sent something that has not been read.
    pub fn has_input(&mut self) -> bool {
        self.transport.as_mut().is_some_and(Transport::is_readable)
    }

    pub fn is_connected(&self) -> bool {
        self.transport.is_some()
    }

    pub fn is_finished(&self) -> bool {
        self.connection.is_finished() && self.transport.as_ref().is_none_or(Transport::is_flushed)
    }

    pub fn next_timeout(&self) -> Option<SteadyTime> {
        self.tls_deadline
            .into_iter()
            .chain(self.connection.next_timeout())
            .min()
    }

    pub fn read<'a>(&mut self, buffer: &'a mut ReadBuffer, context: &Context) -> &'a [u8] {
        let Some(transport) = &mut self.transport else {
            return &[];
        };
        let result = transport.read(buffer);
        if self
            .tls_deadline
            .take_if(|_| !transport.is_handshaking())
            .is_some()
            && let Some(facts) = transport.tls_facts()
        {
            self.connection.set_tls(facts);
        }
        result
            .map_err(|error| self.hang_up(&error, context))
            .unwrap_or_default()
    }

    /// Writes until the output is empty or the socket is full.
    pub fn write(&mut self, context: &mut Context) {
        loop {
            let output = self.connection.output();
            let offered = output.len();
            let result = match &mut self.transport {
                Some(transport) => transport.write(output),
                None => Ok(offered),
            };
            match result {
                Ok(0) => return,
                Ok(written) => {
                    self.connection.handle_written(written, context);
                    if written < offered || self.connection.output().is_empty() {
                        return;
                    }
                }
                Err(error) => self.hang_up(&error, context),
            }
        }
    }

    pub fn handle_timeout(&mut self, context: &mut Context) {
        if self
            .tls_deadline
            .is_some_and(|deadline| deadline <= context.now.steady)
        {
            self.hang_up(
                &io::Error::new(ErrorKind::TimedOut, "the TLS handshake timed out"),
                context,
            );
        }
        if self.connection.wants_input() && self.has_input() {
            self.connection.handle_unread_input(context);
        }
        self.connection.handle_timeout(context);
        if self.connection.is_finished() {
            self.transport = None;
        }
    }

    fn hang_up(&mut self, error: &io::Error, context: &Context) {
        if error.kind() != ErrorKind::UnexpectedEof {
            tracing::info!(target: "connection", connection = %self.connection.peer(), "connection lost: {error}");
        }
        (self.transport, self.tls_deadline) = (None, None);
        self.connection.handle_eof(context);
    }
}
