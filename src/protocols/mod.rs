//! The protocols that clients speak. Each is a codec and a state machine, with no I/O and no clock.

pub mod amqp091;
