//! Modules that run under a checkpoint.

use std::fmt;
use std::sync::Arc;

use candle_core::{Module, ModuleT, Result, Tensor};

use super::checkpoint;

macro_rules! wrapper {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        pub struct $name<M>(Arc<M>);

        impl<M> $name<M> {
            /// Wraps `module`.
            pub fn new(module: M) -> Self {
                Self(Arc::new(module))
            }

            /// The module itself, such as for inference.
            pub fn inner(&self) -> &M {
                &self.0
            }
        }

        impl<M> Clone for $name<M> {
            fn clone(&self) -> Self {
                Self(Arc::clone(&self.0))
            }
        }

        impl<M: fmt::Debug> fmt::Debug for $name<M> {
            fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.debug_tuple(stringify!($name)).field(&self.0).finish()
            }
        }
    };
}

wrapper! {
    /// A [`Module`] that runs under [`checkpoint`].
    ///
    /// ```
    /// # use candle_core::{Device, Var};
    /// # use candle_fused::{Activation, Checkpointed, Module};
    /// let x = Var::new(&[-1f32, 2.], &Device::Cpu)?;
    /// let y = Checkpointed::new(Activation::Relu).forward(&x)?;
    /// assert_eq!(y.backward()?.get(&x).unwrap().to_vec1::<f32>()?, [0., 1.]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    Checkpointed
}

wrapper! {
    /// A [`ModuleT`] that runs under [`checkpoint`].
    ///
    /// ```
    /// # use candle_core::{Device, Var};
    /// # use candle_fused::{CheckpointedT, Dropout, ModuleT};
    /// let x = Var::new(&[-1f32, 2.], &Device::Cpu)?;
    /// let y = CheckpointedT::new(Dropout::new(0.5)).forward_t(&x, false)?;
    /// assert_eq!(y.backward()?.get(&x).unwrap().to_vec1::<f32>()?, [1., 1.]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    CheckpointedT
}

impl<M: Module + Send + Sync + 'static> Module for Checkpointed<M> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let module = Arc::clone(&self.0);
        checkpoint(x, move |x| module.forward(x))
    }
}

impl<M: ModuleT + Send + Sync + 'static> ModuleT for CheckpointedT<M> {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        let module = Arc::clone(&self.0);
        checkpoint(x, move |x| module.forward_t(x, train))
    }
}
