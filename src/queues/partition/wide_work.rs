//! Work that reaches too many queues for one turn: a wide fan-out, or the acks that follow one.
//!
//! It waits here in the order of its arrival, and each turn does a slice of it. Nothing else waits
//! for it. Instead a queue takes its own part of each job that is here before it is given any
//! later input. So each queue sees its input in the order in which that arrived.

use std::collections::VecDeque;

use super::Partition;
use super::wide_publish::WidePublish;
use crate::base::{ClientAddress, Now, QueueId};
use crate::message::{Outbox, PublishRun, QueueRequest};
use crate::runtime::disk::Disk;

/// How many queues the jobs reach in one turn. A batch may make as many dirty before any of it
/// is put off.
const SLICE_QUEUES: usize = 512;
/// Work that reaches no more queues than this is never put off, so it never waits behind a job.
const FEW_QUEUES: usize = 64;
/// Each slice of a publish stores its own copy of the messages. So that the copies take no more
/// than the queues' own entries, a slice has at least one queue for this many of their bytes.
const COPIED_BYTES_PER_QUEUE: usize = 256;

/// The partition calls [`begin_turn`](Self::begin_turn) once in each turn, `advance_wide_work` in
/// each flush, and `do_parts_for` before it gives a queue a request or deletes it.
#[derive(Default)]
pub(super) struct WideWork {
    jobs: VecDeque<Job>,
    /// The number of the first of `jobs`. The others have the numbers that follow.
    first_number: u64,
    /// Whether this turn has had its slice.
    has_had_turn: bool,
}

/// One client's work for many queues. It has a *part* for each queue of a publish, or for each
/// request.
struct Job {
    /// The queue of each part, in rising order.
    queues: Vec<QueueId>,
    /// For each part, whether its queue has taken it ahead of the slices.
    is_taken: Vec<bool>,
    /// The first part that no slice has reached.
    next_part: usize,
    /// How many parts from `next_part` on have not been taken.
    left_count: usize,
    /// How many bytes of messages have been copied for parts that were taken so.
    taken_bytes: usize,
    work: Work,
}

enum Work {
    Publish(Box<WidePublish>),
    /// One for each part. Those for one queue are in the order in which they were made.
    Requests(Vec<ListedRequest>),
}

#[derive(Clone, Copy)]
pub(super) struct ListedRequest {
    pub(super) from: ClientAddress,
    pub(super) queue: QueueId,
    pub(super) request: QueueRequest,
}

impl WideWork {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    #[inline]
    pub(super) fn begin_turn(&mut self) {
        self.has_had_turn = false;
    }

    fn push(&mut self, queues: Vec<QueueId>, work: Work) {
        debug_assert!(queues.is_sorted());
        self.jobs.push_back(Job {
            is_taken: vec![false; queues.len()],
            left_count: queues.len(),
            queues,
            next_part: 0,
            taken_bytes: 0,
            work,
        });
    }
}

impl Job {
    fn message_bytes(&self) -> usize {
        match &self.work {
            Work::Publish(publish) => publish.message_bytes(),
            Work::Requests(_) => 0,
        }
    }

    /// Moves on by up to `count` parts, and returns those that are still to be done.
    fn take_slice(&mut self, count: usize) -> Vec<usize> {
        let count = count.max(self.message_bytes() / COPIED_BYTES_PER_QUEUE);
        let start = self.next_part;
        self.next_part = self.queues.len().min(start.saturating_add(count));
        let parts = (start..self.next_part).filter(|&part| !self.is_taken[part]);
        let parts: Vec<usize> = parts.collect();
        self.left_count -= parts.len();
        parts
    }

    /// Takes the parts of one queue that are still to be done.
    fn take_parts_of(&mut self, queue: QueueId) -> Vec<usize> {
        let rest = &self.queues[self.next_part..];
        let mut part = self.next_part + rest.partition_point(|&other| other < queue);
        let mut parts = Vec::new();
        while self.queues.get(part) == Some(&queue) && !self.is_taken[part] {
            self.is_taken[part] = true;
            self.taken_bytes += self.message_bytes();
            parts.push(part);
            part += 1;
        }
        self.left_count -= parts.len();
        parts
    }

    /// Whether the parts that were taken one by one have cost as many copies as all slices may.
    fn has_copied_too_much(&self) -> bool {
        let allowed_bytes = self.queues.len().max(SLICE_QUEUES) * COPIED_BYTES_PER_QUEUE;
        self.taken_bytes > allowed_bytes
    }
}

impl<D: Disk> Partition<D> {
    /// Whether work for `queue_count` more queues is too much for the current batch.
    #[inline(always)]
    pub(super) fn is_too_wide(&self, queue_count: usize) -> bool {
        queue_count > FEW_QUEUES && self.queues.dirty_count() + queue_count > SLICE_QUEUES
    }

    /// Whether the current batch has reached so many queues that further requests may be put off.
    #[inline(always)]
    pub(super) fn is_batch_full(&self) -> bool {
        self.queues.dirty_count() > SLICE_QUEUES
    }

    #[cold]
    pub(super) fn put_off_publish(&mut self, from: ClientAddress, run: PublishRun) {
        let mut queues = run.targets.to_vec();
        queues.sort_unstable();
        let publish = WidePublish::new(from, run);
        self.wide_work
            .push(queues, Work::Publish(Box::new(publish)));
    }

    /// Takes consecutive requests of one client, and puts them off unless they are few.
    #[cold]
    pub(super) fn handle_or_put_off_requests(
        &mut self,
        mut requests: Vec<ListedRequest>,
        now: Now,
        outbox: &mut Outbox,
    ) {
        if !self.is_too_wide(requests.len()) {
            for listed in requests {
                self.do_parts_for(listed.queue, now, outbox);
                self.handle_request(listed, now, outbox);
            }
            return;
        }
        requests.sort_by_key(|listed| listed.queue);
        let queues = requests.iter().map(|listed| listed.queue).collect();
        self.wide_work.push(queues, Work::Requests(requests));
    }

    /// Gives a queue its parts of all jobs. Call it before giving the queue anything that arrived
    /// after them.
    #[inline(always)]
    pub(super) fn do_parts_for(&mut self, queue: QueueId, now: Now, outbox: &mut Outbox) {
        if !self.wide_work.is_empty() {
            self.take_own_parts(queue, now, outbox);
        }
    }

    /// Does the turn's slice of the jobs, unless that has been done.
    #[inline]
    pub(super) fn advance_wide_work(&mut self, now: Now, outbox: &mut Outbox) {
        if self.wide_work.is_empty() || self.wide_work.has_had_turn {
            return;
        }
        self.wide_work.has_had_turn = true;
        let mut done_count = 0;
        while done_count < SLICE_QUEUES && !self.wide_work.is_empty() {
            done_count += self.advance_first_job(SLICE_QUEUES, now, outbox);
        }
    }

    pub(super) fn finish_wide_work(&mut self, now: Now, outbox: &mut Outbox) {
        while !self.wide_work.is_empty() {
            self.advance_first_job(usize::MAX, now, outbox);
        }
    }

    #[inline(never)]
    fn take_own_parts(&mut self, queue: QueueId, now: Now, outbox: &mut Outbox) {
        let first_number = self.wide_work.first_number;
        let end_number = first_number + self.wide_work.jobs.len() as u64;
        // A queue is looked for in each job once, however much input it gets meanwhile.
        let checked_below = self.queues.replace_next_job(queue, end_number);
        let first_unchecked = checked_below.saturating_sub(first_number) as usize;

        let mut jobs = std::mem::take(&mut self.wide_work.jobs);
        let mut jobs_to_finish = 0;
        for (index, job) in jobs.iter_mut().enumerate().skip(first_unchecked) {
            let parts = job.take_parts_of(queue);
            self.do_parts(job, &parts, now, outbox);
            if job.has_copied_too_much() {
                jobs_to_finish = index + 1;
            }
        }
        self.wide_work.jobs = jobs;
        // One long turn is better than a copy of a large message for each of very many queues.
        for _ in 0..jobs_to_finish {
            self.advance_first_job(usize::MAX, now, outbox);
        }
    }

    /// Does about `count` parts of the oldest job, or the rest of it. Returns how many it did, and
    /// at least 1, so that a slice also ends only so many jobs whose parts have all been taken.
    fn advance_first_job(&mut self, count: usize, now: Now, outbox: &mut Outbox) -> usize {
        let mut job = self.wide_work.jobs.pop_front().expect("there is a job");
        let parts = job.take_slice(count);
        self.do_parts(&mut job, &parts, now, outbox);
        if job.left_count > 0 {
            self.wide_work.jobs.push_front(job);
        } else {
            self.wide_work.first_number += 1;
            if let Work::Publish(publish) = job.work {
                self.answer_wide_publish(*publish);
            }
        }
        parts.len().max(1)
    }

    fn do_parts(&mut self, job: &mut Job, parts: &[usize], now: Now, outbox: &mut Outbox) {
        if parts.is_empty() {
            return;
        }
        match &mut job.work {
            Work::Publish(publish) => self.publish_slice(publish, &job.queues, parts, now, outbox),
            Work::Requests(requests) => {
                for &part in parts {
                    self.handle_request(requests[part], now, outbox);
                }
            }
        }
    }
}
