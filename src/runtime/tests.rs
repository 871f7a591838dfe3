//! The scheduler and the reactor, on the real kernel. A lost wake-up shows as a missed deadline.

use std::future::poll_fn;
use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use futures_lite::future::{or, yield_now};

use super::disk_threads::DiskThreads;
use super::executor::block_on;
use super::ring::on_ring;
use super::timer::Timer;
use super::{AcceptedSocket, Inbox, Socket};
use crate::base::{Clock, IoBackend, SystemClock};

const PATIENCE: Duration = Duration::from_secs(30);

fn run(work: impl AsyncFn()) {
    run_on(IoBackend::IoUring, work());
    run_on(IoBackend::Epoll, work());
}

fn run_on(backend: IoBackend, work: impl Future<Output = ()>) {
    let give_up = async {
        sleep_until(&mut Timer::default(), SystemClock.steady() + PATIENCE).await;
        panic!("a wake-up was lost");
    };
    block_on(backend, or(give_up, work)).unwrap();
}

async fn sleep_until(timer: &mut Timer, deadline: Duration) {
    poll_fn(|task| timer.poll_until(deadline, task)).await;
}

async fn receive(inbox: &Inbox<u64>) -> Vec<u64> {
    poll_fn(|task| inbox.poll_ready(task)).await;
    inbox.take().collect()
}

/// A client, and the registered socket at its other end, which is known to be empty.
fn connect(ready: &Arc<Inbox<u64>>) -> (TcpStream, Box<dyn Socket>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let accepted = Box::new(listener.accept().unwrap().0);
    let mut socket = accepted.register(7, ready.clone()).unwrap();
    let error = socket.read(&mut [0]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::WouldBlock);
    (client, socket)
}

/// Has another thread answer a thousand times, so that some answers race with this one's sleep.
async fn ask_another_thread() {
    let answers = Arc::new(Inbox::default());
    let (questions, asked) = mpsc::channel();
    let sender = answers.clone();
    thread::spawn(move || asked.iter().for_each(|number| sender.send(number)));
    for number in 0..1000 {
        questions.send(number).unwrap();
        assert_eq!(receive(&answers).await, [number]);
    }
}

#[test]
fn timer_keeps_its_latest_deadline_whether_that_is_earlier_or_later() {
    run(async || {
        let mut timer = Timer::default();
        for first_wait in [2 * PATIENCE, Duration::from_millis(5)] {
            let start = SystemClock.steady();
            or(sleep_until(&mut timer, start + first_wait), async {}).await;
            let deadline = start + Duration::from_millis(20);
            sleep_until(&mut timer, deadline).await;
            assert!(SystemClock.steady() >= deadline);
        }
    });
}

#[test]
fn another_thread_ends_a_sleep_in_the_reactor() {
    run(ask_another_thread);
}

#[test]
fn another_thread_and_a_timer_end_a_sleep_in_the_ring() {
    run_on(IoBackend::IoUring, async {
        let (release, released) = mpsc::channel::<()>();
        let file_work = async {
            _ = on_ring(glommio::executor().spawn_blocking(move || released.recv())).await;
            panic!("the work on the ring was to outlast the test");
        };
        let test = async {
            ask_another_thread().await;
            let soon = SystemClock.steady() + Duration::from_millis(5);
            sleep_until(&mut Timer::default(), soon).await;
        };
        or(file_work, test).await;
        drop(release);
    });
}

#[test]
fn file_call_that_hangs_holds_up_no_other() {
    run_on(IoBackend::Epoll, async {
        let threads = DiskThreads::current().unwrap();
        let (release, released) = mpsc::channel::<()>();
        let hung = async {
            _ = threads.run(move || Ok(released.recv())).await;
            panic!("the call was to outlast the test");
        };
        let others = async {
            for number in 0..1000 {
                assert_eq!(threads.run(move || Ok(number)).await.unwrap(), number);
            }
        };
        or(hung, others).await;
        drop(release);
    });
}

#[test]
fn busy_task_does_not_keep_a_socket_waiting() {
    run(async || {
        let ready = Arc::default();
        let (mut client, mut socket) = connect(&ready);
        client.write_all(b"x").unwrap();
        let deadline = SystemClock.steady() + PATIENCE;
        while !socket.is_readable() {
            assert!(SystemClock.steady() < deadline);
            yield_now().await;
        }
        assert_eq!(receive(&ready).await, [7]);
    });
}

#[test]
fn end_of_input_that_came_with_the_last_bytes_is_seen_after_a_short_read() {
    run(async || {
        let ready = Arc::default();
        let (mut client, mut socket) = connect(&ready);
        client.write_all(b"last").unwrap();
        drop(client);
        let mut buffer = [0; 16];
        for expected_bytes in [4, 0] {
            if !socket.is_readable() {
                receive(&ready).await;
            }
            assert_eq!(socket.read(&mut buffer).unwrap(), expected_bytes);
        }
    });
}

#[test]
fn full_socket_is_reported_once_it_has_room() {
    run(async || {
        let ready = Arc::default();
        let (mut client, mut socket) = connect(&ready);
        while socket.write(&[0; 1 << 16]).is_ok() {}
        let reader = thread::spawn(move || client.read_to_end(&mut Vec::new()));
        assert_eq!(receive(&ready).await, [7]);
        assert_eq!(socket.write(b"x").unwrap(), 1);
        drop(socket);
        reader.join().unwrap().unwrap();
    });
}
