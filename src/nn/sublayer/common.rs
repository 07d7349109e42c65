//! What both sublayers are: `x + output(kind(inputs(norm(x))))`.

use candle_core::{D, Module, Result, Tensor};
use candle_nn::VarBuilder;

use super::attention::Heads;
use super::sequences::Sequences;
use crate::autograd::mode::detach_under_no_grad;
use crate::backend::check::{Check, check_eps, fail};
use crate::kernels::activation::op::Gate;
use crate::nn::builder::really_contains;
use crate::nn::kv_cache::ConcatKvCache;
use crate::nn::layer_norm::RmsNorm;
use crate::nn::linear::{Linear, linear_b};

#[derive(Clone, Debug)]
pub(super) struct Sublayer {
    pub norm: RmsNorm,
    /// The projections that read the normed input, and last the one that writes the output.
    pub projections: Vec<Linear>,
    pub kind: SublayerKind,
    pub checkpointing: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum SublayerKind {
    Attention(Heads),
    Gate(Gate),
}

impl SublayerKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Attention(_) => "self_attention",
            Self::Gate(_) => "gated_mlp",
        }
    }

    fn projection_names(self) -> &'static [&'static str] {
        match self {
            Self::Attention(_) => &["q_proj", "k_proj", "v_proj", "o_proj"],
            Self::Gate(_) => &["gate_proj", "up_proj", "down_proj"],
        }
    }

    /// The shape of each weight, given the width that the last projection reads.
    fn shapes(self, hidden: usize, inner: usize) -> Vec<[usize; 2]> {
        let widths = match self {
            Self::Attention(heads) => heads.widths(inner).to_vec(),
            Self::Gate(_) => vec![inner; 2],
        };
        let inputs = widths.into_iter().map(|width| [width, hidden]);
        inputs.chain([[hidden, inner]]).collect()
    }

    /// The projections under `vb`. One whose bias would be left behind is an error.
    pub fn load(
        self,
        [hidden, inner]: [usize; 2],
        biases: &[bool],
        vb: &VarBuilder,
    ) -> Result<Vec<Linear>> {
        self.check_sizes(hidden, inner)?;
        let described = self.projection_names().iter().zip(biases);
        let load = |((name, &bias), [outputs, inputs]): ((&&str, &bool), [usize; 2])| {
            if !bias {
                self.refuse(&vb.pp(name), "bias")?;
            }
            linear_b(inputs, outputs, bias, vb.pp(name))
        };
        described
            .zip(self.shapes(hidden, inner))
            .map(load)
            .collect()
    }

    /// Fails if the checkpoint has a tensor that the sublayer would not use.
    pub fn refuse(self, vb: &VarBuilder, name: &str) -> Result<()> {
        if !really_contains(vb, name) {
            return Ok(());
        }
        let got = format!("{}.{name} too", vb.prefix());
        let expected = "have only what the configuration describes";
        fail(self.name(), "the checkpoint", expected, got)
    }

    fn check_sizes(self, hidden: usize, inner: usize) -> Result<()> {
        if hidden == 0 || inner == 0 {
            let got = format!("{hidden} and {inner}");
            return fail(
                self.name(),
                "the outer and inner widths",
                "be at least 1",
                got,
            );
        }
        match self {
            Self::Attention(heads) => heads.check(inner),
            Self::Gate(_) => Ok(()),
        }
    }
}

impl Sublayer {
    pub fn new(norm: RmsNorm, projections: Vec<Linear>, kind: SublayerKind) -> Result<Self> {
        let sublayer = Self {
            norm,
            projections,
            kind,
            checkpointing: false,
        };
        let (name, names) = (kind.name(), kind.projection_names());
        let misfit = |argument: &str, expected: &str, tensor: &Tensor| {
            let expected = format!("have shape {expected}");
            fail(name, argument, expected, format!("{:?}", tensor.dims()))
        };
        let last = sublayer.output().weight();
        let &[hidden, inner] = last.dims() else {
            return misfit(names[names.len() - 1], "[outputs, inputs]", last);
        };
        kind.check_sizes(hidden, inner)?;
        check_eps(name, sublayer.norm.eps())?;
        if sublayer.norm.weight().dims() != [hidden] {
            return misfit("the norm", &format!("[{hidden}]"), sublayer.norm.weight());
        }
        let shapes = kind.shapes(hidden, inner);
        for ((layer, argument), shape) in sublayer.projections.iter().zip(names).zip(shapes) {
            if layer.weight().dims() != shape {
                return misfit(argument, &format!("{shape:?}"), layer.weight());
            }
            if let Some(bias) = layer.bias().filter(|bias| bias.dims() != &shape[..1]) {
                let argument = format!("the bias of {argument}");
                return misfit(&argument, &format!("{:?}", &shape[..1]), bias);
            }
            if layer.lora().is_some_and(|lora| lora.rank() == 0) {
                return fail(name, argument, "have an adapter of rank 1 or more", 0);
            }
        }
        Ok(sublayer)
    }

    /// The sublayer with its adapters as one call applies them.
    pub fn for_call(&self) -> Result<Self> {
        let projections = self.projections.iter().map(Linear::for_call);
        Ok(Self {
            norm: self.norm.clone(),
            projections: projections.collect::<Result<_>>()?,
            ..*self
        })
    }

    pub fn inputs(&self) -> &[Linear] {
        &self.projections[..self.projections.len() - 1]
    }

    pub fn output(&self) -> &Linear {
        &self.projections[self.projections.len() - 1]
    }

    /// The norm's weight, then each projection's parameters.
    pub fn parameters(&self) -> impl Iterator<Item = &Tensor> {
        let rest = (self.projections.iter()).flat_map(|layer| layer.params().tensors());
        std::iter::once(self.norm.weight()).chain(rest)
    }

    pub fn check(&self, x: &Tensor) -> Result<()> {
        let check = Check::new(self.kind.name(), "x", x, 1)?;
        let (hidden, is_attention) = (
            self.norm.weight().elem_count(),
            matches!(self.kind, SublayerKind::Attention(_)),
        );
        if x.dim(D::Minus1)? != hidden || (is_attention && x.rank() != 3) {
            let leading = if is_attention { "batch, tokens" } else { "..." };
            let expected = format!("have shape [{leading}, {hidden}]");
            return check.fail("x", expected, format!("{:?}", x.dims()));
        }
        check.parameter("the norm", Some(self.norm.weight()), &[hidden])?;
        for (layer, name) in self.projections.iter().zip(self.kind.projection_names()) {
            for parameter in layer.params().tensors() {
                check.parameter(name, Some(parameter), parameter.dims())?;
            }
        }
        Ok(())
    }

    /// The reference, in single operators.
    pub fn reference(
        &self,
        x: &Tensor,
        sequences: Option<&Sequences>,
        cache: Option<&mut ConcatKvCache>,
    ) -> Result<Tensor> {
        let normed = self.norm.forward(x)?;
        let project = |i: usize| self.projections[i].forward(&normed);
        let inner = match self.kind {
            SublayerKind::Gate(gate) => gate.apply(&project(0)?, &project(1)?)?,
            SublayerKind::Attention(heads) => {
                let qkv = [project(0)?, project(1)?, project(2)?];
                heads.reference(qkv, Sequences::required(sequences)?, cache)?
            }
        };
        (x + self.output().forward(&inner)?).map(detach_under_no_grad)
    }
}
