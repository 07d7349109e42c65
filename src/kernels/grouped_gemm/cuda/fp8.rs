//! Describes FP8 operands to cuda/grouped_gemm/gemm_fp8.cu, which counts along K in pairs of codes.

use candle_core::{Context, DType, Result};

use super::Launch;
use crate::backend::cuda::{Gpu, Matrices};
use crate::backend::fp8::Fp8Format;
use crate::kernels::fp8::Factor;
use crate::kernels::grouped_gemm::GemmLayout;
use crate::kernels::grouped_gemm::call::GroupedGemm;
use crate::kernels::grouped_gemm::options::Splits;

impl<'a> Launch<'a> {
    /// `call` on these copies of its operands. All groups' weights are one matrix, one above the other.
    pub fn in_fp8(mut call: GroupedGemm<'a>, [a, b]: [Factor<'a>; 2]) -> Result<Self> {
        let gpu = Gpu::of(call.first())?;
        let (a_line, b_line) = (a.codes.dim(1)? / 2, b.codes.dim(1)? / 2);
        // From one group to the next, from one row of the groups to the next, and between lines.
        let strides = match call.layout {
            GemmLayout::Forward => [[0, a_line, a_line], [call.columns * b_line, 0, b_line]],
            GemmLayout::InputGradient => [[0, a_line, a_line], [a_line, 0, b_line]],
            GemmLayout::WeightGradient => {
                let padding =
                    a.of.groups
                        .as_ref()
                        .and_then(|groups| groups.padding.as_ref());
                (call.splits, call.rows) = (
                    Splits::Ends(&padding.context("the rows have no groups")?.ends),
                    a_line,
                );
                [[0, 1, a_line], [0, 1, b_line]]
            }
        };
        let operands = [
            Matrices::of_code_pairs(gpu.address(a.codes)?, strides[0]),
            Matrices::of_code_pairs(gpu.address(b.codes)?, strides[1]),
        ];
        let scales = [gpu.address(&a.of.scale)?, gpu.address(&b.of.scale)?];
        let mut launch = Self::on(gpu, call, operands, call.is_grouped_along_k())?;
        (launch.job.k, launch.job.scales) = (a_line as i32, scales);
        let defers = call.dtype == DType::BF16 && launch.job.can_defer();
        launch.kernel = Some(match (a.of.format, defers) {
            (Fp8Format::E4M3, false) => "grouped_e4m3",
            (Fp8Format::E4M3, true) => "grouped_e4m3_deferred",
            (Fp8Format::E5M2, false) => "grouped_e5m2",
            (Fp8Format::E5M2, true) => "grouped_e5m2_deferred",
        });
        Ok(launch)
    }
}
