//! One step's sum of the gradients over all ranks, a bucket at a time.
//!
//! Every rank sends every bucket, in one order, with zeros for gradients that it lacks. A bucket leaves during
//! the backward pass once each of its variables has had as many terms as in earlier passes. Whatever comes
//! after that is sent in a second round, so a wrong prediction costs time alone.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use candle_core::{DType, Result, Tensor, TensorId};

use super::Shards;
use crate::autograd::early_grads::Listener;
use crate::backend::collectives::InFlight;
use crate::backend::in_place::storage_address;
use crate::train::optim::rounding::Noise;
use crate::train::optim::step::{self, Term};
use crate::train::world::World;

/// The backward pass waits for older buckets, whose memory is then freed.
const MOST_IN_FLIGHT: usize = 4;

/// How many terms a variable's gradient is expected to have.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Forecast {
    #[default]
    Unknown,
    Terms(usize),
    /// Some come from candle's own engine, which shows them only at the end.
    Hidden,
}

pub(super) struct Entry {
    pub variable: Tensor,
    pub shards: Shards,
    pub sum_dtype: DType,
    pub forecast: Forecast,
    /// What this rank has accumulated, until it is sent.
    pub sum: Option<Tensor>,
}

#[derive(Clone, Default)]
struct Progress {
    terms: usize,
    /// The last batch's gradient, as far as it is known.
    gradient: Option<Tensor>,
    has_gradient: bool,
    reduced: Option<Tensor>,
}

pub(super) struct Reduction {
    /// It goes first, since it writes the other fields' tensors.
    in_flight: VecDeque<InFlight>,
    world: World,
    entries: Vec<Entry>,
    progress: Vec<Progress>,
    places: HashMap<TensorId, usize>,
    /// Those that have not been sent. The last always waits for the step.
    buckets: VecDeque<Range<usize>>,
    /// Of the last batch.
    weight: f64,
    noise: Noise,
}

fn is_same(a: &Tensor, b: &Tensor) -> bool {
    storage_address(a) == storage_address(b) && a.layout() == b.layout()
}

impl Reduction {
    pub fn new(
        world: &World,
        entries: Vec<Entry>,
        buckets: &[Range<usize>],
        weight: f64,
        noise: Noise,
    ) -> Self {
        let progress = |entry: &Entry| Progress {
            has_gradient: entry.sum.is_some(),
            ..Progress::default()
        };
        Self {
            in_flight: VecDeque::new(),
            world: world.clone(),
            progress: entries.iter().map(progress).collect(),
            places: entries
                .iter()
                .map(|entry| entry.variable.id())
                .zip(0..)
                .collect(),
            entries,
            buckets: buckets.iter().cloned().collect(),
            weight,
            noise,
        }
    }

    /// Adds the bucket's gradients to their sums, in one launch.
    fn pack(&mut self, bucket: Range<usize>) -> Result<()> {
        let pairs = self.entries[bucket.clone()]
            .iter_mut()
            .zip(&self.progress[bucket.clone()]);
        let terms = pairs.filter_map(|(entry, progress)| {
            Some(Term {
                gradient: progress.gradient.clone()?,
                sum: &mut entry.sum,
                sum_dtype: entry.sum_dtype,
            })
        });
        step::accumulate(&mut Vec::from_iter(terms), self.weight, self.noise)?;
        for Entry {
            variable,
            sum,
            sum_dtype,
            ..
        } in &mut self.entries[bucket]
        {
            if sum.is_none() {
                *sum = Some(Tensor::zeros(
                    variable.shape(),
                    *sum_dtype,
                    variable.device(),
                )?);
            }
        }
        Ok(())
    }

    /// Sends the next bucket, which has been packed.
    fn send(&mut self) -> Result<()> {
        let mut transfers = Vec::new();
        for i in self.buckets[0].clone() {
            let entry = &mut self.entries[i];
            let reduce = |sum| entry.shards.reduce(&sum, &mut transfers);
            self.progress[i].reduced = entry.sum.take().map_or(Ok(None), reduce)?;
        }
        self.in_flight.push_back(self.world.start(transfers)?);
        self.buckets.pop_front();
        Ok(())
    }

    fn send_while(&mut self, is_ready: impl Fn(&Entry, &Progress) -> bool) -> Result<()> {
        while self.buckets.len() > 1
            && self.buckets[0]
                .clone()
                .all(|i| is_ready(&self.entries[i], &self.progress[i]))
        {
            self.in_flight
                .drain(..(self.in_flight.len() + 1).saturating_sub(MOST_IN_FLIGHT));
            self.pack(self.buckets[0].clone())?;
            self.send()?;
        }
        Ok(())
    }

    /// Takes the last batch's `gradients`, and sends all buckets but the last. It returns what the earlier
    /// ones have missed.
    pub fn end_pass(&mut self, gradients: Vec<Option<Tensor>>) -> Result<Vec<Option<Tensor>>> {
        let mut missed = vec![None; gradients.len()];
        for (i, gradient) in gradients.into_iter().enumerate() {
            let (forecast, progress) = (&mut self.entries[i].forecast, &mut self.progress[i]);
            let early = std::mem::replace(&mut progress.gradient, gradient);
            let is_right = match (&early, &progress.gradient) {
                (Some(early), Some(gradient)) => is_same(early, gradient),
                (early, gradient) => early.is_none() == gradient.is_none(),
            };
            progress.has_gradient |= progress.gradient.is_some();
            *forecast = match *forecast {
                Forecast::Terms(terms) if is_right || progress.terms < terms => *forecast,
                Forecast::Terms(terms) if progress.terms == terms => Forecast::Hidden,
                Forecast::Unknown if progress.terms == 0 && !is_right => Forecast::Hidden,
                Forecast::Hidden => Forecast::Hidden,
                _ => Forecast::Terms(progress.terms),
            };
            if i < self.buckets[0].start && !is_right {
                let wide = |gradient: &Option<Tensor>| match gradient {
                    Some(gradient) => gradient.to_dtype(DType::F32),
                    None => Tensor::zeros((), DType::F32, self.world.device()),
                };
                missed[i] = Some(wide(&progress.gradient)?.broadcast_sub(&wide(&early)?)?);
            }
        }
        self.send_while(|_, _| true)?;
        self.pack(self.buckets[0].clone())?;
        self.progress
            .iter_mut()
            .for_each(|progress| progress.gradient = None);
        Ok(missed)
    }

    /// After a pass that has failed, catches up with the other ranks, so that they can be told.
    pub fn send_blanks(&mut self) -> Result<()> {
        self.in_flight.clear();
        self.progress.fill(Progress::default());
        self.send_while(|_, _| true)
    }

    pub fn forecasts(&self) -> Vec<Forecast> {
        self.entries.iter().map(|entry| entry.forecast).collect()
    }

    /// Whether this rank has contributed to entry `i`.
    pub fn has_gradient(&self, i: usize) -> bool {
        self.progress[i].has_gradient
    }

    /// Sends the last bucket, and returns this rank's part of each sum.
    pub fn finish(mut self) -> Result<Vec<Option<Tensor>>> {
        self.send()?;
        Ok(self
            .progress
            .iter_mut()
            .map(|progress| progress.reduced.take())
            .collect())
    }
}

impl Listener for Reduction {
    fn is_last_term(&mut self, variable: TensorId) -> bool {
        self.places.get(&variable).is_some_and(|&i| {
            let progress = &mut self.progress[i];
            progress.terms += 1;
            // A preview may have brought it already.
            self.entries[i].forecast == Forecast::Terms(progress.terms)
                && progress.gradient.is_none()
        })
    }

    fn expects_one_term(&self, variable: TensorId) -> bool {
        self.places.get(&variable).is_some_and(|&i| {
            let Progress {
                terms, gradient, ..
            } = &self.progress[i];
            self.entries[i].forecast == Forecast::Terms(1) && *terms == 0 && gradient.is_none()
        })
    }

    fn take(&mut self, variable: TensorId, gradient: Tensor) -> Result<()> {
        self.progress[self.places[&variable]].gradient = Some(gradient.detach());
        self.send_while(|entry, progress| {
            progress.gradient.is_some() || entry.forecast == Forecast::Terms(0)
        })
    }
}
