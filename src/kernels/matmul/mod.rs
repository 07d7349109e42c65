//! Dense GEMMs and their bias gradient, which Linear and its relatives are made of.

mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
mod in_place;
pub(crate) mod tile;
#[cfg(all(patched, feature = "cuda"))]
pub(crate) mod unaligned;

use candle_core::{DType, Result, Tensor};

use crate::autograd::dispatch::has_kernel;
use crate::backend::dtype::compute_dtype;
use crate::backend::output::Output;
use crate::backend::rows::{RowLayout, RowShape};

/// A tensor as a matrix, whose rows are its last axis; or that matrix transposed.
#[derive(Clone)]
pub(crate) struct Operand {
    tensor: Tensor,
    /// The stride between rows, whose elements are adjacent.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    stride: usize,
    transposed: bool,
}

impl Operand {
    /// Copies `tensor` only if it has another dtype, or no stride describes it.
    pub fn new(tensor: &Tensor, dtype: DType) -> Result<Self> {
        let tensor = tensor.detach();
        let RowShape { rows, width } = RowShape::of(&tensor, 1);
        let whole = |tensor| Self {
            tensor,
            stride: width,
            transposed: false,
        };
        if rows * width == 0 {
            return Ok(whole(Tensor::zeros(
                tensor.shape(),
                dtype,
                tensor.device(),
            )?));
        }
        if tensor.dtype() != dtype {
            return Ok(whole(tensor.to_dtype(dtype)?));
        }
        match RowLayout::of(tensor.layout(), 1) {
            Some(_) if rows == 1 => Ok(whole(tensor)),
            Some(RowLayout {
                strides: [stride, ..],
                sizes: [1, 1],
                ..
            }) if stride >= width => Ok(Self {
                stride,
                ..whole(tensor)
            }),
            _ if matches!(*tensor.stride(), [1, across] if across >= rows) => {
                Ok(Self::new(&tensor.t()?, dtype)?.t())
            }
            _ => Ok(whole(tensor.force_contiguous()?)),
        }
    }

    #[must_use]
    pub fn t(&self) -> Self {
        Self {
            transposed: !self.transposed,
            ..self.clone()
        }
    }

    /// The tensor as it is stored, without any transpose.
    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    #[cfg(feature = "cuda")]
    pub fn is_transposed(&self) -> bool {
        self.transposed
    }

    /// The rows and the columns.
    fn shape(&self) -> [usize; 2] {
        let RowShape { rows, width } = RowShape::of(&self.tensor, 1);
        if self.transposed {
            [width, rows]
        } else {
            [rows, width]
        }
    }

    fn to_matrix(&self) -> Result<Tensor> {
        let RowShape { rows, width } = RowShape::of(&self.tensor, 1);
        let matrix = self.tensor.reshape((rows, width))?;
        if self.transposed {
            matrix.t()
        } else {
            Ok(matrix)
        }
    }

    pub fn times<'a>(&self, b: &Self) -> Product<'a> {
        Product {
            a: self.clone(),
            b: b.clone(),
            scale: 1.0,
            bias: None,
        }
    }
}

/// `scale * a b + bias`, summed in f32 and rounded once.
pub(crate) struct Product<'a> {
    a: Operand,
    b: Operand,
    scale: f64,
    bias: Option<&'a Tensor>,
}

/// Where a GEMM writes its result.
pub(crate) enum Dest {
    /// A new tensor whose last axis has the columns. On a GPU that may be longer, and the rest
    /// stays unwritten.
    New(Vec<usize>, DType),
    /// The result is accumulated into this tensor, in place.
    Accumulate(Output),
    /// The result is added to this residual, which has its dtype and is left as it is.
    AddResidual(Tensor),
}

impl Dest {
    /// A new tensor for the gradient of `tensor`.
    pub fn like(tensor: &Tensor) -> Self {
        Self::New(tensor.dims().to_vec(), tensor.dtype())
    }

    #[cfg(feature = "cuda")]
    pub fn dtype(&self) -> DType {
        match self {
            Self::New(_, dtype) => *dtype,
            Self::Accumulate(output) => output.dtype(),
            Self::AddResidual(residual) => residual.dtype(),
        }
    }
}

/// Whether the crate was built with a BLAS library for the CPU, which only candle's matmul reaches.
const HAS_BLAS: bool = cfg!(any(feature = "mkl", feature = "accelerate"));

impl<'a> Product<'a> {
    #[must_use]
    pub fn scaled(self, scale: f64) -> Self {
        Self { scale, ..self }
    }

    /// `bias` must have the result's dtype.
    #[must_use]
    pub fn plus(self, bias: Option<&'a Tensor>) -> Self {
        Self { bias, ..self }
    }

    /// M, N and K.
    fn shape(&self) -> [usize; 3] {
        let ([rows, k], [_, columns]) = (self.a.shape(), self.b.shape());
        [rows, columns, k]
    }

    /// The result has the operands' dtype, or f32.
    pub fn run(self, dest: Dest) -> Result<Output> {
        let first = &self.a.tensor;
        let on_blas = HAS_BLAS && first.device().is_cpu() && first.dtype() == DType::F32;
        if self.shape().contains(&0) || !has_kernel(first) || on_blas {
            return self.reference(dest);
        }
        #[cfg(feature = "cuda")]
        if first.device().is_cuda() {
            return cuda::multiply(&self, dest);
        }
        cpu::multiply(&self, dest)
    }

    fn reference(self, dest: Dest) -> Result<Output> {
        let start = match dest {
            Dest::New(dims, dtype) => Output::zeros(&dims, dtype, self.a.tensor.device())?,
            Dest::Accumulate(output) => output,
            Dest::AddResidual(addend) => Output::copy_of(&addend)?,
        };
        let [rows, columns, k] = self.shape();
        if rows * columns == 0 || (k == 0 && self.bias.is_none()) {
            return Ok(start);
        }
        let mut sum = start.into_tensor();
        if k > 0 {
            let product = self.a.to_matrix()?.matmul(&self.b.to_matrix()?)?;
            sum = (product.to_dtype(sum.dtype())?.reshape(sum.shape())? * self.scale)?.add(&sum)?;
        }
        if let Some(bias) = self.bias {
            sum = sum.broadcast_add(&bias.detach())?;
        }
        Output::copy_of(&sum)
    }
}

/// The sum of the rows of `dy`, in the shape and dtype of `bias`.
pub(crate) fn bias_gradient(dy: &Operand, bias: &Tensor) -> Result<Output> {
    let tensor = &dy.tensor;
    if tensor.elem_count() == 0 {
        return Output::zeros_like(bias);
    }
    if !has_kernel(tensor) {
        let wide = dy.to_matrix()?.to_dtype(compute_dtype(tensor.dtype()))?;
        return Output::copy_of(&wide.sum(0)?.to_dtype(bias.dtype())?);
    }
    if dy.transposed {
        return bias_gradient(
            &Operand::new(&dy.to_matrix()?.contiguous()?, tensor.dtype())?,
            bias,
        );
    }
    #[cfg(feature = "cuda")]
    if tensor.device().is_cuda() {
        return cuda::bias_gradient(dy, bias);
    }
    cpu::bias_gradient(dy, bias)
}
