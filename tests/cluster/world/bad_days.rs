//! Runs in which a group loses its majority, a replica loses its memory, or the links are slow.

use super::{IDLE, World};
use crate::clients::Pace;
use crate::fake_disk::FakeDisk;

const BUSY: Pace = Pace {
    publishing: 0.2,
    settling: 0.05,
};
const FILLING: Pace = Pace {
    publishing: 0.2,
    settling: 0.0,
};

impl World {
    pub fn lose_a_node_during_a_change(&mut self) {
        self.choose_two_or_more_members();
        self.come_to_rest();
        self.pace = BUSY;
        self.run_for(300);
        if self.random.bool() {
            // One replica falls behind, so that the others commit without it.
            let ways = (
                self.leader().unwrap(),
                self.random.usize(..self.nodes.len()),
            );
            self.network.cut(ways, self.now);
        }
        self.network.mischief = self.random.f64() * 0.2;
        self.choose_two_or_more_members();
        let pause_ms = self.random.u64(..1500);
        self.run_for(pause_ms);
        let any = self.random.usize(..self.nodes.len());
        let place = self.leader().filter(|_| self.random.bool()).unwrap_or(any);
        self.wipe(place);
        self.heal();
        // The recovery must survive crashes too.
        for _ in 0..self.random.usize(..4) {
            let pause_ms = self.random.u64(..2500);
            self.run_for(pause_ms);
            let place = self.random.usize(..self.nodes.len());
            self.stop(place);
            self.start(place);
        }
        self.heal_and_audit();
    }

    pub fn refound_from_an_isolated_leader(&mut self) {
        self.confirm_more(10);
        self.come_to_rest();
        let leader = self.leader().unwrap();
        let committed_count = self.backlogs()[leader].len();
        self.isolate(leader);
        self.pace = FILLING;
        self.run_for(600);
        self.pace = IDLE;
        (0..self.nodes.len()).for_each(|place| self.stop(place));

        self.def.placement.refound(1, self.nodes[leader].id);
        self.start(leader);
        self.run_until("the founder serves alone", |world| {
            world.leader() == Some(leader)
        });
        assert!(self.backlogs()[leader].len() > committed_count);
        self.heal_and_audit();
    }

    pub fn restore_a_founder_from_an_old_copy(&mut self) {
        self.come_to_rest();
        self.def.placement.refound(1, self.nodes[0].id);
        self.run_for(2000);
        self.confirm_more(10);
        self.come_to_rest();

        self.stop(0);
        self.nodes[0].disk = FakeDisk::new(self.random.u64(..));
        self.isolate(0);
        self.start(0);
        self.run_for(3000);
        assert_ne!(self.leader(), Some(0));
        self.heal_and_audit();
    }

    pub fn lose_two_of_three(&mut self) {
        self.confirm_more(10);
        self.come_to_rest();
        self.wipe(0);
        self.wipe(1);
        self.heal();
        self.run_for(8000);
        assert_eq!(self.def.placement.generation(), Default::default());
        let meters = &self.nodes[2].process.as_ref().unwrap().def.meters;
        assert_eq!(meters.is_leaderless.get(), 1);

        self.def.placement.refound(1, self.nodes[2].id);
        self.heal_and_audit();
    }

    pub fn restore_a_follower_from_an_old_copy(&mut self) {
        self.come_to_rest();
        let leader = self.leader().unwrap();
        let (restored, behind) = ((leader + 1) % 3, (leader + 2) % 3);
        self.stop(behind);
        self.confirm_more(10);
        self.come_to_rest();

        // The copy is from before the first entry. The leader's heartbeats reach it, and no entries do.
        self.stop(restored);
        self.nodes[restored].disk = FakeDisk::new(self.random.u64(..));
        self.network.loses_bulk_of = Some(leader);
        self.start(restored);
        self.run_for(2000);
        self.stop(leader);
        self.stop(restored);
        self.start(restored);
        self.start(behind);
        self.run_for(6000);
        assert_eq!(self.leader(), None);
        self.heal_and_audit();
    }

    pub fn lose_the_leaders_entries(&mut self) {
        self.come_to_rest();
        self.network.loses_bulk_of = self.leader();
        self.confirm_more(10);
        self.heal_and_audit();
    }

    /// The links come back while the leader has entries that no follower has, and take long over those.
    pub fn delay_entries(&mut self) {
        self.come_to_rest();
        let leader = self.leader().unwrap();
        self.network.loses_bulk_of = Some(leader);
        self.pace = Pace {
            publishing: 1.0,
            settling: 0.0,
        };
        self.run_for(300);
        self.pace = IDLE;
        let proposed_bytes = std::mem::take(&mut self.network.entry_bytes);
        self.network.loses_bulk_of = None;
        self.network.bulk_latency_ms = 1000;
        for follower in [(leader + 1) % 3, (leader + 2) % 3] {
            self.network
                .reset((leader, follower), self.now, &mut self.random);
        }
        self.run_until("a publish is confirmed", |world| {
            world.audit.confirmed_count > 0
        });
        let sent_bytes = self.network.entry_bytes;
        assert!(
            sent_bytes <= 2 * (8 << 10) + 2 * proposed_bytes,
            "{sent_bytes} bytes were sent for {proposed_bytes}"
        );
    }

    pub fn fail_over_on_long_links(&mut self) {
        self.come_to_rest();
        self.network.latency_ms = 450;
        self.stop(self.leader().unwrap());
        self.confirm_more(1);
    }

    fn confirm_more(&mut self, count: u64) {
        let goal = self.audit.confirmed_count + count;
        self.pace = FILLING;
        self.run_until("publishes are confirmed", |world| {
            world.audit.confirmed_count >= goal
        });
    }

    fn choose_two_or_more_members(&mut self) {
        let mut members: Vec<_> = self.nodes.iter().map(|node| node.id).collect();
        self.random.shuffle(&mut members);
        members.truncate(self.random.usize(2..=3));
        self.set_members(members);
    }
}
