//! One RoPE's cosines and sines on the device, which grow with the longest sequence so far.

use std::sync::Mutex;

use candle_core::{DType, Device, Result, Tensor};

use super::rope::Rope;
use crate::backend::lock;
use crate::kernels::index_select::index_select;

#[derive(Debug)]
pub(super) struct Tables {
    pub rope: Rope,
    rotary_size: usize,
    dtype: DType,
    device: Device,
    /// For short sequences, and for LongRoPE's long ones.
    made: Mutex<[Option<[Tensor; 2]>; 2]>,
}

impl Tables {
    pub fn new(rope: Rope, rotary_size: usize, dtype: DType, device: &Device) -> Self {
        Self {
            rope,
            rotary_size,
            dtype,
            device: device.clone(),
            made: Mutex::default(),
        }
    }

    /// For one sequence of so many `tokens`.
    pub fn of_sequence(&self, tokens: usize) -> Result<[Tensor; 2]> {
        self.first(tokens, self.rope.is_long(tokens))
    }

    /// For a row of so many `tokens`, in which each sequence between two `offsets` starts at position 0.
    /// Under LongRoPE its own length decides, so that it does not depend on its neighbours.
    pub fn of_packed(&self, tokens: usize, offsets: &[u32]) -> Result<[Tensor; 2]> {
        let lengths = || offsets.windows(2).map(|pair| pair[1] - pair[0]);
        let longest = lengths().max().unwrap_or(0).max(1);
        let mut tables = self.first(longest as usize, false)?;
        if self.rope.is_long(longest as usize) {
            for (short, long) in tables.iter_mut().zip(self.first(longest as usize, true)?) {
                *short = Tensor::cat(&[&*short, &long], 0)?;
            }
        }
        let rows = |length: u32| {
            let start = if self.rope.is_long(length as usize) {
                longest
            } else {
                0
            };
            start..start + length
        };
        let mut places: Vec<u32> = lengths().flat_map(rows).collect();
        places.resize(tokens, 0);
        let places = Tensor::new(places, &self.device)?;
        Ok([
            index_select(&tables[0], &places, 0)?,
            index_select(&tables[1], &places, 0)?,
        ])
    }

    fn first(&self, positions: usize, is_long: bool) -> Result<[Tensor; 2]> {
        const FEWEST: usize = 256;
        let kept = lock(&self.made)[usize::from(is_long)].clone();
        let [cos, sin] = match kept.filter(|[cos, _]| cos.dims()[0] >= positions) {
            Some(tables) => tables,
            None => {
                let tables = self.make(positions.next_power_of_two().max(FEWEST), is_long)?;
                lock(&self.made)[usize::from(is_long)]
                    .insert(tables)
                    .clone()
            }
        };
        Ok([cos.narrow(0, 0, positions)?, sin.narrow(0, 0, positions)?])
    }

    fn make(&self, positions: usize, is_long: bool) -> Result<[Tensor; 2]> {
        let frequencies = self.rope.frequencies(self.rotary_size, is_long);
        let table = |function: fn(f32) -> f32| {
            let angles =
                (0..positions).flat_map(|at| frequencies.iter().map(move |step| at as f32 * step));
            let values = angles.map(|angle| function(angle) * self.rope.attention_factor as f32);
            let shape = (positions, frequencies.len());
            Tensor::from_vec(values.collect(), shape, &Device::Cpu)?
                .to_dtype(self.dtype)?
                .to_device(&self.device)
        };
        Ok([table(f32::cos)?, table(f32::sin)?])
    }
}
