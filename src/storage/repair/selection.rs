//! Decides which of a log's files hold segments that it needs, when their starts and seals may be
//! damaged. Any other file is a spare, whatever is in it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use super::{DamagedSegment, Fault};
use crate::storage::format::Corruption;
use crate::storage::format::index_records::Change;
use crate::storage::format::segment::{self, STARTED_NAME, Slot, Start};

/// The segments that a log needs, and what is wrong with them.
#[derive(Default)]
pub(super) struct Selection {
    /// Oldest first.
    pub(super) segments: Vec<NeededSegment>,
    pub(super) faults: Vec<Fault>,
    /// Whether messages or acks are lost without a trace.
    pub(super) has_gap: bool,
}

pub(super) struct NeededSegment {
    /// 0 if it is unknown.
    pub(super) number: u64,
    pub(super) path: PathBuf,
    pub(super) contents: DamagedSegment,
}

type Files = BTreeMap<Slot, DamagedSegment>;

/// The file with the highest-numbered start that can be read.
struct Newest {
    slot: Slot,
    start: Start,
}

/// What the starts say about how each segment should end.
struct Expectations {
    /// The number of the newest readable start, or 0 if there is none.
    newest_number: u64,
    /// Whether that segment has no commits.
    is_newest_empty: bool,
    /// Where each segment's commits end according to its successor's start, by number.
    commits_ends: HashMap<u64, usize>,
}

impl Selection {
    /// A log of which nothing is left.
    pub(super) fn lost(log: &Path, corruption: Corruption) -> Self {
        let mut selection = Self::default();
        selection.add_loss(log.to_owned(), corruption);
        selection
    }

    /// Follows the newest start that can be read, and then whatever came after it.
    pub(super) fn new(log: &Path, mut files: Files) -> Self {
        let mut selection = Self::default();
        let newest = find_newest(&files);
        let newest = newest.as_ref();
        let mut successors = Vec::new();
        if must_have_successor(log, &files, newest) {
            successors = find_successors(&files, newest);
            if successors.is_empty() {
                let corruption = Corruption::at(0, "the newest segment is missing");
                selection.add_loss(log.to_owned(), corruption);
            }
        }

        let expectations = Expectations::new(&files, newest);
        for slot in needed_slots(&files, newest, &successors) {
            let path = log.join(segment::file_name(slot));
            let Some(contents) = files.remove(&slot) else {
                selection.add_loss(path, Corruption::MISSING_FILE);
                continue;
            };
            let mut number = contents.number();
            if number.is_none() && successors.contains(&slot) {
                number = Some(expectations.newest_number + 1);
            }
            selection.add_segment(number, path, contents, &expectations);
        }
        selection.segments.sort_by_key(|segment| segment.number);
        selection
    }

    fn add_segment(
        &mut self,
        number: Option<u64>,
        path: PathBuf,
        contents: DamagedSegment,
        expectations: &Expectations,
    ) {
        let known_end = number.and_then(|number| expectations.commits_ends.get(&number));
        let has_all_commits = contents.seal.is_some() || known_end == Some(&contents.commits_end);
        let may_be_unsealed =
            number.is_some_and(|number| expectations.may_be_unsealed(number, has_all_commits));

        let may_lack_commits = !has_all_commits && !may_be_unsealed;
        // Without its number, a segment cannot be matched with its tombstones.
        if contents.has_gap || may_lack_commits || number.is_none() {
            self.has_gap = true;
        }
        for &corruption in &contents.damage {
            self.faults.push(Fault::new(path.clone(), corruption));
        }
        if let Some(corruption) = contents.index_damage
            && !may_be_unsealed
        {
            self.faults.push(Fault::new(path.clone(), corruption));
        }
        self.segments.push(NeededSegment {
            number: number.unwrap_or(0),
            path,
            contents,
        });
    }

    fn add_loss(&mut self, path: PathBuf, corruption: Corruption) {
        self.faults.push(Fault::new(path, corruption));
        self.has_gap = true;
    }
}

impl Expectations {
    fn new(files: &Files, newest: Option<&Newest>) -> Self {
        let starts = files.values().filter_map(|file| file.start.as_ref());
        Self {
            newest_number: newest.map_or(0, |newest| newest.start.number),
            is_newest_empty: newest.is_some_and(|newest| !files[&newest.slot].has_commits),
            commits_ends: starts
                .map(|start| (start.number.wrapping_sub(1), start.previous_end))
                .collect(),
        }
    }

    /// The head has no seal. A crash may also leave the segment before an empty head without one,
    /// and the next start of the broker seals it.
    fn may_be_unsealed(&self, number: u64, has_all_commits: bool) -> bool {
        if number >= self.newest_number {
            return true;
        }
        number + 1 == self.newest_number && self.is_newest_empty && has_all_commits
    }
}

fn find_newest(files: &Files) -> Option<Newest> {
    files
        .iter()
        .filter_map(|(&slot, file)| {
            Some(Newest {
                slot,
                start: file.start.clone()?,
            })
        })
        .max_by_key(|newest| newest.start.number)
}

/// Whether the log has had a later segment than the one with the newest readable start.
fn must_have_successor(log: &Path, files: &Files, newest: Option<&Newest>) -> bool {
    match newest {
        Some(newest) => files[&newest.slot].seal.is_some(),
        None => log.join(STARTED_NAME).exists() || files.keys().any(|&slot| slot > 0),
    }
}

/// The files that may have come after the newest readable start.
fn find_successors(files: &Files, newest: Option<&Newest>) -> Vec<Slot> {
    let older = slots_in_use(newest);
    let mut successors = Vec::new();
    for (&slot, file) in files {
        let is_successor = match file.number() {
            Some(number) => newest.is_none_or(|newest| number > newest.start.number),
            None => file.has_frames && !older.contains(&slot),
        };
        if is_successor {
            successors.push(slot);
        }
    }
    successors
}

fn needed_slots(files: &Files, newest: Option<&Newest>, successors: &[Slot]) -> BTreeSet<Slot> {
    let newest_slot = newest.map(|newest| newest.slot);
    let mut needed = slots_in_use(newest);
    needed.extend(newest_slot);
    for slot in newest_slot.iter().chain(successors) {
        for change in &files[slot].changes {
            if let Change::Retired { slot } = change {
                needed.remove(slot);
            }
        }
    }
    // These come last, because a successor may have reused a retired slot.
    needed.extend(successors);
    needed
}

/// The slots of the segments that were needed when the newest began.
fn slots_in_use(newest: Option<&Newest>) -> BTreeSet<Slot> {
    match newest {
        Some(newest) => newest.start.slots_in_use().collect(),
        None => BTreeSet::new(),
    }
}
