//! Two ends of a link, on loopback.

use std::net::Ipv4Addr;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use tokio::io::AsyncWriteExt;

use super::handshake::{self, Failure};
use super::*;
use crate::catalog::Defaults;
use crate::message::{BootEpoch, QueueRef};

const A: NodeId = NodeId(1);
const B: NodeId = NodeId(2);
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug, PartialEq)]
enum Heard {
    Up,
    Down(Fence),
    Parcel(QueueId, Vec<u8>),
}

impl Tenant for Sender<Heard> {
    fn deliver(&self, _: NodeId, _: LogId, parcel: Parcel) {
        _ = self.send(Heard::Parcel(parcel.queue, parcel.bytes));
    }

    fn peer_up(&self, _: NodeId) {
        _ = self.send(Heard::Up);
    }

    fn peer_down(&self, _: NodeId, fence: Fence) {
        _ = self.send(Heard::Down(fence));
    }

    fn alarm_changed(&self) {}

    fn vitals(&self) -> Vitals {
        Vitals::default()
    }
}

struct End {
    name: Name,
    links: Links,
    heard: Receiver<Heard>,
}

impl End {
    fn new(id: NodeId, seeds: Vec<Name>) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let name = Name::from(format!("n@{}", listener.local_addr().unwrap()));
        let run = Run {
            epoch: BootEpoch(1),
            nonce: 0,
        };
        let own = Status {
            id,
            name: name.clone(),
            run,
            cluster: None,
            has_data: false,
            vitals: None,
        };
        let (standing, on_event) = (Standing::default(), Box::new(drop));
        let links = Links::start(Options {
            listener,
            secret: secret(),
            own,
            standing,
            seeds,
            on_event,
        })
        .unwrap();
        let (tenant, heard) = mpsc::channel();
        links.open(
            Arc::new(tenant),
            Catalog::new(BootEpoch(1), 1, Defaults::default()).into(),
        );
        Self { name, links, heard }
    }

    fn pair() -> [Self; 2] {
        let a = Self::new(A, Vec::new());
        let ends = [Self::new(B, vec![a.name.clone()]), a];
        ends.iter()
            .for_each(|end| assert_eq!(end.next(), Heard::Up));
        ends
    }

    fn next(&self) -> Heard {
        self.heard.recv_timeout(PATIENCE).unwrap()
    }

    fn create(&self, id: QueueId) {
        let created = vec![QueueRef { log: LogId(0), id }];
        self.links.reroute(Routes {
            created,
            deleted: Vec::new(),
            horizon: QueueId(id.0 + 1),
        });
    }
}

fn secret() -> Secret {
    Secret::new("shared")
}

fn queue(number: u64) -> QueueId {
    QueueId(BootEpoch(1).first_id() + number)
}

#[test]
fn parcels_keep_their_order_and_wait_for_a_queue_that_is_yet_to_come() {
    let [b, a] = End::pair();
    b.create(queue(1));
    let (deleted, known, coming) = (queue(0), queue(1), queue(2));
    let large = vec![7; 3 << 20];
    for (queue, bytes) in [
        (coming, vec![1]),
        (deleted, vec![2]),
        (coming, Vec::new()),
        (known, large.clone()),
    ] {
        a.links.send(
            B,
            Parcel {
                queue,
                priority: Priority::Bulk,
                bytes,
            },
        );
    }
    assert!(b.next() == Heard::Parcel(known, large));
    b.create(coming);
    assert_eq!(
        [b.next(), b.next()],
        [
            Heard::Parcel(coming, vec![1]),
            Heard::Parcel(coming, Vec::new())
        ]
    );
}

#[test]
fn both_ends_hear_of_a_reset_and_nothing_sent_behind_the_fence_crosses_the_next_link() {
    let [b, a] = End::pair();
    b.create(queue(0));
    b.links.set_standing(Standing {
        retired: [A].into(),
        ..Standing::default()
    });
    let (fence, Heard::Down(_)) = (a.next(), b.next()) else {
        panic!("the link is not down")
    };
    b.links.set_standing(Standing::default());
    // Long enough for two dials.
    assert!(a.heard.recv_timeout(Duration::from_millis(500)).is_err());
    a.links.send(
        B,
        Parcel {
            priority: Priority::Bulk,
            queue: queue(0),
            bytes: b"stale".into(),
        },
    );
    // Orders are obeyed in turn, so this one shows that the last has been.
    assert!(a.links.ask(B, Vec::new()).blocking_recv().is_err());
    drop(fence);
    assert_eq!(a.next(), Heard::Up);
    a.links.send(
        B,
        Parcel {
            priority: Priority::Bulk,
            queue: queue(0),
            bytes: b"fresh".into(),
        },
    );
    let first =
        std::iter::repeat_with(|| b.next()).find(|heard| matches!(heard, Heard::Parcel(..)));
    assert_eq!(first, Some(Heard::Parcel(queue(0), b"fresh".into())));
}

#[test]
fn question_gets_its_answer() {
    let [b, a] = End::pair();
    b.links
        .answer_with(Box::new(|question, reply| reply(question.repeat(2))));
    assert_eq!(a.links.ask(B, vec![5]).blocking_recv(), Ok(vec![5, 5]));
}

#[tokio::test]
async fn other_protocol_is_refused_by_name() {
    let keys = tls::Keys::derive(&secret()).unwrap();
    let listener = tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
        .await
        .unwrap();
    let name = format!("n@{}", listener.local_addr().unwrap())
        .parse()
        .unwrap();
    let future_release = async {
        let mut stream = handshake::accept(&keys, listener.accept().await.unwrap().0)
            .await
            .unwrap();
        wire::write(
            &mut stream,
            &wire::encode(&(wire::PROTOCOL + 1, "9.0.0", "and more")),
        )
        .await
        .unwrap();
        stream.flush().await.map(|()| stream)
    };
    let this_release = async {
        let mut stream = handshake::dial(&keys, &name, Ipv4Addr::LOCALHOST.into())
            .await
            .unwrap();
        handshake::greet(&mut stream, None).await
    };
    let (_stream, greeting) = tokio::join!(future_release, this_release);
    assert!(matches!(greeting, Err(Failure::Incompatible(_, release)) if release == "9.0.0"));
}
