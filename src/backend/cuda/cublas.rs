//! Matrix products by cuBLASLt. Unlike candle's cuBLAS handle, it serves any thread and stream.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::ptr;
use std::sync::{LazyLock, Mutex};

use candle_core::cuda::cudarc::cublaslt::result as lt;
use candle_core::cuda::cudarc::cublaslt::result::CublasError;
use candle_core::cuda::cudarc::cublaslt::sys::{
    self, cublasLtMatmulDescAttributes_t as Setting, cublasLtMatmulPreferenceAttributes_t as Wish,
};
use candle_core::cuda::{WrapErr, gemm_reduced_precision_f32};
use candle_core::{DType, Error, Result};

use super::{Address, Buffer, Gpu, PACK_BYTES};
use crate::backend::fp8::Fp8Format;
use crate::backend::lock;

/// The largest workspace that Hopper's kernels may ask for.
pub(crate) const MOST_WORKSPACE: usize = 32 << 20;
/// Sequences of ever new lengths must not fill the memory with plans.
const MOST_PLANS: usize = 4096;

/// Rows of adjacent elements, `stride` apart.
#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    pub data: Address,
    pub stride: usize,
    pub transposed: bool,
}

/// What makes an operand FP8: its format, and the address of the f32 that its codes are multiplied by.
#[derive(Clone, Copy)]
pub(crate) struct Fp8Scale {
    pub format: Fp8Format,
    pub scale: Address,
}

/// `scale * a b + bias`, for operands of the [`Gpu`]'s dtype, summed in f32.
pub(crate) struct Gemm {
    pub a: Matrix,
    pub b: Matrix,
    /// M, N and K, none of which is zero.
    pub shape: [usize; 3],
    pub scale: f32,
    /// The bias has the result's dtype; see [`Gpu::fuses_bias`].
    pub bias: Address,
    /// What it is added to, if anything: the result itself, or a matrix like it. It may be rounded
    /// before that.
    pub addend: Address,
    /// What the addend is multiplied by.
    pub addend_scale: f32,
    /// With these the operands are FP8 codes. Both must run along K, in rows of whole packs.
    pub fp8: Option<[Fp8Scale; 2]>,
}

impl Gemm {
    /// The product alone.
    pub fn new(a: Matrix, b: Matrix, shape: [usize; 3]) -> Self {
        Self {
            a,
            b,
            shape,
            scale: 1.0,
            bias: 0,
            addend: 0,
            addend_scale: 1.0,
            fp8: None,
        }
    }
}

/// How many products there are, and the elements from one to the next in `a`, `b` and the result.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Batch {
    pub count: usize,
    pub strides: [usize; 3],
}

/// Everything that the choice of a kernel depends on. cuBLASLt's heuristic chooses, never
/// autotuning, so that every process gets the same bits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Problem {
    handle: usize,
    shape: [usize; 3],
    /// The row strides of `a`, `b` and the result.
    strides: [usize; 3],
    batch: Option<Batch>,
    alignments: [u32; 3],
    transposed: [bool; 2],
    dtypes: [DType; 2],
    fp8: Option<[Fp8Format; 2]>,
    has_bias: bool,
    allows_tf32: bool,
}

/// A cuBLASLt object, and what frees it.
struct Owned<T>(*mut T, unsafe fn(*mut T) -> Outcome<()>);

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the function is the object's own, and runs once.
        let _ = unsafe { self.1(self.0) };
    }
}

type Outcome<T> = std::result::Result<T, CublasError>;

struct Plan {
    operation: Owned<sys::cublasLtMatmulDescOpaque_t>,
    layouts: [Owned<sys::cublasLtMatrixLayoutOpaque_t>; 3],
    choice: sys::cublasLtMatmulHeuristicResult_t,
}

fn set<T>(operation: sys::cublasLtMatmulDesc_t, setting: Setting, value: T) -> Outcome<()> {
    // SAFETY: the operation is live, and the value is read at once, up to its size.
    unsafe {
        lt::set_matmul_desc_attribute(
            operation,
            setting,
            (&raw const value).cast(),
            size_of::<T>(),
        )
    }
}

fn wish<T>(wishes: sys::cublasLtMatmulPreference_t, which: Wish, value: T) -> Outcome<()> {
    // SAFETY: as in `set`.
    unsafe {
        lt::set_matmul_pref_attribute(wishes, which, (&raw const value).cast(), size_of::<T>())
    }
}

fn describe<T>(
    layout: sys::cublasLtMatrixLayout_t,
    which: sys::cublasLtMatrixLayoutAttribute_t,
    value: T,
) -> Outcome<()> {
    // SAFETY: as in `set`.
    unsafe {
        lt::set_matrix_layout_attribute(layout, which, (&raw const value).cast(), size_of::<T>())
    }
}

/// Tells an operation where this call's bias and scales are.
fn point_at(operation: sys::cublasLtMatmulDesc_t, gemm: &Gemm) -> Outcome<()> {
    if gemm.bias != 0 {
        set(
            operation,
            Setting::CUBLASLT_MATMUL_DESC_BIAS_POINTER,
            gemm.bias,
        )?;
    }
    if let Some([a, b]) = gemm.fp8 {
        set(
            operation,
            Setting::CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
            b.scale,
        )?;
        set(
            operation,
            Setting::CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
            a.scale,
        )?;
    }
    Ok(())
}

fn data_type(dtype: DType, fp8: Option<Fp8Format>) -> sys::cudaDataType {
    use sys::cudaDataType::{CUDA_R_8F_E4M3, CUDA_R_8F_E5M2, CUDA_R_16BF, CUDA_R_16F, CUDA_R_32F};
    match (fp8, dtype) {
        (Some(Fp8Format::E4M3), _) => CUDA_R_8F_E4M3,
        (Some(Fp8Format::E5M2), _) => CUDA_R_8F_E5M2,
        (None, DType::F16) => CUDA_R_16F,
        (None, DType::BF16) => CUDA_R_16BF,
        (None, _) => CUDA_R_32F,
    }
}

impl Plan {
    /// cuBLAS stores columns, so it computes the transpose, `b^T a^T`.
    fn new(problem: &Problem, gemm: &Gemm) -> Outcome<Self> {
        use sys::cublasComputeType_t::{CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32F_FAST_TF32};
        use sys::cudaDataType::CUDA_R_32F;

        let Problem {
            shape: [rows, columns, k],
            strides,
            transposed,
            dtypes,
            ..
        } = *problem;
        let compute = if problem.allows_tf32 {
            CUBLAS_COMPUTE_32F_FAST_TF32
        } else {
            CUBLAS_COMPUTE_32F
        };
        let operation = Owned(
            lt::create_matmul_desc(compute, CUDA_R_32F)?,
            lt::destroy_matmul_desc,
        );
        set(
            operation.0,
            Setting::CUBLASLT_MATMUL_DESC_TRANSA,
            i32::from(transposed[1]),
        )?;
        set(
            operation.0,
            Setting::CUBLASLT_MATMUL_DESC_TRANSB,
            i32::from(transposed[0]),
        )?;
        if problem.has_bias {
            let epilogue = sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS;
            set(
                operation.0,
                Setting::CUBLASLT_MATMUL_DESC_EPILOGUE,
                epilogue,
            )?;
        }
        if problem.fp8.is_some() {
            point_at(operation.0, gemm)?;
        }
        let layout = |kind, height: usize, width: usize, stride: usize, transposed| {
            let (along, across) = if transposed {
                (height, width)
            } else {
                (width, height)
            };
            lt::create_matrix_layout(kind, along as u64, across as u64, stride as i64)
                .map(|layout| Owned(layout, lt::destroy_matrix_layout))
        };
        let operand = |i: usize| data_type(dtypes[0], problem.fp8.map(|formats| formats[i]));
        let layouts = [
            layout(operand(0), rows, k, strides[0], transposed[0])?,
            layout(operand(1), k, columns, strides[1], transposed[1])?,
            layout(data_type(dtypes[1], None), rows, columns, strides[2], false)?,
        ];

        if let Some(Batch { count, strides }) = problem.batch {
            use sys::cublasLtMatrixLayoutAttribute_t::{
                CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
            };
            for (layout, stride) in layouts.iter().zip(strides) {
                describe(layout.0, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, count as i32)?;
                describe(
                    layout.0,
                    CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                    stride as i64,
                )?;
            }
        }

        let wishes = Owned(lt::create_matmul_pref()?, lt::destroy_matmul_pref);
        let [a, b, result] = problem.alignments;
        for (which, value) in [
            (Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, b),
            (Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, a),
            (Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, result),
            (Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, result),
            // The other split-K schemes round their partial sums to the result's dtype.
            (
                Wish::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32,
            ),
        ] {
            wish(wishes.0, which, value)?;
        }
        wish(
            wishes.0,
            Wish::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
            MOST_WORKSPACE,
        )?;
        let ([a, b, result], handle) = (
            layouts.each_ref().map(|layout| layout.0),
            problem.handle as _,
        );
        // SAFETY: all of these are live.
        let choice = unsafe {
            lt::get_matmul_algo_heuristic(handle, operation.0, b, a, result, result, wishes.0)?
        };
        Ok(Self {
            operation,
            layouts,
            choice,
        })
    }
}

/// One for each GPU, which lasts as long as the process.
fn handle(ordinal: usize) -> Outcome<usize> {
    static HANDLES: LazyLock<Mutex<HashMap<usize, usize>>> = LazyLock::new(Mutex::default);
    Ok(match lock(&HANDLES).entry(ordinal) {
        Entry::Occupied(known) => *known.get(),
        Entry::Vacant(place) => *place.insert(lt::create_handle()? as usize),
    })
}

thread_local! {
    /// Each call writes addresses to its plan, so threads cannot share them.
    static PLANS: RefCell<HashMap<Problem, Plan>> = RefCell::default();
}

impl Gpu<'_> {
    /// Whether [`Self::gemm`] may get the bias. cuBLAS reads it in whole packs, and on other rows than
    /// those it rounds a half-precision product before it adds the bias.
    pub fn fuses_bias(
        &self,
        Gemm {
            a,
            b,
            shape,
            bias,
            fp8,
            ..
        }: &Gemm,
    ) -> bool {
        let is_aligned = |address: &Address| address.is_multiple_of(PACK_BYTES as Address);
        let is_in_packs = [a.data, b.data].iter().all(is_aligned)
            && [a.stride, b.stride, shape[1], shape[2]]
                .iter()
                .all(|n| n.is_multiple_of(self.pack()));
        is_aligned(bias)
            && match self.dtype {
                // An FP8 product takes no f32 bias.
                DType::F32 => fp8.is_none(),
                _ => is_in_packs,
            }
    }

    /// Writes the first columns of `result`.
    ///
    /// # Safety
    /// `gemm` must describe live memory, and `result` have its rows.
    pub unsafe fn gemm(&self, gemm: &Gemm, result: &Buffer) -> Result<()> {
        let stride = result.dims()[result.dims().len() - 1];
        // SAFETY: the caller vouches for all of it.
        unsafe { self.gemms(gemm, None, (result.address, stride, result.dtype())) }
    }

    /// One product or a `batch`, into a result with this address, row stride and dtype.
    ///
    /// # Safety
    /// All must describe live memory. A batch's strides must be whole packs.
    pub unsafe fn gemms(
        &self,
        gemm: &Gemm,
        batch: Option<Batch>,
        (result, stride, dtype): (Address, usize, DType),
    ) -> Result<()> {
        let fail = |error: CublasError| {
            let [rows, columns, k] = gemm.shape;
            Error::msg(format!(
                "cuBLAS failed on {rows} x {k} by {k} x {columns}: {:?}",
                error.0
            ))
        };
        let context = self.stream.context();
        context.bind_to_thread().w()?;
        let problem = Problem {
            handle: handle(context.ordinal()).map_err(fail)?,
            shape: gemm.shape,
            strides: [gemm.a.stride, gemm.b.stride, stride],
            batch,
            alignments: [gemm.a.data, gemm.b.data, result | gemm.addend]
                .map(|at| 1 << at.trailing_zeros().min(4)),
            transposed: [gemm.a.transposed, gemm.b.transposed],
            dtypes: [self.dtype, dtype],
            fp8: gemm.fp8.map(|both| both.map(|operand| operand.format)),
            has_bias: gemm.bias != 0,
            allows_tf32: self.dtype == DType::F32
                && gemm.fp8.is_none()
                && gemm_reduced_precision_f32(),
        };
        PLANS.with_borrow_mut(|plans| {
            if plans.len() >= MOST_PLANS {
                plans.clear();
            }
            let plan = match plans.entry(problem) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(place) => place.insert(Plan::new(&problem, gemm).map_err(fail)?),
            };
            point_at(plan.operation.0, gemm).map_err(fail)?;
            let bytes = plan.choice.workspaceSize;
            let workspace = self.buffer_when(bytes > 0, &[bytes], DType::U8)?;
            let ([a, b, layout], kept) = (
                plan.layouts.each_ref().map(|l| l.0),
                if gemm.addend == 0 {
                    0.0
                } else {
                    gemm.addend_scale
                },
            );
            let addend = if gemm.addend == 0 {
                result
            } else {
                gemm.addend
            };
            let pointer = |address: Address| address as *mut c_void;
            // SAFETY: the caller vouches for the operands, and the plan was made for them.
            #[rustfmt::skip]
            let outcome = unsafe {
                lt::matmul(
                    problem.handle as _, plan.operation.0,
                    ptr::from_ref(&gemm.scale).cast(), ptr::from_ref(&kept).cast(),
                    pointer(gemm.b.data), b, pointer(gemm.a.data), a,
                    pointer(addend), layout, pointer(result), layout,
                    &raw const plan.choice.algo, pointer(Buffer::address_of(&workspace)), bytes,
                    self.stream.cu_stream().cast(),
                )
            };
            outcome.map_err(fail)
        })?;
        self.mark_operands()
    }
}
