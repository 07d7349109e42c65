//! The micro-kernel of AMX: two by two tiles of sums. Stable Rust has no intrinsics for it.

use std::arch::asm;
use std::arch::x86_64::{__cpuid_count, _MM_HINT_T1, _mm_prefetch};

use super::pack::{Block, SIDE};
use super::packed::Corner;

const SPAN: usize = 2 * SIDE;

/// Linux hands out the tile registers on request, since they make every signal frame 8 KB larger.
pub(super) fn request() -> bool {
    const BF16_AND_TILES: u32 = 1 << 22 | 1 << 24;
    #[cfg(target_os = "linux")]
    // SAFETY: `ARCH_REQ_XCOMP_PERM` for `XFEATURE_XTILEDATA` takes no pointer.
    let is_granted = || unsafe { libc::syscall(libc::SYS_arch_prctl, 0x1023, 18) == 0 };
    #[cfg(not(target_os = "linux"))]
    let is_granted = || false;
    __cpuid_count(7, 0).edx & BF16_AND_TILES == BF16_AND_TILES && is_granted()
}

#[repr(C, align(64))]
struct TileConfig {
    palette: u128,
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

/// Gives this thread's eight tiles the shape of a block while it lives.
pub(super) struct Tiles(());

impl Tiles {
    /// # Safety
    /// [`request`] must have succeeded.
    pub unsafe fn configure() -> Self {
        let config = TileConfig {
            palette: 1,
            row_bytes: std::array::from_fn(|tile| if tile < 8 { 64 } else { 0 }),
            rows: std::array::from_fn(|tile| if tile < 8 { SIDE as u8 } else { 0 }),
        };
        // SAFETY: the caller vouches for the instruction.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &config, options(nostack, readonly)) };
        Self(())
    }
}

impl Drop for Tiles {
    fn drop(&mut self) {
        // SAFETY: they have been configured.
        unsafe { asm!("tilerelease", options(nostack, nomem)) };
    }
}

/// As that of `avx512.rs`. Both operands must have room for an even number of panels.
///
/// # Safety
/// The thread must have [`Tiles`], and `c` must be as its type says.
pub(super) unsafe fn multiply(a: &[Block], b: &[Block], depth: usize, c: Corner) {
    for row in (0..c.rows).step_by(SPAN) {
        for column in (0..c.columns).step_by(SPAN) {
            let (a, b) = (
                &a[row / SIDE * depth..][..2 * depth],
                &b[column / SIDE * depth..][..2 * depth],
            );
            let c = c.from(row, column);
            // A tile's loads and stores would wait for each of its lines, so the next one's are asked for now.
            for line in 0..2 * SPAN {
                let ahead = c
                    .from(line / 2, 0)
                    .first
                    .wrapping_add(SPAN + line % 2 * SIDE);
                // SAFETY: a prefetch takes any address.
                unsafe { _mm_prefetch::<_MM_HINT_T1>(ahead.cast()) };
            }
            if c.rows.min(c.columns) >= SPAN {
                // SAFETY: the caller vouches for it.
                unsafe { tile(a, b, c) };
                continue;
            }
            // An edge goes through a whole tile, and so gets the bits that it would have inside one.
            let (mut whole, width) = ([[0f32; SPAN]; SPAN], c.columns.min(SPAN));
            // SAFETY: these rows and columns are those of `c`.
            unsafe {
                for (i, line) in whole
                    .iter_mut()
                    .enumerate()
                    .take(if c.adds { c.rows } else { 0 })
                {
                    line.as_mut_ptr()
                        .copy_from_nonoverlapping(c.from(i, 0).first, width);
                }
                tile(
                    a,
                    b,
                    Corner {
                        first: whole.as_mut_ptr().cast(),
                        stride: SPAN,
                        ..c
                    },
                );
                for (i, line) in whole.iter().enumerate().take(c.rows) {
                    line.as_ptr()
                        .copy_to_nonoverlapping(c.from(i, 0).first, width);
                }
            }
        }
    }
}

/// # Safety
/// As above. `a` and `b` are two panels each, and `c` has 32 rows and columns.
unsafe fn tile(a: &[Block], b: &[Block], c: Corner) {
    let panel_bytes = size_of_val(a) / 2;
    // SAFETY: the caller vouches for all three. The non-temporal hint keeps `b` from evicting `a` from L1.
    unsafe {
        asm!(
            "test {adds}, {adds}",
            "jz 2f",
            "tileloadd tmm0, [{top} + {stride}]",
            "tileloadd tmm1, [{top} + {stride} + 64]",
            "tileloadd tmm2, [{bottom} + {stride}]",
            "tileloadd tmm3, [{bottom} + {stride} + 64]",
            "jmp 3f",
            "2:",
            "tilezero tmm0",
            "tilezero tmm1",
            "tilezero tmm2",
            "tilezero tmm3",
            "3:",
            "tileloadd tmm4, [{a0} + {line}]",
            "tileloaddt1 tmm6, [{b0} + {line}]",
            "tdpbf16ps tmm0, tmm4, tmm6",
            "tileloaddt1 tmm7, [{b1} + {line}]",
            "tdpbf16ps tmm1, tmm4, tmm7",
            "tileloadd tmm5, [{a1} + {line}]",
            "tdpbf16ps tmm2, tmm5, tmm6",
            "tdpbf16ps tmm3, tmm5, tmm7",
            "add {a0}, 1024",
            "add {a1}, 1024",
            "add {b0}, 1024",
            "add {b1}, 1024",
            "sub {left}, 1024",
            "jnz 3b",
            "tilestored [{top} + {stride}], tmm0",
            "tilestored [{top} + {stride} + 64], tmm1",
            "tilestored [{bottom} + {stride}], tmm2",
            "tilestored [{bottom} + {stride} + 64], tmm3",
            adds = in(reg) usize::from(c.adds),
            top = in(reg) c.first,
            bottom = in(reg) c.first.add(SIDE * c.stride),
            stride = in(reg) 4 * c.stride,
            line = in(reg) 64usize,
            a0 = inout(reg) a.as_ptr() => _,
            a1 = inout(reg) a.as_ptr().byte_add(panel_bytes) => _,
            b0 = inout(reg) b.as_ptr() => _,
            b1 = inout(reg) b.as_ptr().byte_add(panel_bytes) => _,
            left = inout(reg) panel_bytes => _,
            options(nostack),
        );
    }
}
