//! The proof of the secret over real TLS on loopback, and the limit on guesses.

use std::net::Ipv4Addr;

use tokio::io::AsyncReadExt;

use super::guesses::Verdict;
use super::*;
use crate::base::SteadyTime;

/// The dialer's end and the listener's end of a new TLS session.
async fn session() -> (Stream, Stream) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let dialed = TcpStream::connect(listener.local_addr().unwrap());
    let dialed = dialed.await.unwrap();
    let (accepted, _) = listener.accept().await.unwrap();
    let tls = Tls::new().unwrap();
    tokio::try_join!(tls.connect(dialed), tls.accept(accepted)).unwrap()
}

fn unlimited(is_right: bool) -> Verdict {
    if is_right {
        Verdict::Right
    } else {
        Verdict::Wrong
    }
}

async fn prove(
    dialer: &mut Stream,
    listener: &mut Stream,
    dialer_secret: &str,
) -> [Result<(), LinkError>; 2] {
    let secrets = [Secret::new(dialer_secret), Secret::new("shared")];
    let results = tokio::join!(
        proof::as_dialer(dialer, &secrets[0]),
        proof::as_listener(listener, &secrets[1], unlimited)
    );
    results.into()
}

#[tokio::test]
async fn same_secret_is_accepted_and_another_is_refused_at_both_ends() {
    for (secret, expected) in [("shared", Ok(())), ("other", Err(LinkError::WrongSecret))] {
        let (mut dialer, mut listener) = session().await;
        let results = prove(&mut dialer, &mut listener, secret).await;
        assert_eq!(results, [expected.clone(), expected]);
    }
}

#[tokio::test]
async fn proof_is_worthless_in_another_tls_session() {
    let (mut dialer, mut middle_in) = session().await;
    let (mut middle_out, mut listener) = session().await;
    tokio::select! {
        _ = tokio::io::copy_bidirectional(&mut middle_in, &mut middle_out) => unreachable!(),
        results = prove(&mut dialer, &mut listener, "shared") => {
            assert_eq!(results, [const { Err(LinkError::WrongSecret) }; 2]);
        }
    }
}

#[tokio::test]
async fn listener_that_accepts_any_secret_is_not_trusted() {
    let (mut dialer, mut listener) = session().await;
    let secrets = [Secret::new("shared"), Secret::new("guess")];
    let (result, _) = tokio::join!(
        proof::as_dialer(&mut dialer, &secrets[0]),
        proof::as_listener(&mut listener, &secrets[1], |_| Verdict::Right)
    );
    assert_eq!(result, Err(LinkError::Unproven));
}

#[tokio::test]
async fn caller_with_the_wrong_secret_is_sent_no_confirmation() {
    let (mut dialer, mut listener) = session().await;
    _ = prove(&mut dialer, &mut listener, "other").await;
    drop(listener);
    assert_eq!(dialer.read(&mut [0]).await.unwrap_or(0), 0);
}

fn address(number: u32) -> IpAddr {
    Ipv4Addr::from_bits(number).into()
}

#[test]
fn guesses_are_limited_and_a_member_at_another_address_gets_in_meanwhile() {
    for (address_count, most_checked) in [(1, 56), (100, 100 + 221)] {
        let mut limiter = GuessLimiter::default();
        let mut checked = 0;
        for millis in 0..10_000 {
            let now = SteadyTime(millis.into());
            if limiter.judge(address(millis % address_count), false, now) == Verdict::Wrong {
                checked += 1;
            }
            assert_eq!(limiter.judge(address(u32::MAX), true, now), Verdict::Right);
        }
        assert!((1..=most_checked).contains(&checked), "{checked}");
    }
}

#[test]
fn guess_over_the_limit_gets_the_same_answer_whether_right_or_wrong() {
    let mut limiter = GuessLimiter::default();
    let mut judge = |is_right, millis| limiter.judge(address(1), is_right, SteadyTime(millis));
    while judge(false, 0) == Verdict::Wrong {}
    assert_eq!(judge(false, 0), Verdict::NotChecked);
    assert_eq!(judge(true, 0), Verdict::NotChecked);
    assert_eq!(judge(true, 1000), Verdict::Right);
}

#[test]
fn few_nodes_with_the_wrong_secret_do_not_keep_out_one_at_their_address() {
    let mut limiter = GuessLimiter::default();
    for second in 0..10 {
        let mut judge = |is_right| limiter.judge(address(1), is_right, SteadyTime(second * 1000));
        assert_eq!([false; 3].map(&mut judge), [Verdict::Wrong; 3]);
        assert_eq!(judge(true), Verdict::Right);
    }
}

#[tokio::test]
async fn address_that_drops_packets_does_not_hide_the_next() {
    // Linux ignores new connections to a listener whose backlog is full.
    let silent = TcpSocket::new_v4().unwrap();
    silent.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    let silent = silent.listen(0).unwrap();
    let silent_address = silent.local_addr().unwrap();
    let _waiting = TcpStream::connect(silent_address).await.unwrap();
    let working = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();

    let addresses = [silent_address, working.local_addr().unwrap()];
    let connecting = connect_to_any(&addresses, Ipv4Addr::UNSPECIFIED.into());
    let socket = timeout(Duration::from_secs(20), connecting).await;
    assert_eq!(socket.unwrap().unwrap().peer_addr().unwrap(), addresses[1]);
}
