//! A kernel's result before it is a tensor, while it can still become a node of the graph.

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::cpu_backend::CpuDevice;
use candle_core::op::BackpropOp;
use candle_core::{DType, Device, Layout, Result, Shape, Storage, Tensor, WithDType};

use super::dtype::compute_dtype;

/// Contiguous storage that nothing else refers to.
pub(crate) struct Output {
    pub(super) storage: Storage,
    pub(super) shape: Shape,
}

impl Output {
    pub fn zeros(dims: &[usize], dtype: DType, device: &Device) -> Result<Self> {
        let shape = Shape::from(dims);
        let storage = match device {
            Device::Cpu => Storage::Cpu(CpuDevice.zeros_impl(&shape, dtype)?),
            Device::Cuda(device) => Storage::Cuda(device.zeros_impl(&shape, dtype)?),
            Device::Metal(device) => Storage::Metal(device.zeros_impl(&shape, dtype)?),
        };
        Ok(Self { storage, shape })
    }

    pub fn from_vec<T: WithDType>(values: Vec<T>, dims: &[usize]) -> Self {
        let shape = Shape::from(dims);
        assert_eq!(values.len(), shape.elem_count());
        Self {
            storage: Storage::Cpu(T::to_cpu_storage_owned(values)),
            shape,
        }
    }

    pub fn zeros_like(tensor: &Tensor) -> Result<Self> {
        Self::zeros(tensor.dims(), tensor.dtype(), tensor.device())
    }

    /// The output of a norm on an empty `x`, and its statistics if it `saves` them.
    pub fn of_empty(x: &Tensor, saves: bool, stats_dims: &[usize]) -> Result<(Self, Option<Self>)> {
        let stats = || Self::zeros(stats_dims, compute_dtype(x.dtype()), x.device());
        Ok((Self::zeros_like(x)?, saves.then(stats).transpose()?))
    }

    pub fn copy_of(tensor: &Tensor) -> Result<Self> {
        fn copy<D: BackendDevice>(
            from: &D::Storage,
            layout: &Layout,
            device: &D,
        ) -> Result<D::Storage> {
            // SAFETY: the copy writes every element.
            let mut to = unsafe { device.alloc_uninit(layout.shape(), from.dtype())? };
            from.copy_strided_src(&mut to, 0, layout)?;
            Ok(to)
        }
        if tensor.elem_count() == 0 {
            return Self::zeros_like(tensor);
        }
        let (storage, layout) = tensor.storage_and_layout();
        Ok(Self {
            storage: match &*storage {
                Storage::Cpu(from) => Storage::Cpu(copy(from, layout, &CpuDevice)?),
                Storage::Cuda(from) => Storage::Cuda(copy(from, layout, from.device())?),
                Storage::Metal(from) => Storage::Metal(copy(from, layout, from.device())?),
            },
            shape: tensor.shape().clone(),
        })
    }

    /// Writes `part`, which has its dtype and device, from element `start` on.
    pub fn write(&mut self, start: usize, part: &Tensor) -> Result<()> {
        assert!(start + part.elem_count() <= self.shape.elem_count());
        let (storage, layout) = part.storage_and_layout();
        match (&*storage, &mut self.storage) {
            (Storage::Cpu(from), Storage::Cpu(to)) => from.copy_strided_src(to, start, layout),
            (Storage::Cuda(from), Storage::Cuda(to)) => from.copy_strided_src(to, start, layout),
            _ => candle_core::bail!("a part is on another device than its whole"),
        }
    }

    #[cfg(feature = "cuda")]
    pub fn dtype(&self) -> DType {
        self.storage.dtype()
    }

    pub fn into_parts(self) -> (Storage, Shape) {
        (self.storage, self.shape)
    }

    pub fn into_variable(self) -> Tensor {
        Tensor::from_storage(self.storage, self.shape, BackpropOp::none(), true)
    }

    /// An untracked tensor.
    pub fn into_tensor(self) -> Tensor {
        Tensor::from_storage(self.storage, self.shape, BackpropOp::none(), false)
    }
}
