//! The counter-based random numbers behind dropout.

pub(crate) mod tape;

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Mutex, MutexGuard};

use super::lock;

/// Names one stream of random numbers, which is the same on every device.
///
/// Word `i` of the stream is word `i % 4` of Philox4x32-10, with `seed` as its key, and `i / 4` and
/// `stream` as the low and high halves of its counter.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{ops, RandomKey};
/// let x = Tensor::ones(64, DType::F32, &Device::Cpu)?;
/// let draw = |key| ops::dropout_with_key(&x, 0.5, key)?.to_vec1::<f32>();
/// assert_eq!(draw(RandomKey::new(7, 0))?, draw(RandomKey::new(7, 0))?);
/// assert_ne!(draw(RandomKey::new(7, 0))?, draw(RandomKey::new(7, 1))?);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct RandomKey {
    /// As given to [`set_seed`].
    pub seed: u64,
    /// Which of the seed's streams.
    pub stream: u64,
}

/// Seeds dropout and new LoRA adapters, for every device and thread. The calls after it take the
/// seed's streams in turn, from 0. Without it, each process has a seed of its own. The ranks of a
/// [`World`](crate::World) draw different numbers from one seed.
///
/// It does not reach `Tensor::rand` or the initial values of other variables, which are candle's.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{forward, RandomKey};
/// candle_fused::set_seed(7);
/// let (_, key) = forward::dropout(&Tensor::ones(4, DType::F32, &Device::Cpu)?, 0.5)?;
/// assert_eq!(key, RandomKey::new(7, 0));
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn set_seed(seed: u64) {
    RandomKey::new(seed, 0).make_next();
}

static RANK: AtomicU64 = AtomicU64::new(0);

/// The rank stays out of the saved state, which so serves any number of ranks.
pub(crate) fn set_rank(rank: usize) {
    RANK.store(rank as u64, Relaxed);
}

fn next_key() -> MutexGuard<'static, RandomKey> {
    static NEXT: LazyLock<Mutex<RandomKey>> =
        LazyLock::new(|| Mutex::new(RandomKey::new(RandomState::new().hash_one(0), 0)));
    lock(&NEXT)
}

pub(crate) const ROUNDS: usize = 10;
/// How many counters go through the rounds side by side, which lets the compiler vectorise them.
const BATCH: usize = 32;
pub(crate) const BATCH_WORDS: usize = 4 * BATCH;

impl RandomKey {
    /// A key that is independent of [`set_seed`].
    pub const fn new(seed: u64, stream: u64) -> Self {
        Self { seed, stream }
    }

    /// Takes the next stream of the process's seed, or under a checkpoint the one that it took before.
    pub(crate) fn draw() -> Self {
        tape::next_key(|| {
            let mut next = next_key();
            let key = *next;
            next.stream = key.stream.wrapping_add(1);
            // No run comes near 2^48 streams.
            Self::new(key.seed, key.stream ^ RANK.load(Relaxed) << 48)
        })
    }

    /// The process's whole random state.
    pub(crate) fn next() -> Self {
        *next_key()
    }

    pub(crate) fn make_next(self) {
        *next_key() = self;
    }

    #[inline(always)]
    pub(crate) fn round_keys(self) -> [[u32; 2]; ROUNDS] {
        let [low, high] = halves(self.seed);
        let bumped =
            |half: u32, step: u32, round: usize| half.wrapping_add(step.wrapping_mul(round as u32));
        std::array::from_fn(|round| {
            [
                bumped(low, 0x9E37_79B9, round),
                bumped(high, 0xBB67_AE85, round),
            ]
        })
    }

    /// The words from `4 * first_counter` on. cuda/common/philox.cuh has the same for the GPU.
    #[inline(always)]
    pub(crate) fn words(self, first_counter: u64) -> [u32; BATCH_WORDS] {
        // Each word is kept in 64 bits, whose low half is what vector multipliers read.
        const LOW: u64 = u32::MAX as u64;
        let (mut a, mut b) = ([0; BATCH], [0; BATCH]);
        for i in 0..BATCH {
            a[i] = first_counter + i as u64;
            b[i] = a[i] >> 32;
        }
        let (mut c, mut d) = ([self.stream; BATCH], [self.stream >> 32; BATCH]);
        for [low_key, high_key] in self.round_keys() {
            for i in 0..BATCH {
                let (first, second) = ((a[i] & LOW) * 0xD251_1F53, (c[i] & LOW) * 0xCD9E_8D57);
                (a[i], b[i]) = ((second >> 32) ^ b[i] ^ u64::from(low_key), second);
                (c[i], d[i]) = ((first >> 32) ^ d[i] ^ u64::from(high_key), first);
            }
        }
        let mut words = [0; BATCH_WORDS];
        for (i, words) in words.as_chunks_mut().0.iter_mut().enumerate() {
            *words = [a[i] as u32, b[i] as u32, c[i] as u32, d[i] as u32];
        }
        words
    }
}

#[inline(always)]
fn halves(value: u64) -> [u32; 2] {
    [value as u32, (value >> 32) as u32]
}
