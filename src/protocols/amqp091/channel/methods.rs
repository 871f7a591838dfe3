//! Carries out the methods that a client sends on an open channel, and takes in their content.

use std::mem;

use super::{Channel, CloseReply, State};
use crate::catalog::IfUnroutable;
use crate::client::DeliveryTags;
use crate::message::{Message, Settlement};
use crate::protocols::amqp091::calls::{CallingMethod, to_call};
use crate::protocols::amqp091::channel_context::ChannelContext;
use crate::protocols::amqp091::codec::{AmqpError, Frame, FrameKind, Method, ReplyCode};
use crate::protocols::amqp091::content_assembler::{ContentAssembler, take_content, take_payload};

/// The fields of a `basic.publish` that the broker supports.
#[derive(Clone, Copy)]
struct Publish<'a> {
    exchange: &'a str,
    routing_key: &'a [u8],
    if_unroutable: IfUnroutable,
}

impl<'a> Publish<'a> {
    #[inline(always)]
    fn of(method: Method<'a>) -> Option<Self> {
        let Method::BasicPublish {
            exchange,
            routing_key,
            mandatory,
            immediate: false,
        } = method
        else {
            return None;
        };
        let if_unroutable = if mandatory {
            IfUnroutable::Return
        } else {
            IfUnroutable::Drop
        };
        Some(Self {
            exchange,
            routing_key,
            if_unroutable,
        })
    }

    /// Takes the next frame off `input` if it is a valid publish on `channel`.
    #[inline(always)]
    fn take(input: &mut &'a [u8], channel: u16, frame_max: u32) -> Option<Self> {
        let mut rest = *input;
        let payload = take_payload(&mut rest, FrameKind::Method, channel, frame_max)?;
        let publish = Self::of(Method::parse_hot(payload)?)?;
        *input = rest;
        Some(publish)
    }
}

impl Channel {
    /// Only publishes and acks are handled here, so that the code for each message stays small.
    #[inline(always)]
    pub(super) fn handle_method<'a>(
        &mut self,
        method: Method<'a>,
        input: &mut &'a [u8],
        context: &mut ChannelContext,
    ) -> Result<(), AmqpError> {
        if let Some(publish) = Publish::of(method) {
            return self.handle_publishes(publish, input, context);
        }
        match method {
            Method::BasicAck {
                delivery_tag,
                multiple,
            } => {
                let mut tags = delivery_tags(delivery_tag, multiple);
                if let DeliveryTags::Only(first) = tags {
                    let frame_max = context.writer.negotiated.frame_max;
                    let last = take_following_acks(first, input, self.id().number, frame_max);
                    if last > first {
                        tags = DeliveryTags::Each { first, last };
                    }
                }
                Ok(self
                    .core
                    .settle(tags, Settlement::Acked, &mut context.client)?)
            }
            _ => self.handle_rare_method(method, context),
        }
    }

    /// Takes a publish, and those that directly follow it on this channel. They would pass the
    /// connection's checks just as the first has, but for those of `can_take_frame`.
    #[inline(never)]
    fn handle_publishes<'a>(
        &mut self,
        mut publish: Publish<'a>,
        input: &mut &'a [u8],
        context: &mut ChannelContext,
    ) -> Result<(), AmqpError> {
        let number = self.id().number;
        let frame_max = context.writer.negotiated.frame_max;
        let max_bytes = context.client.server.amqp.max_message_bytes;
        while let Some(content) = take_content(input, number, frame_max, max_bytes) {
            let message = Message {
                exchange: publish.exchange,
                routing_key: publish.routing_key,
                properties: content.properties,
                body: content.body,
                ..Message::default()
            };
            self.core.publisher.publish(
                message,
                publish.if_unroutable,
                &mut context.client,
                &mut context.writer,
            )?;
            if !context.can_take_frame() {
                return Ok(());
            }
            match Publish::take(input, number, frame_max) {
                Some(next) => publish = next,
                None => return Ok(()),
            }
        }
        let assembler =
            ContentAssembler::new(publish.exchange, publish.routing_key, publish.if_unroutable);
        self.state = State::Receiving(Box::new(assembler));
        Ok(())
    }

    /// Takes the next frame of a message that did not come in one piece.
    pub(super) fn handle_content(
        &mut self,
        frame: Frame,
        context: &mut ChannelContext,
    ) -> Result<(), AmqpError> {
        let State::Receiving(mut assembler) = mem::replace(&mut self.state, State::Open) else {
            return Ok(());
        };
        context.client.session.staged_bytes -= assembler.staged_bytes();
        let max_bytes = context.client.server.amqp.max_message_bytes;
        let message = match assembler.message_if_whole_body(frame) {
            Some(message) => Some(message),
            None => {
                assembler.add(frame, max_bytes)?;
                assembler.message()
            }
        };
        if let Some(message) = message {
            let if_unroutable = assembler.if_unroutable;
            self.core.publisher.publish(
                message,
                if_unroutable,
                &mut context.client,
                &mut context.writer,
            )?;
        } else {
            context.client.session.staged_bytes += assembler.staged_bytes();
            self.state = State::Receiving(assembler);
        }
        Ok(())
    }

    fn handle_rare_method(
        &mut self,
        method: Method,
        context: &mut ChannelContext,
    ) -> Result<(), AmqpError> {
        if self.must_await_lease(method, context)? {
            self.await_lease(method, context);
            return Ok(());
        }
        let Some(call) = to_call(method) else {
            return self.handle_local_method(method, context);
        };
        self.calling = CallingMethod::new(&method);
        match self
            .core
            .start_call(call, &mut context.client, &mut context.writer)
        {
            Ok(Some(answer)) => self.write_answer(&answer, context),
            Ok(None) => {}
            Err(error) if error.is_undecided() => self.hold(method),
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    /// Handles a method that needs no answer from the catalog or from a queue.
    fn handle_local_method(
        &mut self,
        method: Method,
        context: &mut ChannelContext,
    ) -> Result<(), AmqpError> {
        let not_implemented = |what: &str| Err(AmqpError::new(ReplyCode::NotImplemented, what));
        match method {
            Method::BasicPublish { .. } => return not_implemented("immediate=true"),
            Method::BasicNack {
                delivery_tag,
                multiple,
                requeue,
            } => {
                let settlement = if requeue {
                    Settlement::Requeued
                } else {
                    Settlement::Rejected
                };
                let tags = delivery_tags(delivery_tag, multiple);
                self.core.settle(tags, settlement, &mut context.client)?;
            }
            Method::BasicReject {
                delivery_tag,
                requeue,
            } => {
                let settlement = if requeue {
                    Settlement::RequeuedAsFailed
                } else {
                    Settlement::Rejected
                };
                let tags = DeliveryTags::Only(delivery_tag);
                self.core.settle(tags, settlement, &mut context.client)?;
            }
            Method::BasicRecover { requeue: false }
            | Method::BasicRecoverAsync { requeue: false } => {
                return not_implemented("requeue=false");
            }
            Method::BasicRecover { .. } => {
                self.core.subscriptions.requeue_all(&mut context.client)?;
                self.write(Method::BasicRecoverOk, context);
            }
            Method::BasicRecoverAsync { .. } => {
                self.core.subscriptions.requeue_all(&mut context.client)?
            }
            Method::BasicQos {
                prefetch_size: 0,
                prefetch_count,
                global,
            } => {
                let subscriptions = &mut self.core.subscriptions;
                if global {
                    subscriptions.set_global_prefetch(prefetch_count, &mut context.client);
                } else {
                    subscriptions.set_consumer_prefetch(prefetch_count, &mut context.client);
                }
                self.write(Method::BasicQosOk, context);
            }
            Method::BasicQos { .. } => return not_implemented("prefetch_size other than 0"),
            // Some clients answer the broker's cancel, although it asks for no answer.
            Method::BasicCancelOk { .. } => {}
            Method::ConfirmSelect { nowait } => {
                self.core.publisher.select_confirms()?;
                if !nowait {
                    self.write(Method::ConfirmSelectOk, context);
                }
            }
            Method::TxSelect => {
                self.core.publisher.select_transactions()?;
                self.write(Method::TxSelectOk, context);
            }
            Method::TxRollback => {
                self.core.roll_back(&mut context.client)?;
                self.write(Method::TxRollbackOk, context);
            }
            Method::ChannelFlow { active: true } => {
                self.write(Method::ChannelFlowOk { active: true }, context)
            }
            Method::ChannelFlow { active: false } => return not_implemented("active=false"),
            Method::ChannelOpen => {
                let text = "second 'channel.open' seen";
                return Err(AmqpError::new(ReplyCode::ChannelError, text));
            }
            Method::ChannelClose { .. } => self.close(CloseReply::Expected, context),
            // It is left over from AMQP 0-8, and the ticket means nothing.
            Method::AccessRequest { .. } => {
                self.write(Method::AccessRequestOk { ticket: 1 }, context)
            }
            _ => {
                let text = format!("unexpected method {}", method.id());
                return Err(AmqpError::new(ReplyCode::CommandInvalid, text));
            }
        }
        Ok(())
    }
}

/// Takes the single acks off `input` that continue from the tag `last` on this channel, and returns
/// the last of their tags. A client that acks each delivery sends them so.
#[inline(always)]
fn take_following_acks(mut last: u64, input: &mut &[u8], channel: u16, frame_max: u32) -> u64 {
    let mut rest = *input;
    while let Some(payload) = take_payload(&mut rest, FrameKind::Method, channel, frame_max)
        && let Some(Method::BasicAck {
            delivery_tag,
            multiple: false,
        }) = Method::parse_hot(payload)
        && last.checked_add(1) == Some(delivery_tag)
    {
        last = delivery_tag;
        *input = rest;
    }
    last
}

/// The deliveries that an ack or a nack names.
#[inline(always)]
fn delivery_tags(delivery_tag: u64, multiple: bool) -> DeliveryTags {
    if !multiple {
        DeliveryTags::Only(delivery_tag)
    } else if delivery_tag == 0 {
        DeliveryTags::All
    } else {
        DeliveryTags::UpTo(delivery_tag)
    }
}
