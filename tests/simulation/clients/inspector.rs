//! Decides when the mended cluster has delivered all that it owes.

use std::rc::Rc;
use std::time::Duration;

use super::Environment;
use super::connection::{Connection, Reply};

/// Returns once nothing is wrong. Until then, the environment's complaint says what is.
pub async fn await_drained(env: &Rc<Environment>, queues: &[String]) {
    while let Err(complaint) = inspect(env, queues).await {
        env.complaint.replace(complaint);
        env.sleep(Duration::from_millis(500)).await;
    }
    env.complaint.take();
}

async fn inspect(env: &Rc<Environment>, queues: &[String]) -> Result<(), String> {
    let are_publishers_done = env.publisher_count.get() == 0;
    if let Some((destination, ids)) = env.audit().outstanding().first_key_value() {
        let examples: Vec<_> = ids.iter().take(5).collect();
        return Err(format!(
            "{} messages for {destination} were confirmed and are lost, such as {examples:?}",
            ids.len()
        ));
    }
    if !are_publishers_done {
        return Err("a publisher is not being served again".into());
    }
    for node in 0..env.plan.node_count {
        let connection = Connection::open(env, node).await;
        let mut connection =
            connection.map_err(|why| format!("node {node} is not back: {why:?}"))?;
        for queue in queues {
            let reply = connection.describe_queue(queue).await;
            let expected = env.audit().consumer_counts.get(queue).copied().unwrap_or(0);
            match reply {
                Ok(Reply::Declared {
                    ready: 0,
                    consumers,
                    ..
                }) if consumers == expected => {}
                _ => {
                    return Err(format!(
                        "{queue} should be empty with {expected} consumers, and node {node} says {reply:?}"
                    ));
                }
            }
        }
    }
    Ok(())
}
