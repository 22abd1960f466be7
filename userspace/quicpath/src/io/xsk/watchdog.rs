//! Notices when zero-copy mode has gone deaf or mute. It is shown the counters once a second, and has
//! no clock or socket of its own.
//!
//! Each verdict needs a sign that an idle link, an overload and a flood do not give.

use std::{collections::VecDeque, fmt, time::Duration};

use crate::{
    host::{drivers::Driver, link::Received},
    packet::counters::Arrivals,
};

pub(super) const INTERVAL: Duration = Duration::from_secs(1);
/// Some drivers read the NIC's counters only every two seconds.
const WINDOW: usize = 6;
/// So many intervals of the window must have a sign, and so many frames must be cut.
const SIGNS: usize = 3;
/// No NIC runs out of buffers at this rate, again and again.
const FEW_FRAMES: u64 = 100;
/// Once a frame with a QUIC Initial has come whole, errors of length are the neighbours' own.
const INITIAL_LEN: u32 = 1200;
/// With this many frames in flight, the senders may have none left to send with.
const MANY_IN_FLIGHT: u64 = 64;

/// The frames that one queue has been given to send, and has given back.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Sent {
    pub(super) transmitted: u64,
    pub(super) completed: u64,
}

impl Sent {
    /// Another worker may have reaped frames whose sender has yet to report them.
    pub(super) fn in_flight(self) -> u64 {
        self.transmitted.saturating_sub(self.completed)
    }
}

#[derive(Debug, Clone, Default)]
pub(super) struct Reading {
    pub(super) has_carrier: bool,
    pub(super) mtu: u32,
    pub(super) nic: Received,
    pub(super) xdp: Arrivals,
    /// With each queue's number.
    pub(super) queues: Vec<(u32, Sent)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Fault {
    CutAt(u32),
    DropsLongFrames,
    Deaf,
    LacksBuffers,
    Mute { queue: u32 },
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CutAt(len) => write!(f, "the NIC cuts packets off after {len} bytes"),
            Self::DropsLongFrames => {
                f.write_str("the NIC refuses packets for their length, and no long one arrives")
            }
            Self::Deaf => f.write_str("the NIC counts packets, and none reaches XDP"),
            Self::LacksBuffers => f.write_str("the NIC lacks buffers although it is nearly idle"),
            Self::Mute { queue } => write!(f, "queue {queue} has stopped sending"),
        }
    }
}

/// For one set of sockets.
pub(super) struct Watchdog {
    driver: Driver,
    /// The latest ones, since the carrier was last off.
    readings: VecDeque<Reading>,
}

impl Watchdog {
    pub(super) fn new(driver: Driver) -> Self {
        Self {
            driver,
            readings: VecDeque::new(),
        }
    }

    pub(super) fn judge(&mut self, reading: Reading) -> Option<Fault> {
        if !reading.has_carrier {
            self.readings.clear();
            return None;
        }
        if let Some(fault) = cut_frames(&reading) {
            return Some(fault);
        }
        self.readings.push_back(reading);
        if self.readings.len() <= WINDOW {
            return None;
        }
        let fault = self.deafness().or_else(|| self.muteness());
        self.readings.pop_front();
        fault
    }

    fn deafness(&self) -> Option<Fault> {
        let (first, last) = (self.readings.front()?, self.readings.back()?);
        let seen = last.xdp.frames.saturating_sub(first.xdp.frames);
        let keeps_rising = |counter: fn(&Received) -> u64| {
            let intervals = self.readings.iter().zip(self.readings.iter().skip(1));
            let rises =
                intervals.filter(|(before, after)| counter(&after.nic) > counter(&before.nic));
            rises.count() >= SIGNS
        };
        // With other drivers, `dropped` includes frames that the NIC was right to discard.
        let drops = self.driver.has_odd_counters && keeps_rising(|nic| nic.dropped);
        if seen == 0 && (drops || keeps_rising(|nic| nic.packets)) {
            Some(Fault::Deaf)
        } else if seen < FEW_FRAMES * WINDOW as u64 && keeps_rising(|nic| nic.missed) {
            Some(Fault::LacksBuffers)
        } else if !self.driver.has_odd_counters
            && last.xdp.longest_whole < INITIAL_LEN
            && keeps_rising(|nic| nic.wrong_length)
        {
            Some(Fault::DropsLongFrames)
        } else {
            None
        }
    }

    fn muteness(&self) -> Option<Fault> {
        let queues = |at: usize| self.readings[at].queues.iter();
        let withheld = u64::from(self.driver.withheld_completions);
        let mut history = queues(0).zip(queues(WINDOW / 2)).zip(queues(WINDOW));
        history.find_map(|((&(queue, before), (_, halfway)), (_, now))| {
            // A driver may lose a few completions, and the queue may be idle from then on.
            let is_in_use =
                halfway.transmitted > before.transmitted || halfway.in_flight() >= MANY_IN_FLIGHT;
            (is_in_use && halfway.in_flight() > withheld && now.completed == before.completed)
                .then_some(Fault::Mute { queue })
        })
    }
}

/// One whole frame that is longer shows that the buffers are not the cause. Only a neighbour on the
/// link could forge cut frames, since no router forwards them.
fn cut_frames(Reading { xdp, mtu, .. }: &Reading) -> Option<Fault> {
    (xdp.cut >= SIGNS as u64 && (xdp.longest_whole..=*mtu).contains(&xdp.cut_at))
        .then_some(Fault::CutAt(xdp.cut_at))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first fault of a minute, in each second of which `change` moves the counters.
    fn verdict(driver: &str, change: impl Fn(u64, &mut Reading)) -> Option<Fault> {
        let mut watchdog = Watchdog::new(Driver::named(driver));
        let mut reading = Reading {
            has_carrier: true,
            mtu: 1500,
            queues: vec![(0, Sent::default()), (5, Sent::default())],
            ..Reading::default()
        };
        let (second, fault) = (0..60).find_map(|second| {
            change(second, &mut reading);
            Some((second, watchdog.judge(reading.clone())?))
        })?;
        assert!(second <= 8, "{fault} only after {second} s");
        Some(fault)
    }

    fn receive(reading: &mut Reading, frames: u64) {
        reading.nic.packets += frames;
        reading.xdp.frames += frames;
    }

    #[test]
    fn a_nic_that_receives_less_than_it_should_is_noticed() {
        let cuts = |_, reading: &mut Reading| {
            receive(reading, 2);
            reading.xdp.cut += 1;
            (reading.xdp.cut_at, reading.xdp.longest_whole) = (1024, 1024);
        };
        assert_eq!(verdict("igb", cuts), Some(Fault::CutAt(1024)));
        let refuses = |_, reading: &mut Reading| {
            receive(reading, 50_000);
            reading.nic.wrong_length += 1;
        };
        assert_eq!(verdict("i40e", refuses), Some(Fault::DropsLongFrames));
        assert_eq!(verdict("ice", refuses), None);
        let counts_slowly = |second: u64, reading: &mut Reading| reading.nic.packets += second % 2;
        assert_eq!(verdict("igb", counts_slowly), Some(Fault::Deaf));
        assert_eq!(
            verdict("ice", |_, reading| reading.nic.dropped += 1),
            Some(Fault::Deaf)
        );
        let one_queue_is_deaf = |_, reading: &mut Reading| {
            receive(reading, 20);
            reading.nic.missed += 5;
        };
        assert_eq!(
            verdict("i40e", one_queue_is_deaf),
            Some(Fault::LacksBuffers)
        );
    }

    #[test]
    fn a_queue_whose_completions_stop_is_noticed_whether_or_not_it_has_frames_left() {
        let mute = Some(Fault::Mute { queue: 5 });
        assert_eq!(
            verdict("ice", |_, reading| reading.queues[1].1.transmitted += 1),
            mute
        );
        assert_eq!(
            verdict("ice", |_, reading| reading.queues[1].1.transmitted = 128),
            mute
        );
    }

    #[test]
    fn an_idle_link_is_no_fault() {
        assert_eq!(verdict("ice", |_, _| {}), None);
        assert_eq!(verdict("i40e", |_, reading| reading.nic.dropped += 1), None);
        let counted_late = |second, reading: &mut Reading| match second {
            10 => reading.xdp.frames += 9,
            11 | 12 => reading.nic.packets += 4,
            _ => {}
        };
        assert_eq!(verdict("igb", counted_late), None);
        // One completion is lost for good, and later frames are caught on their way.
        let sends_rarely = |second: u64, reading: &mut Reading| {
            reading.queues[0].1 = Sent {
                transmitted: 1 + second / 20,
                completed: second.saturating_sub(1) / 20,
            };
        };
        assert_eq!(verdict("igb", sends_rarely), None);
        let no_carrier = |_, reading: &mut Reading| {
            reading.has_carrier = false;
            reading.queues[0].1.transmitted += 100;
        };
        assert_eq!(verdict("igb", no_carrier), None);
    }

    #[test]
    fn an_overload_and_a_flood_of_broken_frames_are_no_fault() {
        let overload = |second: u64, reading: &mut Reading| {
            receive(reading, 2000);
            reading.nic.missed += 1_000_000;
            reading.nic.dropped += 1_000_000;
            reading.queues[0].1 = Sent {
                transmitted: 1024 + second,
                completed: second,
            };
        };
        assert_eq!(verdict("ice", overload), None);
        for cut_at in [1024, 1536] {
            let flood = |_, reading: &mut Reading| {
                receive(reading, 100_000);
                reading.nic.wrong_length += 1000;
                reading.xdp.cut += 1000;
                (reading.xdp.cut_at, reading.xdp.longest_whole) = (cut_at, 1242);
            };
            assert_eq!(verdict("igb", flood), None);
        }
    }
}
