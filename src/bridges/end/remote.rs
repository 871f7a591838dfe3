//! An end on another broker. A task of its own reads, writes and sends heartbeats, whatever its
//! bridge is waiting for.

use std::cell::{Cell, RefCell, RefMut};
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::sync::Notify;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, sleep};

use super::dial::{Stream, failed};
use super::mailbox::Mailbox;
use crate::base::{Error, ErrorKind, Name, Now, SteadyTime, SystemClock};
use crate::definitions::bridges::RemoteAddress;
use crate::protocols::amqp091::outgoing::{Arrival, Notice, Outgoing, OutgoingLogin};

/// A read asks for at least the first of these, and for up to the second while there is traffic.
const MIN_READ_BYTES: usize = 4 << 10;
const MAX_READ_BYTES: usize = 256 << 10;

/// Nothing more is published while this much waits for the write that is under way.
const MAX_OUTPUT_BYTES: usize = 256 << 10;

const TICK: Duration = Duration::from_millis(500);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct RemoteEnd {
    shared: Rc<Shared>,
    task: Option<JoinHandle<()>>,
}

struct Shared {
    connection: RefCell<Outgoing>,
    mailbox: Rc<RefCell<Mailbox>>,
    has_output: Notify,
    has_room: Notify,
    closed_at: Cell<Option<Instant>>,
}

impl RemoteEnd {
    /// The mailbox gets an answer once the connection is open.
    pub(super) fn start(
        stream: Box<dyn Stream>,
        address: &RemoteAddress,
        vhost: &Name,
        connection_name: String,
        mailbox: Rc<RefCell<Mailbox>>,
    ) -> Self {
        let login = OutgoingLogin {
            user_and_password: (!address.is_external_login)
                .then(|| (address.user.clone(), address.password.clone())),
            vhost: vhost.clone(),
            connection_name,
            heartbeat_seconds: address.heartbeat_seconds,
        };
        let shared = Rc::new(Shared {
            connection: RefCell::new(Outgoing::new(login, now())),
            mailbox,
            has_output: Notify::new(),
            has_room: Notify::new(),
            closed_at: Cell::new(None),
        });
        let task = Some(spawn_local(shared.clone().serve(stream)));
        Self { shared, task }
    }

    pub(super) fn connection(&self) -> RefMut<'_, Outgoing> {
        self.shared.connection.borrow_mut()
    }

    pub(super) fn cluster_name(&self) -> String {
        self.connection().cluster_name().into()
    }

    pub(super) fn has_room(&self) -> bool {
        self.connection().output_bytes() < MAX_OUTPUT_BYTES
    }

    pub(super) fn flush(&self) {
        if self.connection().output_bytes() > 0 {
            self.shared.has_output.notify_one();
        }
        self.shared.has_room.notify_one();
    }

    pub(super) async fn close(mut self) {
        let task = self.task.take().expect("only this takes the task");
        drop(self);
        _ = task.await;
    }
}

impl Drop for RemoteEnd {
    fn drop(&mut self) {
        self.shared.closed_at.set(Some(Instant::now()));
        self.connection().close();
        self.flush();
    }
}

impl Shared {
    async fn serve(self: Rc<Self>, stream: Box<dyn Stream>) {
        let (reader, writer) = tokio::io::split(stream);
        let Err(error) = tokio::select! {
            biased;
            result = self.read(reader) => result,
            result = self.write(writer) => result,
            result = self.keep_time() => result,
        };
        self.mailbox.borrow_mut().fail(error);
    }

    fn is_reading(&self) -> bool {
        self.mailbox.borrow().has_room() || self.closed_at.get().is_some()
    }

    async fn read(&self, mut reader: ReadHalf<Box<dyn Stream>>) -> Result<Infallible, Error> {
        let mut input = Vec::new();
        let mut last_read_bytes = 0;
        loop {
            while !self.is_reading() {
                self.has_room.notified().await;
            }
            let wanted_bytes = (2 * last_read_bytes).clamp(MIN_READ_BYTES, MAX_READ_BYTES);
            input.shrink_to(2 * (input.len() + wanted_bytes));
            input.reserve(wanted_bytes);
            last_read_bytes = reader
                .read_buf(&mut input)
                .await
                .map_err(failed("the connection is lost"))?;
            if last_read_bytes == 0 {
                return Err(Error::new(
                    ErrorKind::Unavailable,
                    "the other broker has closed the connection",
                ));
            }
            let mut rest = &input[..];
            self.connection
                .borrow_mut()
                .handle_input(&mut rest, now(), &mut |notice| self.handle(notice))?;
            input.drain(..input.len() - rest.len());
            self.has_output.notify_one();
        }
    }

    fn handle(&self, notice: Notice) {
        let mut mailbox = self.mailbox.borrow_mut();
        match notice {
            _ if self.closed_at.get().is_some() => {}
            Notice::Answered(answer) => mailbox.answer(Ok(answer)),
            Notice::ChannelClosed(error) => mailbox.answer(Err(error)),
            Notice::Arrived(Arrival::Return, _) => mailbox.handle_return(),
            Notice::Arrived(
                Arrival::Delivery { tag, redelivered } | Arrival::Get { tag, redelivered },
                message,
            ) => mailbox.add_delivery(tag, redelivered, message),
            Notice::Confirmed(confirm) => mailbox.add_confirm(confirm),
            Notice::Blocked(is_blocked) => mailbox.set_blocked(is_blocked),
            Notice::ConsumerCancelled => mailbox.handle_consumer_cancelled(),
        }
    }

    async fn write(&self, mut writer: WriteHalf<Box<dyn Stream>>) -> Result<Infallible, Error> {
        let mut output = Vec::new();
        loop {
            self.connection.borrow_mut().take_output(&mut output, now());
            if output.is_empty() {
                self.has_output.notified().await;
                continue;
            }
            if output.len() >= MAX_OUTPUT_BYTES {
                self.mailbox.borrow().wake.notify_one();
            }
            writer
                .write_all(&output)
                .await
                .map_err(failed("the connection is lost"))?;
            writer
                .flush()
                .await
                .map_err(failed("the connection is lost"))?;
            // One large message must not leave a large buffer behind.
            if output.capacity() > 4 * MAX_OUTPUT_BYTES {
                output = Vec::new();
            }
        }
    }

    async fn keep_time(&self) -> Result<Infallible, Error> {
        loop {
            sleep(TICK).await;
            if self
                .closed_at
                .get()
                .is_some_and(|time| time.elapsed() >= CLOSE_TIMEOUT)
            {
                return Err(Error::new(
                    ErrorKind::Terminated,
                    "the connection is closed",
                ));
            }
            let is_reading = self.is_reading();
            self.connection
                .borrow_mut()
                .handle_timeout(is_reading, now())?;
            self.has_output.notify_one();
        }
    }
}

fn now() -> SteadyTime {
    Now::read(&SystemClock).steady
}
