//! Whatever block of a log goes bad, a check tells the truth about it, and a salvage keeps all that
//! the check promised.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use lepus::base::{LogId, QueueId, Seq};
use lepus::message::DeliveryState;
use lepus::storage::DataDir;
use lepus::storage::repair::Repair;

use crate::client::{body, publish, read, sync};
use crate::real_disk::{damage_body, directory, small_options, with_open_log};

const COUNT: u64 = 200;
const BYTES: usize = 3000;

fn is_acked(seq: u64) -> bool {
    seq % 10 == 3
}

/// Three segments of messages, of which some are acked and the last has been requeued.
fn filled() -> (tempfile::TempDir, PathBuf) {
    let temp = directory();
    let log = DataDir::open(temp.path(), 1).unwrap().log_path(LogId(0));
    with_open_log(&log, small_options(), async |store, _| {
        for seq in 0..COUNT {
            publish(store, 1, seq, BYTES, true).await;
        }
        sync(store).await;
        for seq in (0..COUNT).filter(|&seq| is_acked(seq)) {
            store.remove(QueueId(1), Seq(seq));
        }
        store.save_delivery_state(
            QueueId(1),
            Seq(COUNT - 1),
            DeliveryState {
                count: 7,
                ..DeliveryState::default()
            },
        );
    })
    .unwrap();
    (temp, log)
}

fn check(data_dir: &Path) -> Repair {
    Repair::check(data_dir, &|_, _| {}).unwrap()
}

fn survivors(log: &Path) -> BTreeSet<u64> {
    let mut seqs = BTreeSet::new();
    with_open_log(log, small_options(), async |store, recovered| {
        for (seq, _) in recovered.values().flat_map(|queue| queue.messages.iter()) {
            assert!(read(store, 1, seq.0).await == body(seq.0, BYTES));
            seqs.insert(seq.0);
        }
    })
    .unwrap();
    seqs
}

#[test]
fn one_bad_body_costs_one_message_and_its_file_is_kept() {
    let (temp, log) = filled();
    assert!(check(temp.path()).faults().is_empty());
    let (path, offset) = damage_body(&log, &body(17, BYTES));
    let damaged = fs::read(&path).unwrap();

    let repair = check(temp.path());
    assert!(
        repair
            .faults()
            .iter()
            .map(|fault| (&fault.path, fault.offset))
            .eq([(&path, offset)])
    );
    assert!(
        repair
            .message_counts()
            .values()
            .map(|counts| (counts.whole, counts.lost))
            .eq([(179, 1)])
    );
    assert!(!repair.has_gap(LogId(0)));
    let kept = repair.apply(&[], 0, &|_, _| {}).unwrap();
    assert!(fs::read(kept.join("log-0").join(path.file_name().unwrap())).unwrap() == damaged);
    assert!(
        survivors(&log)
            .into_iter()
            .eq((0..COUNT).filter(|&seq| seq != 17 && !is_acked(seq)))
    );
    with_open_log(&log, small_options(), async |_, recovered| {
        let delivery_state = recovered[&QueueId(1)].delivery_states.get(Seq(COUNT - 1));
        assert_eq!(delivery_state.unwrap().count, 7);
    })
    .unwrap();
}

#[test]
fn every_loss_of_a_block_or_a_file_is_reported() {
    let (temp, log) = filled();
    let paths = log.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let files: Vec<_> = paths.map(|path| (fs::read(&path).unwrap(), path)).collect();
    let expected: BTreeSet<_> = (0..COUNT).filter(|&seq| !is_acked(seq)).collect();
    for (bytes, path) in files
        .iter()
        .filter(|(bytes, _)| bytes.iter().any(|&byte| byte != 0))
    {
        let is_used = |block: &usize| bytes[block * 4096..][..4096].iter().any(|&byte| byte != 0);
        let used: Vec<_> = (0..bytes.len() / 4096).filter(is_used).collect();
        let first_and_last = used.iter().take(3).chain(used.iter().rev().take(4));
        // `None` stands for the loss of the whole file.
        for block in first_and_last.map(Some).chain([None]) {
            fs::remove_dir_all(&log).unwrap();
            fs::create_dir(&log).unwrap();
            for (bytes, path) in &files {
                fs::write(path, bytes).unwrap();
            }
            match block {
                Some(block) => {
                    let mut damaged = bytes.clone();
                    damaged[block * 4096..][..4096].fill(7);
                    fs::write(path, damaged).unwrap();
                }
                None => fs::remove_file(path).unwrap(),
            }

            let repair = check(temp.path());
            let counts = repair.message_counts().into_values().next().unwrap();
            repair.apply(&[], 0, &|_, _| {}).unwrap();
            let found = survivors(&log);
            assert_eq!(found.len() as u64, counts.whole, "{path:?} {block:?}");
            let is_exact =
                found.is_subset(&expected) && counts.whole + counts.lost == expected.len() as u64;
            assert!(is_exact || repair.has_gap(LogId(0)), "{path:?} {block:?}");
            assert!(
                block.is_none() || expected.difference(&found).count() <= 25,
                "a block costs at most its commit"
            );
            drop(repair);
            assert!(check(temp.path()).faults().is_empty());
        }
    }
}

#[test]
fn lost_boot_file_is_replaced_by_one_of_a_later_epoch() {
    let (temp, _) = filled();
    let epoch = DataDir::open(temp.path(), 1).unwrap().epoch();
    fs::remove_file(temp.path().join("boot")).unwrap();
    assert!(DataDir::open(temp.path(), 1).is_err());
    check(temp.path()).apply(&[], 0, &|_, _| {}).unwrap();
    assert!(DataDir::open(temp.path(), 1).unwrap().epoch() > epoch);
}
