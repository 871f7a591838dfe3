//! Requests and replies, through direct reply-to and through queues that go with their clients.

use std::rc::Rc;
use std::time::Duration;

use lepus::message::{Properties, Table, TableView};
use lepus::protocols::amqp091::codec::Method;

use super::connection::{Connection, Event, Failure, Reply, Result};
use super::flows::Placement;
use super::{Environment, Phase};

const REQUESTS: &str = "requests";
const DIRECT_REPLY_TO: &str = "amq.rabbitmq.reply-to";

pub async fn start(env: &Rc<Environment>) {
    Placement::choose(env).declare(env, REQUESTS).await;
    env.spawn(run_server(env.clone()));
    env.spawn_publisher(run_caller(env.clone()));
}

async fn run_server(env: Rc<Environment>) {
    while !env.has_reached(Phase::Leave) {
        _ = serve(&env).await;
        env.sleep(env.millis(50..500)).await;
    }
}

/// Sends each request's body back to its caller.
async fn serve(env: &Rc<Environment>) -> Result {
    let mut connection = Connection::open(env, env.any_node()).await?;
    connection.consume(REQUESTS, true, &Table::new()).await?;
    while !env.has_reached(Phase::Leave) {
        match connection.next_event(Duration::from_secs(1)).await? {
            Some(Event::Deliver(request)) => {
                let reply_to = Properties::parse(&request.properties).unwrap().reply_to;
                let reply_to = str::from_utf8(reply_to.unwrap()).unwrap();
                connection.publish("", reply_to, &Properties::default(), &request.body);
            }
            Some(Event::Cancel) => return Err(Failure::Lost),
            _ => {}
        }
    }
    connection.close().await
}

/// Calls until the faults are over, and then until one more call has been answered.
async fn run_caller(env: Rc<Environment>) {
    env.until(|| env.has_reached(Phase::Faults)).await;
    loop {
        let is_last = env.has_reached(Phase::Drain);
        if call(&env).await.is_ok() && is_last {
            return;
        }
        env.sleep(env.millis(100..2_000)).await;
    }
}

async fn call(env: &Rc<Environment>) -> Result {
    let mut connection = Connection::open(env, env.any_node()).await?;
    let mut reply_to = DIRECT_REPLY_TO.to_owned();
    if env.chance(0.6) {
        let declare = Method::QueueDeclare {
            queue: "",
            passive: false,
            durable: false,
            exclusive: true,
            auto_delete: env.chance(0.5),
            nowait: false,
            arguments: TableView::EMPTY,
        };
        if let Reply::Declared { name, .. } = connection.call(declare).await? {
            reply_to = name;
        }
    }
    connection.consume(&reply_to, true, &Table::new()).await?;

    let question = format!("call {}", env.audit().new_session());
    let properties = Properties {
        reply_to: Some(reply_to.as_bytes()),
        ..Properties::default()
    };
    connection.publish("", REQUESTS, &properties, question.as_bytes());
    match connection.next_event(Duration::from_secs(3)).await? {
        Some(Event::Deliver(reply)) => {
            assert_eq!(
                reply.body,
                question.as_bytes(),
                "a reply went to another caller"
            );
        }
        _ => return Err(Failure::OutOfPatience),
    }
    if env.chance(0.5) {
        connection.close().await?;
    }
    Ok(())
}
