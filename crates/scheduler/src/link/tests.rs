use proptest::prelude::*;

use super::*;

#[derive(Debug, Clone, PartialEq)]
struct Row {
    key: u8,
    value: u32,
}

impl Entry for Row {
    type Key = u8;

    fn key(&self) -> u8 {
        self.key
    }

    /// Three to a frame, so that paging is always in play.
    fn size_bound(&self) -> usize {
        FRAME_BYTES / 3
    }
}

#[derive(Debug, Clone)]
enum Step {
    Set(u8),
    Remove(u8),
    Deliver(usize),
    /// Delivers a frame and keeps it for later too.
    Repeat(usize),
    Lose(usize),
    RestartWriter,
    RestartReader,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        4 => (0..8u8).prop_map(Step::Set),
        2 => (0..8u8).prop_map(Step::Remove),
        8 => any::<usize>().prop_map(Step::Deliver),
        3 => any::<usize>().prop_map(Step::Repeat),
        2 => any::<usize>().prop_map(Step::Lose),
        1 => Just(Step::RestartWriter),
        1 => Just(Step::RestartReader),
    ]
}

struct Pair {
    now: Timestamp,
    ends: [Link<Row, Row>; 2],
    in_flight: Vec<(usize, Frame<Row>)>,
    truth: BTreeMap<u8, u32>,
    /// The highest value that the reader has seen for each key. Values only rise.
    seen: BTreeMap<u8, u32>,
}

impl Pair {
    fn new() -> Self {
        let ends = [Link::new(1), Link::new(1)];
        Self {
            now: Timestamp::default(),
            ends,
            in_flight: Vec::new(),
            truth: BTreeMap::new(),
            seen: BTreeMap::new(),
        }
    }

    fn pass(&mut self, time: Duration) {
        self.now = self.now + time;
        for from in 0..2 {
            self.in_flight.extend(self.ends[from].flush(self.now).map(|frame| (1 - from, frame)));
        }
    }

    fn deliver(&mut self, (to, frame): (usize, Frame<Row>)) {
        for row in self.ends[to].receive(self.now, frame).into_iter().filter_map(|change| change.new) {
            let before = self.seen.insert(row.key, row.value).unwrap_or(0);
            assert!(before <= row.value, "row {} went back from {before} to {}", row.key, row.value);
        }
    }

    fn take(&mut self, index: usize) -> Option<(usize, Frame<Row>)> {
        (!self.in_flight.is_empty()).then(|| self.in_flight.remove(index % self.in_flight.len()))
    }

    fn play(&mut self, serial: u32, step: Step) {
        match step {
            Step::Set(key) => {
                self.truth.insert(key, serial);
                self.ends[0].set(Row { key, value: serial });
            }
            Step::Remove(key) => {
                self.truth.remove(&key);
                self.ends[0].remove(key);
            }
            Step::Deliver(index) => self.take(index).into_iter().for_each(|frame| self.deliver(frame)),
            Step::Repeat(index) => self.take(index).into_iter().for_each(|frame| {
                self.in_flight.push(frame.clone());
                self.deliver(frame);
            }),
            Step::Lose(index) => drop(self.take(index)),
            Step::RestartWriter => {
                self.ends[0] = Link::new(serial.into());
                self.truth.iter().for_each(|(&key, &value)| self.ends[0].set(Row { key, value }));
            }
            Step::RestartReader => self.ends[1] = Link::new(serial.into()),
        }
        self.pass(Duration::from_millis(100));
    }
}

proptest! {
    #[test]
    fn a_mirror_never_goes_back_and_catches_up_once_the_network_heals(steps in prop::collection::vec(step(), 0..200)) {
        let mut pair = Pair::new();
        steps.into_iter().zip(2..).for_each(|(step, serial)| pair.play(serial, step));

        for _ in 0..20 {
            pair.ends[0].ping();
            pair.pass(LAST_RESEND);
            std::mem::take(&mut pair.in_flight).into_iter().for_each(|frame| pair.deliver(frame));
        }

        let mirrored: BTreeMap<_, _> = pair.ends[1].mirror.rows.values().map(|row| (row.key, row.value)).collect();
        prop_assert_eq!(&mirrored, &pair.truth);
        prop_assert_eq!(pair.ends[0].table.rows.len(), pair.truth.len(), "removals are forgotten");
        prop_assert_eq!(pair.ends[0].wake_at(), None, "a settled link is quiet");
    }
}
