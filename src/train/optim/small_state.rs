//! Moments in bf16 or 8 bits on the CPU. A task widens a few blocks, runs the f32 kernel on them, and rounds
//! them again, so that no tensor exists in f32 as a whole.

use candle_core::{Context, DType, Device, Result, Tensor};
use half::{bf16, f16};

use super::StatePrecision;
use super::cpu::{Formula, NAME, Step, by_both_dtypes, by_dtype};
use super::rounding::{BLOCK, BlockCodes, Noise, level_of, round_randomly};
use super::state::Moment;
use super::step::Update;
use crate::backend::cpu::{Element, convert_slice, on_slice, parallel_consume};
use crate::backend::dtype::compute_dtype;
use crate::backend::in_place::{Writable, update_in_place};
use crate::backend::operands::Operands;

/// The elements of one task, whose f32 copies stay in the cache.
const PIECE: usize = 32 * BLOCK;
/// A top level is stored as the bf16 number that it stands for.
const TOP_SHIFT: u32 = 4;

/// A task's part of a variable's moment number `.0`.
struct Piece<'a>(usize, Stored<'a>);

enum Stored<'a> {
    Half(&'a mut [bf16]),
    Codes(&'a mut [u8], &'a mut [bf16]),
}

impl<'a> Piece<'a> {
    /// All pieces of `moment`, whose tensors are the next of `held`.
    fn all(
        (number, moment): (usize, &Moment),
        held: &mut impl Iterator<Item = Writable<'a>>,
    ) -> Result<std::vec::IntoIter<Self>> {
        let mut next = || held.next().context("a tensor is missing");
        let all: Vec<_> = match moment.tops {
            None => next()?
                .into_slice()?
                .chunks_mut(PIECE)
                .map(Stored::Half)
                .collect(),
            Some(_) => (next()?.into_slice()?.chunks_mut(PIECE))
                .zip(next()?.into_slice()?.chunks_mut(PIECE / BLOCK))
                .map(|(codes, tops)| Stored::Codes(codes, tops))
                .collect(),
        };
        Ok(Vec::from_iter(all.into_iter().map(|stored| Self(number, stored))).into_iter())
    }

    fn widen(&self, to: &mut [f32]) -> Result<()> {
        let (codes, tops) = match &self.1 {
            Stored::Half(values) => return convert_slice(values, to),
            Stored::Codes(codes, tops) => (codes, tops),
        };
        for ((to, codes), top) in to.chunks_mut(BLOCK).zip(codes.chunks(BLOCK)).zip(&**tops) {
            let block = BlockCodes::new(self.0, u32::from(top.to_bits()) >> TOP_SHIFT);
            to.iter_mut()
                .zip(codes)
                .for_each(|(to, &code)| *to = block.value(code));
        }
        Ok(())
    }

    fn narrow(&mut self, from: &mut [f32], words: &[u32]) -> Result<()> {
        let (codes, tops) = match &mut self.1 {
            Stored::Half(values) => return store(from, values, words, 16),
            Stored::Codes(codes, tops) => (codes, tops),
        };
        let blocks = from.chunks(BLOCK).zip(words.chunks(BLOCK));
        for ((from, words), (codes, top)) in blocks.zip(codes.chunks_mut(BLOCK).zip(&mut **tops)) {
            let levels = || {
                from.iter()
                    .zip(words)
                    .map(|(&value, word)| level_of(value, word >> 16))
            };
            let highest = levels().fold(0, u32::max);
            *top = bf16::from_bits((highest << TOP_SHIFT) as u16);
            let block = BlockCodes::new(self.0, highest);
            for ((code, level), &value) in codes.iter_mut().zip(levels()).zip(from) {
                *code = block.code(level, value);
            }
        }
        Ok(())
    }
}

/// Rounds by the 16 bits of each word from `shift` on.
fn store<T: Element>(from: &mut [f32], to: &mut [T], words: &[u32], shift: u32) -> Result<()> {
    for (value, word) in from.iter_mut().zip(words) {
        *value = round_randomly(*value, T::DTYPE, word >> shift & 0xffff);
    }
    convert_slice(from, to)
}

fn words_of(noise: Noise, piece: usize, len: usize) -> Vec<u32> {
    let blocks = (0..len)
        .step_by(BLOCK)
        .map(|first| noise.of_block(piece * PIECE + first));
    blocks.collect::<Vec<_>>().into_flattened()
}

pub(super) fn update<const MOMENTS: usize>(
    update: &Update,
    (factor, noise): (f64, Noise),
    formula: impl Formula<MOMENTS>,
) -> Result<()> {
    let with = (factor as f32, noise, formula);
    by_both_dtypes!(update, update_as::<MOMENTS>(with))
}

fn update_as<T: Element, G: Element, const MOMENTS: usize>(
    update: &Update,
    (factor, noise, formula): (f32, Noise, impl Formula<MOMENTS>),
) -> Result<()> {
    let (operands, moments) = (Operands::default(), &update.state.moments[..MOMENTS]);
    let gradient = operands.flat::<G>(&update.gradient)?;
    let variable = [update.variable].into_iter();
    let tensors = Vec::from_iter(variable.chain(moments.iter().flat_map(Moment::tensors)));
    update_in_place(NAME, &tensors, |held| {
        let mut held = held.into_iter();
        let variable = held
            .next()
            .context("a tensor is missing")?
            .into_slice::<T>()?;
        let moments = moments
            .iter()
            .enumerate()
            .map(|moment| Piece::all(moment, &mut held));
        let mut moments = moments.collect::<Result<Vec<_>>>()?;
        let pieces = gradient
            .chunks(PIECE)
            .zip(variable.chunks_mut(PIECE))
            .enumerate();
        let pieces = pieces.map(|piece| {
            (
                piece,
                Vec::from_iter(moments.iter_mut().filter_map(Iterator::next)),
            )
        });
        parallel_consume(pieces, |((index, (gradient, variable)), mut moments)| {
            let len = gradient.len();
            let (mut values, mut wide) = (vec![0f32; len], [(); MOMENTS].map(|()| vec![0f32; len]));
            convert_slice(variable, &mut values)?;
            moments
                .iter()
                .zip(&mut wide)
                .try_for_each(|(moment, to)| moment.widen(to))?;
            let step = Step {
                gradient,
                variable: &mut values[..],
                moments: wide.each_mut().map(Vec::as_mut_slice),
                master: &mut [],
                factor,
                formula,
            };
            on_slice(step, len)?;
            let words = words_of(noise, index, len);
            moments
                .iter_mut()
                .zip(&mut wide)
                .try_for_each(|(moment, from)| moment.narrow(from, &words))?;
            store(&mut values, variable, &words, 0)
        })
    })
}

/// Adds `weight * gradient` to a `total` in half precision.
pub(super) fn accumulate(
    gradient: &Tensor,
    total: &Tensor,
    weight: f64,
    noise: Noise,
) -> Result<()> {
    fn typed<T: Element>(
        gradient: &Tensor,
        total: Writable,
        weight: f32,
        noise: Noise,
    ) -> Result<()> {
        let (operands, wide) = (Operands::default(), gradient.to_dtype(DType::F32)?);
        let pieces = operands
            .flat::<f32>(&wide)?
            .chunks(PIECE)
            .zip(total.into_slice::<T>()?.chunks_mut(PIECE));
        parallel_consume(pieces.enumerate(), |(index, (terms, total))| {
            let mut sums = vec![0f32; terms.len()];
            convert_slice(total, &mut sums)?;
            sums.iter_mut()
                .zip(terms)
                .for_each(|(sum, term)| *sum += term * weight);
            store(&mut sums, total, &words_of(noise, index, terms.len()), 0)
        })
    }
    update_in_place(NAME, &[total], |mut held| {
        by_dtype!(total, typed(gradient, held.remove(0), weight as f32, noise))
    })
}

impl Moment {
    /// The values of a variable's moment number `number`, in at least f32.
    pub fn widened(&self, number: usize) -> Result<Tensor> {
        if self.tops.is_none() {
            return self.values.to_dtype(compute_dtype(self.values.dtype()));
        }
        let (mut wide, on_host) = (
            vec![0f32; self.values.elem_count()],
            self.to_device(&Device::Cpu)?,
        );
        on_host.for_pieces(number, &mut wide, |_, piece, to| piece.widen(to))?;
        Tensor::from_vec(wide, self.values.shape(), self.values.device())
    }

    /// The inverse of [`Self::widened`].
    pub fn rounded(
        wide: &Tensor,
        number: usize,
        precision: StatePrecision,
        noise: Noise,
    ) -> Result<Self> {
        if precision == StatePrecision::F32 {
            return Ok(Self {
                values: wide.clone(),
                tops: None,
            });
        }
        let moment = Self::zeros(wide, precision, &Device::Cpu)?;
        moment.for_pieces(
            number,
            &mut wide.flatten_all()?.to_vec1()?,
            |index, piece, from| piece.narrow(from, &words_of(noise, index, from.len())),
        )?;
        moment.to_device(wide.device())
    }

    fn for_pieces(
        &self,
        number: usize,
        wide: &mut [f32],
        visit: impl Fn(usize, &mut Piece, &mut [f32]) -> Result<()> + Sync,
    ) -> Result<()> {
        if wide.is_empty() {
            return Ok(());
        }
        update_in_place(NAME, &Vec::from_iter(self.tensors()), |held| {
            let pieces =
                Piece::all((number, self), &mut held.into_iter())?.zip(wide.chunks_mut(PIECE));
            parallel_consume(pieces.enumerate(), |(index, (mut piece, wide))| {
                visit(index, &mut piece, wide)
            })
        })
    }
}
