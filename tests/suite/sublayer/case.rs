//! Decoder layers' tensors, and the same layers as sublayers and in single operators.

use std::collections::BTreeMap;

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_fused::sublayer::{GatedMlp, SelfAttention, Sequences, Stack};
use candle_fused::{
    Activation, AttentionOptions, Linear, Lora, PolyNorm, RmsNorm, RmsNormOptions, ops, rotary_emb,
};

use crate::support::{random, values, variable};

const EPS: f64 = 1e-5;

#[derive(Clone, Copy, Debug)]
pub struct Spec {
    pub layers: usize,
    /// Batch, tokens and hidden size.
    pub dims: [usize; 3],
    /// Of queries, of keys, and their size.
    pub heads: [usize; 3],
    pub inner: usize,
    pub biases: &'static [&'static str],
    /// Each with its rank and scale.
    pub adapters: &'static [(&'static str, usize, f64)],
    pub dropout: f32,
    /// Parts of the names that are variables, and of those that are f32 under half precision.
    pub trained: &'static [&'static str],
    pub wide: &'static [&'static str],
    pub activation: Activation,
    pub poly_norm: bool,
    /// Whether there are one `qkv` and one `gate_up` projection.
    pub fused: bool,
    pub qk_norm: bool,
    pub post_norms: bool,
    pub unit_offset: bool,
    /// If not the whole head.
    pub rotary_size: Option<usize>,
    /// Attention's scale and soft cap.
    pub scores: Option<[f64; 2]>,
    pub window: Option<usize>,
    pub padded: bool,
    pub offsets: Option<&'static [u32]>,
    pub checkpointing: bool,
    /// Which random values it has.
    pub draw: usize,
}

pub const LLAMA: Spec = Spec {
    layers: 2,
    dims: [2, 37, 48],
    heads: [4, 2, 16],
    inner: 72,
    biases: &[],
    adapters: &[],
    dropout: 0.0,
    trained: &["x", "."],
    wide: &["lora"],
    activation: Activation::Silu,
    poly_norm: false,
    fused: false,
    qk_norm: false,
    post_norms: false,
    unit_offset: false,
    rotary_size: None,
    scores: None,
    window: None,
    padded: false,
    offsets: None,
    checkpointing: false,
    draw: 0,
};

pub struct Case {
    pub spec: Spec,
    /// `x`, `cos`, `sin`, and the parameters.
    pub tensors: BTreeMap<String, Tensor>,
    pub dy: Tensor,
}

impl Case {
    /// The values are those that `rounded` holds.
    pub fn new(spec: Spec, rounded: DType, dtype: DType, device: &Device) -> Self {
        let ([_, tokens, hidden], [heads, kv_heads, size]) = (spec.dims, spec.heads);
        let mut shapes = vec![("x".to_string(), spec.dims.to_vec())];
        for layer in 0..spec.layers {
            for norm in ["first", "second"] {
                shapes.push((format!("{layer}.{norm}_norm"), vec![hidden]));
            }
            let mut projections = vec![
                ("q", heads * size, hidden),
                ("k", kv_heads * size, hidden),
                ("v", kv_heads * size, hidden),
                ("o", hidden, heads * size),
                ("gate", spec.inner, hidden),
                ("up", spec.inner, hidden),
                ("down", hidden, spec.inner),
            ];
            if spec.fused {
                projections.splice(4..6, [("gate_up", 2 * spec.inner, hidden)]);
                projections.splice(..3, [("qkv", (heads + 2 * kv_heads) * size, hidden)]);
            }
            for (is_there, names, sizes) in [
                (spec.qk_norm, ["query_norm", "key_norm"], [size; 2]),
                (
                    spec.post_norms,
                    ["first_post_norm", "second_post_norm"],
                    [hidden; 2],
                ),
                (spec.poly_norm, ["poly.weight", "poly.bias"], [3, 1]),
            ] {
                let own = names.into_iter().zip(sizes).filter(|_| is_there);
                shapes.extend(own.map(|(name, size)| (format!("{layer}.{name}"), vec![size])));
            }
            for (name, outputs, inputs) in projections {
                let mut add = |part, dims: &[usize]| {
                    shapes.push((format!("{layer}.{name}.{part}"), dims.to_vec()))
                };
                add("weight", &[outputs, inputs]);
                if spec.biases.contains(&name) {
                    add("bias", &[outputs]);
                }
                if let Some((_, rank, _)) = spec.adapters.iter().find(|a| a.0 == name) {
                    add("lora_a", &[*rank, inputs]);
                    add("lora_b", &[outputs, *rank]);
                }
            }
        }
        let is_among = |parts: &[&str], name: &str| parts.iter().any(|part| name.contains(part));
        let place = |name: &str, values: Tensor| {
            let is_wide = is_among(spec.wide, name) && dtype != DType::F64;
            let values = values.to_dtype(rounded).unwrap();
            let stored = values.to_dtype(if is_wide { DType::F32 } else { dtype });
            let stored = stored.unwrap().to_device(device).unwrap();
            match is_among(spec.trained, name) {
                true => (name.to_string(), variable(&stored)),
                false => (name.to_string(), stored),
            }
        };
        let normal = |seed: usize, dims: &[usize]| {
            let seed = (2000 * spec.draw + seed) as u64;
            (random(seed, dims, DType::F32, &Device::Cpu) - 0.25).unwrap()
        };
        let mut tensors = BTreeMap::new();
        for (seed, (name, dims)) in shapes.iter().enumerate() {
            let values = match dims[..] {
                [_, inputs] => normal(seed, dims) / (inputs as f64).sqrt(),
                [_] => normal(seed, dims)
                    .affine(0.3, f64::from(name.ends_with("norm") && !spec.unit_offset)),
                _ => Ok(normal(seed, dims)),
            };
            tensors.extend([place(name, values.unwrap())]);
        }
        let angles = normal(
            1000,
            &[tokens + 3, spec.rotary_size.unwrap_or(size).max(2) / 2],
        );
        tensors.extend([
            place("cos", angles.cos().unwrap()),
            place("sin", angles.sin().unwrap()),
        ]);
        let dy = place("dy", normal(1001, &spec.dims)).1;
        Self { spec, tensors, dy }
    }

    pub fn x(&self) -> &Tensor {
        &self.tensors["x"]
    }

    pub fn linear(&self, layer: usize, name: &str) -> Linear {
        let get = |part| self.tensors.get(&format!("{layer}.{name}.{part}")).cloned();
        let linear = Linear::new(get("weight").unwrap(), get("bias"));
        let Some((_, _, scale)) = self.spec.adapters.iter().find(|a| a.0 == name) else {
            return linear;
        };
        let lora = Lora::new(get("lora_a").unwrap(), get("lora_b").unwrap(), *scale);
        let lora = lora.unwrap().with_dropout(self.spec.dropout);
        linear.with_lora(lora.unwrap()).unwrap()
    }

    pub fn norm(&self, layer: usize, which: &str) -> RmsNorm {
        let options = RmsNormOptions::new(EPS).with_unit_offset(self.spec.unit_offset);
        RmsNorm::new_with(
            self.tensors[&format!("{layer}.{which}_norm")].clone(),
            options,
        )
    }

    fn poly_norm(&self, layer: usize) -> PolyNorm {
        let [weight, bias] =
            ["weight", "bias"].map(|part| self.tensors[&format!("{layer}.poly.{part}")].clone());
        PolyNorm::new(weight, bias, EPS)
    }

    /// Each sample hides every third key, from its own on.
    fn key_mask(&self) -> Option<Tensor> {
        let [batch, tokens, _] = self.spec.dims;
        let kept = (0..batch * tokens).map(|i| u8::from((i / tokens + i % tokens) % 3 != 2));
        let mask = || Tensor::from_vec(kept.collect(), (batch, tokens), self.x().device());
        self.spec.padded.then(mask).map(Result::unwrap)
    }

    fn offsets(&self) -> Option<Tensor> {
        Some(Tensor::new(self.spec.offsets?, self.x().device()).unwrap())
    }

    pub fn sequences(&self) -> Sequences {
        let mut sequences =
            Sequences::new(self.tensors["cos"].clone(), self.tensors["sin"].clone());
        if let Some(mask) = self.key_mask() {
            sequences = sequences.with_key_mask(mask);
        }
        match self.offsets() {
            Some(offsets) => sequences.with_offsets(offsets),
            None => sequences,
        }
    }

    pub fn sublayers(&self, layer: usize) -> (SelfAttention, GatedMlp) {
        let (spec, [heads, kv_heads, _]) = (self.spec, self.spec.heads);
        let (linear, norm) = (
            |name| self.linear(layer, name),
            |which| self.norm(layer, which),
        );
        let (attention, mlp) = match spec.fused {
            true => (
                SelfAttention::new_fused(norm("first"), ["qkv", "o"].map(linear), heads, kv_heads),
                GatedMlp::new_fused(norm("second"), ["gate_up", "down"].map(linear)),
            ),
            false => (
                SelfAttention::new(
                    norm("first"),
                    ["q", "k", "v", "o"].map(linear),
                    heads,
                    kv_heads,
                ),
                GatedMlp::new(norm("second"), ["gate", "up", "down"].map(linear)),
            ),
        };
        let (mut attention, mut mlp) = (
            attention.unwrap(),
            mlp.unwrap().with_activation(spec.activation).unwrap(),
        );
        if let Some(window) = spec.window {
            attention = attention.with_sliding_window(window).unwrap();
        }
        if let Some(size) = spec.rotary_size {
            attention = attention.with_rotary_size(size).unwrap();
        }
        if let Some([scale, cap]) = spec.scores {
            attention = attention
                .with_scale(scale)
                .unwrap()
                .with_soft_cap(cap)
                .unwrap();
        }
        if spec.qk_norm {
            attention = attention.with_qk_norm(norm("query"), norm("key")).unwrap();
        }
        if spec.post_norms {
            attention = attention.with_post_norm(norm("first_post")).unwrap();
            mlp = mlp.with_post_norm(norm("second_post")).unwrap();
        }
        if spec.poly_norm {
            mlp = mlp.with_poly_norm(self.poly_norm(layer)).unwrap();
        }
        (
            attention.with_checkpointing(spec.checkpointing),
            mlp.with_checkpointing(spec.checkpointing),
        )
    }

    pub fn stack(&self) -> Stack {
        let mut stack = Stack::new();
        for (attention, mlp) in (0..self.spec.layers).map(|layer| self.sublayers(layer)) {
            stack.push_attention(attention);
            stack.push_mlp(mlp);
        }
        stack
    }

    pub fn stacked(&self) -> Result<Tensor> {
        self.stack().forward(self.x(), &self.sequences())
    }

    pub fn one_by_one(&self) -> Result<Tensor> {
        (0..self.spec.layers).try_fold(self.x().clone(), |x, layer| {
            let (attention, mlp) = self.sublayers(layer);
            mlp.forward(&attention.forward(&x, &self.sequences())?)
        })
    }

    pub fn in_single_operators(&self) -> Result<Tensor> {
        let ([batch, tokens, _], size) = (self.spec.dims, self.spec.heads[2]);
        let mut options = AttentionOptions::new((size as f64).powf(-0.5) as f32).with_causal(true);
        options.window = self.spec.window.map(|tokens| (tokens - 1, 0));
        options.key_mask = self.key_mask();
        options.offsets = self.offsets().zip(self.offsets());
        if let Some([scale, cap]) = self.spec.scores {
            (options.scale, options.soft_cap) = (scale as f32, Some(cap));
        }
        let (spec, [heads, kv_heads, _]) = (self.spec, self.spec.heads);
        let rope = |x: Tensor| rotary_emb::rope_thd(&x, &self.tensors["cos"], &self.tensors["sin"]);
        let rope = |x: Tensor| match spec.rotary_size {
            None => rope(x),
            Some(0) => Ok(x),
            Some(own) => Tensor::cat(
                &[rope(x.narrow(3, 0, own)?)?, x.narrow(3, own, size - own)?],
                3,
            ),
        };
        (0..spec.layers).try_fold(self.x().clone(), |x, layer| {
            let through = |name, x: &Tensor| self.linear(layer, name).forward(x);
            let normed = |is_there: bool, which, x: Tensor| match is_there {
                true => self.norm(layer, which).forward(&x),
                false => Ok(x),
            };
            let parts = |x: Tensor, whole, names: &[&'static str], widths: &[usize]| {
                let whole = spec.fused.then(|| through(whole, &x)).transpose()?;
                let part = |i: usize| match &whole {
                    Some(whole) => whole.narrow(2, widths[..i].iter().sum(), widths[i]),
                    None => through(names[i], &x),
                };
                (0..names.len()).map(part).collect::<Result<Vec<_>>>()
            };
            let widths = [heads, kv_heads, kv_heads].map(|count| count * size);
            let qkv = parts(
                normed(true, "first", x.clone())?,
                "qkv",
                &["q", "k", "v"],
                &widths,
            )?;
            let split = |i: usize| qkv[i].reshape((batch, tokens, (), size));
            let q = rope(normed(spec.qk_norm, "query", split(0)?)?)?;
            let k = rope(normed(spec.qk_norm, "key", split(1)?)?)?;
            let attended = ops::attention_with(&q, &k, &split(2)?, &options)?;
            let x = (x + normed(
                spec.post_norms,
                "first_post",
                through("o", &attended.flatten_from(2)?)?,
            )?)?;
            let gate_up = parts(
                normed(true, "second", x.clone())?,
                "gate_up",
                &["gate", "up"],
                &[spec.inner; 2],
            )?;
            let gate = match spec.poly_norm {
                true => self.poly_norm(layer).forward(&gate_up[0])?,
                false => spec.activation.forward(&gate_up[0])?,
            };
            x + normed(
                spec.post_norms,
                "second_post",
                through("down", &(gate * &gate_up[1])?)?,
            )?
        })
    }

    pub fn loss(&self, y: &Tensor) -> Tensor {
        (y * &self.dy).unwrap()
    }

    /// The output, and the gradient of each variable.
    pub fn results(&self, y: &Tensor, gradients: &GradStore) -> Results {
        let mut results = BTreeMap::from([("y".to_string(), values(y))]);
        for (name, tensor) in &self.tensors {
            let Some(gradient) = gradients.get(tensor) else {
                assert!(!tensor.track_op(), "{name}");
                continue;
            };
            // candle's `+` stores a gradient even for a frozen term.
            assert!(tensor.track_op() || name == "x", "{name}");
            if tensor.track_op() {
                let described = |t: &Tensor| (t.dims().to_vec(), t.dtype());
                assert_eq!(described(gradient), described(tensor), "{name}");
                results.insert(name.clone(), values(gradient));
            }
        }
        results
    }

    pub fn through_the_engine(&self, y: Result<Tensor>) -> Results {
        let y = y.unwrap();
        self.results(&y, &self.loss(&y).backward().unwrap())
    }
}

pub type Results = BTreeMap<String, Vec<f64>>;

/// In norm, relative to `expected`.
pub fn distance(got: &[f64], expected: &[f64]) -> f64 {
    assert_eq!(got.len(), expected.len());
    let error: f64 = got.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (error / expected.iter().map(|value| value * value).sum::<f64>()).sqrt()
}

pub fn rounding(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 2f64.powi(-8),
        DType::F16 => 2f64.powi(-11),
        DType::F32 => 2f64.powi(-24),
        _ => 1e-13,
    }
}

/// No further from f64 than twice what the single operators are, and one rounding. The errors of a
/// few values differ by more than that by chance, so all such tensors count as one.
#[track_caller]
pub fn assert_as_good(got: &Results, single: &Results, exact: &Results, dtype: DType, what: &str) {
    assert_as_good_over_draws(&[[got, single, exact]], dtype, what);
}

/// The same for the geometric mean over several draws. Errors are heavy-tailed, so their pooled norm
/// would be that of the worst-conditioned draw alone.
#[track_caller]
pub fn assert_as_good_over_draws(draws: &[[&Results; 3]], dtype: DType, what: &str) {
    let [_, _, exact] = draws[0];
    assert!(
        draws.iter().all(|[got, ..]| got.keys().eq(exact.keys())),
        "{what}"
    );
    let is_small = |name: &&String| draws.len() * exact[*name].len() < 16;
    let (small, large): (Vec<_>, Vec<_>) = exact.keys().partition(is_small);
    for names in large.chunks(1).chain([&small[..]]) {
        let share_of_bound = |[got, single, exact]: &[&Results; 3]| {
            let [got, single] = [got, single].map(|results| {
                let errors = names.iter().map(|n| distance(&results[*n], &exact[*n]));
                errors.fold(0.0, f64::hypot)
            });
            // An exact draw must not make up for a wrong one. Unlike `max`, `clamp` keeps a NaN.
            (got / (2.0 * single + rounding(dtype))).clamp(0.25, f64::INFINITY)
        };
        let shares: Vec<f64> = draws.iter().map(share_of_bound).collect();
        assert!(
            shares.iter().product::<f64>() <= 1.0,
            "the errors of {names:?} are {shares:.2?} times their bound; {what}"
        );
    }
}
