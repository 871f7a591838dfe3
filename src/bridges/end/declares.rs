//! The declares that bridges make, in short.

use super::End;
use crate::auth::Resource;
use crate::base::{Error, ErrorKind, Name};
use crate::client::{Answer, BindingRequest, Call, QueueDeclaration};
use crate::message::{Table, TableView};

/// What the answer to a declare says of a queue.
pub(crate) struct DeclaredQueue {
    name: Name,
    pub(crate) ready_count: u32,
    pub(crate) consumer_count: u32,
}

impl End {
    /// Fails unless the queue exists.
    pub(crate) async fn declare_queue_passively(&self, name: &str) -> Result<DeclaredQueue, Error> {
        let passive = QueueDeclaration {
            passive: true,
            ..durable_queue(name, TableView::EMPTY)
        };
        self.declare_queue(passive).await
    }

    pub(crate) async fn count_ready(&self, name: &str) -> Result<u32, Error> {
        Ok(self.declare_queue_passively(name).await?.ready_count)
    }

    /// Declares a durable queue, unless there is one of any kind. Returns how many messages are ready.
    pub(crate) async fn ensure_queue(&self, name: &str, arguments: &Table) -> Result<u32, Error> {
        match self.count_ready(name).await {
            Err(error) if error.kind == ErrorKind::NotFound => {
                let arguments = arguments.encoded();
                Ok(self
                    .declare_queue(durable_queue(name, arguments.view()))
                    .await?
                    .ready_count)
            }
            found => found,
        }
    }

    /// Declares an exclusive queue, and returns the name that the broker has given it.
    pub(crate) async fn declare_temporary_queue(&self) -> Result<Name, Error> {
        let exclusive = QueueDeclaration {
            durable: false,
            exclusive: true,
            ..durable_queue("", TableView::EMPTY)
        };
        Ok(self.declare_queue(exclusive).await?.name)
    }

    pub(crate) async fn delete_queue(&self, name: &str) -> Result<(), Error> {
        self.call(Call::DeleteQueue {
            name,
            if_unused: false,
            if_empty: false,
        })
        .await
        .map(drop)
    }

    pub(crate) async fn has_exchange(&self, name: &str) -> Result<bool, Error> {
        match self.call(Call::CheckExchange { name }).await {
            Err(error) if error.kind == ErrorKind::NotFound => Ok(false),
            result => result.map(|_| true),
        }
    }

    pub(crate) async fn delete_exchange(&self, name: &str) -> Result<(), Error> {
        self.call(Call::DeleteExchange {
            name,
            if_unused: false,
        })
        .await
        .map(drop)
    }

    pub(crate) async fn bind_queue(
        &self,
        queue: &str,
        exchange: &str,
        key: &str,
    ) -> Result<(), Error> {
        self.call(Call::Bind(binding(queue, exchange, key)))
            .await
            .map(drop)
    }

    pub(crate) async fn unbind_queue(
        &self,
        queue: &str,
        exchange: &str,
        key: &str,
    ) -> Result<(), Error> {
        self.call(Call::Unbind(binding(queue, exchange, key)))
            .await
            .map(drop)
    }

    async fn declare_queue(
        &self,
        declaration: QueueDeclaration<'_>,
    ) -> Result<DeclaredQueue, Error> {
        match self.call(Call::DeclareQueue(declaration)).await? {
            Answer::QueueDeclared {
                name,
                message_count,
                consumer_count,
            } => Ok(DeclaredQueue {
                name,
                ready_count: message_count,
                consumer_count,
            }),
            _ => Err(Error::new(
                ErrorKind::Malformed,
                "a declare has had the wrong answer",
            )),
        }
    }
}

fn durable_queue<'a>(name: &'a str, arguments: TableView<'a>) -> QueueDeclaration<'a> {
    QueueDeclaration {
        name,
        passive: false,
        durable: true,
        exclusive: false,
        auto_delete: false,
        arguments,
    }
}

fn binding<'a>(queue: &'a str, exchange: &'a str, key: &'a str) -> BindingRequest<'a> {
    BindingRequest {
        source: exchange,
        destination: Resource::Queue(queue),
        routing_key: key.as_bytes(),
        arguments: TableView::EMPTY,
    }
}
