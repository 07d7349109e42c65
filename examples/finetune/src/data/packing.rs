//! Chooses the records of each batch, so that whole records leave little padding.

use std::collections::VecDeque;

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

/// A batch takes records as they come until room for about this many is left, and then searches.
const RESERVED_RECORDS: usize = 4;
/// How many records beyond a full batch that search may look at.
const LOOK_AHEAD: usize = 64;

/// Yields the indices of each batch's records, epoch after epoch.
#[derive(Clone)]
pub struct Packer {
    lengths: Vec<usize>,
    capacity: usize,
    /// `None` keeps the records' order, even at the cost of padding.
    seed: Option<u64>,
    mean_length: usize,
    /// The current epoch's order.
    order: Vec<usize>,
    /// How many records have entered the queue, and how many will.
    drawn: usize,
    total: usize,
    /// The records that are next. Those that a batch passes over stay in front.
    queue: VecDeque<usize>,
}

impl Packer {
    /// No length may be 0 or above `capacity`. Without `epochs` it never ends.
    pub fn new(
        lengths: Vec<usize>,
        capacity: usize,
        seed: Option<u64>,
        epochs: Option<f64>,
    ) -> Self {
        let count = lengths.len();
        Self {
            mean_length: lengths.iter().sum::<usize>().div_ceil(count.max(1)),
            total: epochs.map_or(usize::MAX, |epochs| {
                ((epochs * count as f64).round() as usize).max(count.min(1))
            }),
            lengths,
            capacity,
            seed,
            order: Vec::new(),
            drawn: 0,
            queue: VecDeque::new(),
        }
    }

    /// The length of the queue's record at `place`, which is drawn if need be.
    fn length_at(&mut self, place: usize) -> Option<usize> {
        let count = self.lengths.len();
        while self.queue.len() <= place && self.drawn < self.total {
            if self.drawn.is_multiple_of(count) {
                self.order = (0..count).collect();
                if let Some(mut rng) = self.seed.map(ChaCha8Rng::seed_from_u64) {
                    rng.set_stream((self.drawn / count) as u64);
                    self.order.shuffle(&mut rng);
                }
            }
            self.queue.push_back(self.order[self.drawn % count]);
            self.drawn += 1;
        }
        Some(self.lengths[*self.queue.get(place)?])
    }

    /// The queue's places of the records that fill `room` best, last first. It solves subset sum over
    /// the shortest stretch of the queue that has an exact fit, which disturbs the order least.
    fn best_fit(&mut self, room: usize) -> Vec<usize> {
        // For each sum of lengths, the place of the record that first reached it.
        let mut reached_by = vec![None; room + 1];
        let (mut seen, mut looks) = (0, LOOK_AHEAD.min(self.lengths.len()));
        let mut place = 0;
        while reached_by[room].is_none()
            && looks > 0
            && let Some(length) = self.length_at(place)
        {
            seen += length;
            for sum in (length..=room.min(seen)).rev() {
                if reached_by[sum].is_none()
                    && (sum == length || reached_by[sum - length].is_some())
                {
                    reached_by[sum] = Some(place);
                }
            }
            looks -= usize::from(seen > room);
            place += 1;
        }
        let mut sum = reached_by.iter().rposition(Option::is_some).unwrap_or(0);
        let mut places = Vec::new();
        while let Some(place) = reached_by[sum] {
            places.push(place);
            sum -= self.lengths[self.queue[place]];
        }
        places
    }
}

impl Iterator for Packer {
    type Item = Vec<usize>;

    fn next(&mut self) -> Option<Vec<usize>> {
        let reserve = self.seed.map_or(0, |_| RESERVED_RECORDS * self.mean_length);
        let (mut batch, mut room) = (Vec::new(), self.capacity);
        // The first is always taken, so that no record waits for ever.
        while let Some(length) = self.length_at(0)
            && (batch.is_empty() || length + reserve <= room)
        {
            room -= length;
            batch.extend(self.queue.pop_front());
        }
        if self.seed.is_some() && room > 0 {
            let places = self.best_fit(room);
            let fitted: Vec<usize> = places
                .into_iter()
                .filter_map(|place| self.queue.remove(place))
                .collect();
            batch.extend(fitted.into_iter().rev());
        }
        (!batch.is_empty()).then_some(batch)
    }
}

#[cfg(test)]
mod tests {
    use rand::Rng;
    use rand_distr::{Distribution, LogNormal};

    use super::*;

    /// Lengths, each with a capacity.
    fn cases() -> Vec<(Vec<usize>, usize)> {
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        let mut skewed = |median: f64, most: usize| -> Vec<usize> {
            let lengths = LogNormal::new(median.ln(), 0.8)
                .unwrap()
                .sample_iter(&mut rng);
            lengths
                .take(3000)
                .map(|length| (length as usize).clamp(1, most))
                .collect()
        };
        let mut cases = vec![
            (skewed(20.0, 256), 1024),
            (skewed(300.0, 1024), 4096),
            (skewed(300.0, 4096), 4096),
        ];
        cases.push(((0..40).map(|_| rng.random_range(140..=254)).collect(), 1024));
        cases.push(((0..500).map(|_| rng.random_range(10..=30)).collect(), 64));
        cases
    }

    #[test]
    fn each_epoch_has_each_record_once() {
        for (lengths, capacity) in cases() {
            for seed in [None, Some(1)] {
                let mut counts = vec![0; lengths.len()];
                for batch in Packer::new(lengths.clone(), capacity, seed, Some(3.0)) {
                    assert!(batch.iter().map(|&i| lengths[i]).sum::<usize>() <= capacity);
                    batch.iter().for_each(|&i| counts[i] += 1);
                }
                assert!(counts.iter().all(|&count| count == 3));
            }
        }
    }

    #[test]
    fn under_three_percent_is_padding() {
        for (lengths, capacity) in cases() {
            let batches = Packer::new(lengths.clone(), capacity, Some(1), None).take(500);
            let tokens: usize = batches.flatten().map(|i| lengths[i]).sum();
            assert!(
                tokens * 100 > 97 * 500 * capacity,
                "{tokens} of 500 x {capacity}"
            );
        }
    }

    #[test]
    fn records_stay_near_their_shuffled_place() {
        for (lengths, capacity) in cases() {
            let packed = Packer::new(lengths.clone(), capacity, Some(1), None).flatten();
            let mut counts = vec![0; lengths.len()];
            packed.take(20 * lengths.len()).for_each(|i| counts[i] += 1);
            assert!(counts.iter().all(|count| (19..=21).contains(count)));
        }
    }

    #[test]
    fn without_a_seed_the_order_is_kept() {
        let batches: Vec<_> = Packer::new(vec![3, 4, 2, 1], 6, None, Some(1.5)).collect();
        assert_eq!(batches, [vec![0], vec![1, 2], vec![3, 0], vec![1]]);
    }

    #[test]
    fn data_that_fits_one_batch_is_in_each_once() {
        let lengths: Vec<usize> = (1..200).map(|i| 1 + i % 7).collect();
        for mut batch in Packer::new(lengths.clone(), lengths.iter().sum(), Some(0), None).take(5) {
            batch.sort();
            assert!(batch.into_iter().eq(0..lengths.len()));
        }
    }
}
