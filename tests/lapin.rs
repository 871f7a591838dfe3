//! The real binary, driven by lapin.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{sync::mpsc, thread};

use futures_lite::StreamExt;
use futures_lite::future::block_on;
use lapin::options::*;
use lapin::protocol::{AMQPErrorKind, AMQPSoftError};
use lapin::publisher_confirm::Confirmation;
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection, ConnectionProperties};
use tempfile::TempDir;

const DEADLINE: Duration = Duration::from_secs(60);

/// A `lepus serve` process, which gets `kill -9` when this is dropped.
struct Broker {
    process: Child,
    uri: String,
}

impl Broker {
    fn start(data_dir: &TempDir) -> Self {
        let mut process = Command::new(env!("CARGO_BIN_EXE_lepus"))
            .args([
                "serve",
                "--shards=2",
                "--amqp=127.0.0.1:0",
                "--management=127.0.0.1:0",
                "--prometheus=127.0.0.1:0",
            ])
            .arg("--data-dir")
            .arg(data_dir.path())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let log = BufReader::new(process.stderr.take().unwrap());
        let (sender, addresses) = mpsc::channel();
        thread::spawn(move || {
            for line in log.lines().map_while(Result::ok) {
                eprintln!("{line}");
                if let Some((_, address)) = line.split_once("protocol=amqp address=") {
                    sender.send(address.to_owned()).unwrap();
                }
            }
        });
        let mut broker = Self {
            process,
            uri: "amqp://guest:guest@".to_owned(),
        };
        broker.uri += &addresses
            .recv_timeout(DEADLINE)
            .expect("the broker did not start");
        broker
    }

    /// Runs a client with a channel in confirm mode, and fails if it hangs.
    fn serve<F: Future<Output = lapin::Result<()>>>(
        &self,
        client: impl FnOnce(Channel) -> F + Send + 'static,
    ) {
        let uri = self.uri.clone();
        let (sender, outcome) = mpsc::channel();
        thread::spawn(move || {
            sender.send(block_on(async {
                let connection = Connection::connect(&uri, ConnectionProperties::default()).await?;
                let channel = connection.create_channel().await?;
                channel
                    .confirm_select(ConfirmSelectOptions::default())
                    .await?;
                client(channel.clone()).await?;
                connection.close(200, "done").await
            }))
        });
        outcome
            .recv_timeout(DEADLINE)
            .expect("the client panicked or hung")
            .unwrap();
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

/// Under `target`, since the system's temporary folder may be a tmpfs, which has no direct I/O.
fn data_dir() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

async fn declare(
    channel: &Channel,
    queue: &str,
    arguments: FieldTable,
) -> lapin::Result<lapin::Queue> {
    channel
        .queue_declare(
            queue,
            QueueDeclareOptions {
                durable: true,
                ..Default::default()
            },
            arguments,
        )
        .await
}

fn job(number: u32) -> Vec<u8> {
    number.to_be_bytes().repeat(number as usize)
}

#[test]
fn confirmed_messages_outlive_a_kill_and_arrive_in_order() {
    const COUNT: u32 = 500;
    let data_dir = data_dir();

    Broker::start(&data_dir).serve(|channel| async move {
        declare(&channel, "jobs", FieldTable::default()).await?;
        channel
            .queue_bind(
                "jobs",
                "amq.topic",
                "job.#",
                QueueBindOptions::default(),
                FieldTable::default(),
            )
            .await?;
        let mut confirms = Vec::new();
        for number in 0..COUNT {
            let options = Default::default();
            let persistent = BasicProperties::default().with_delivery_mode(2);
            confirms.push(
                channel
                    .basic_publish("amq.topic", "job.new", options, &job(number), persistent)
                    .await?,
            );
        }
        for confirm in confirms {
            assert_eq!(confirm.await?, Confirmation::Ack(None));
        }
        Ok(())
    });

    Broker::start(&data_dir).serve(|channel| async move {
        assert_eq!(
            declare(&channel, "jobs", FieldTable::default())
                .await?
                .message_count(),
            COUNT
        );
        channel.basic_qos(32, BasicQosOptions::default()).await?;
        let mut consumer = channel
            .basic_consume("jobs", "", Default::default(), FieldTable::default())
            .await?;
        for number in 0..COUNT {
            let delivery = consumer.next().await.unwrap()?;
            assert_eq!(
                (delivery.routing_key.as_str(), &delivery.data),
                ("job.new", &job(number))
            );
            delivery.ack(BasicAckOptions::default()).await?;
        }
        Ok(())
    });
}

#[test]
fn rejected_message_arrives_with_a_readable_history() {
    let data_dir = data_dir();
    Broker::start(&data_dir).serve(|channel| async move {
        let mut arguments = FieldTable::default();
        arguments.insert(
            "x-dead-letter-exchange".into(),
            AMQPValue::LongString("".into()),
        );
        arguments.insert(
            "x-dead-letter-routing-key".into(),
            AMQPValue::LongString("dead".into()),
        );
        declare(&channel, "work", arguments).await?;
        declare(&channel, "dead", FieldTable::default()).await?;
        channel
            .basic_publish(
                "",
                "work",
                Default::default(),
                b"poison",
                Default::default(),
            )
            .await?
            .await?;
        let message = channel
            .basic_get("work", BasicGetOptions::default())
            .await?
            .unwrap();
        message
            .reject(BasicRejectOptions { requeue: false })
            .await?;

        let mut consumer = channel
            .basic_consume("dead", "", Default::default(), FieldTable::default())
            .await?;
        let letter = consumer.next().await.unwrap()?;
        let deaths = letter.properties.headers().as_ref().unwrap().inner()["x-death"]
            .as_array()
            .unwrap();
        let death = deaths.as_slice()[0].as_field_table().unwrap().inner();
        assert_eq!(death["reason"], AMQPValue::LongString("rejected".into()));
        assert_eq!(death["count"], AMQPValue::LongLongInt(1));
        Ok(())
    });
}

#[test]
fn returns_and_errors_reach_the_caller() {
    let data_dir = data_dir();
    Broker::start(&data_dir).serve(|channel| async move {
        let mandatory = BasicPublishOptions {
            mandatory: true,
            ..Default::default()
        };
        let confirm = channel
            .basic_publish("", "absent", mandatory, b"lost", Default::default())
            .await?
            .await?;
        let returned = confirm
            .take_message()
            .expect("the return comes before the confirm");
        assert_eq!(
            (returned.reply_code, returned.data.as_slice()),
            (312, &b"lost"[..])
        );

        let Err(lapin::Error::ProtocolError(error)) =
            channel.basic_get("absent", Default::default()).await
        else {
            panic!("a get from a missing queue must fail");
        };
        assert_eq!(error.kind(), &AMQPErrorKind::Soft(AMQPSoftError::NOTFOUND));
        Ok(())
    });
}
