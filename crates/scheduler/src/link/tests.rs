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

    /// A size at which only three rows fit in a frame, so that the tests often need several frames.
    fn size_bound(&self) -> usize {
        FRAME_BYTES / 3
    }
}

#[derive(Debug, Clone)]
enum Step {
    Set(u8),
    Remove(u8),
    Deliver(usize),
    /// Delivers a frame, and leaves a duplicate of it in flight.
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

/// The two ends of a link, and the network between them. End 0 writes rows and end 1 reads them.
struct Pair {
    now: Timestamp,
    ends: [Link<Row, Row>; 2],
    /// The undelivered frames, each with the index of the end that it is for.
    in_flight: Vec<(usize, Frame<Row>)>,
    /// The rows that the writer has set.
    written: BTreeMap<u8, u32>,
    /// The highest value that the reader has seen for each key. Each write uses a higher value than the last.
    seen: BTreeMap<u8, u32>,
}

impl Pair {
    fn new() -> Self {
        let ends = [Link::new(1), Link::new(1)];
        Self {
            now: Timestamp::default(),
            ends,
            in_flight: Vec::new(),
            written: BTreeMap::new(),
            seen: BTreeMap::new(),
        }
    }

    fn advance(&mut self, time: Duration) {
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
                self.written.insert(key, serial);
                self.ends[0].set(Row { key, value: serial });
            }
            Step::Remove(key) => {
                self.written.remove(&key);
                self.ends[0].remove(key);
            }
            Step::Deliver(index) => {
                if let Some(frame) = self.take(index) {
                    self.deliver(frame);
                }
            }
            Step::Repeat(index) => {
                if let Some(frame) = self.take(index) {
                    self.in_flight.push(frame.clone());
                    self.deliver(frame);
                }
            }
            Step::Lose(index) => drop(self.take(index)),
            Step::RestartWriter => {
                self.ends[0] = Link::new(serial.into());
                self.written.iter().for_each(|(&key, &value)| self.ends[0].set(Row { key, value }));
            }
            Step::RestartReader => self.ends[1] = Link::new(serial.into()),
        }
        self.advance(Duration::from_millis(100));
    }
}

proptest! {
    #[test]
    fn a_mirror_never_goes_back_and_catches_up_once_the_network_heals(steps in prop::collection::vec(step(), 0..200)) {
        let mut pair = Pair::new();
        steps.into_iter().zip(2..).for_each(|(step, serial)| pair.play(serial, step));

        for _ in 0..20 {
            pair.ends[0].ping();
            pair.advance(MAX_RESEND_DELAY);
            std::mem::take(&mut pair.in_flight).into_iter().for_each(|frame| pair.deliver(frame));
        }

        let mirrored: BTreeMap<_, _> = pair.ends[1].mirror.rows.values().map(|row| (row.key, row.value)).collect();
        prop_assert_eq!(&mirrored, &pair.written);
        prop_assert_eq!(pair.ends[0].table.rows.len(), pair.written.len(), "acknowledged tombstones are dropped");
        prop_assert_eq!(pair.ends[0].wake_at(), None, "nothing is left to resend");
    }
}
