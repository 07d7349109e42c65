//! Runs attention on one set of tensors, and holds it to the reference.

use candle_core::{DType, Device, Tensor};
use candle_fused::{AttentionOptions, backward, forward, ops};

use super::reference::{Expected, Given, Sum};
use crate::harness::{ROUNDINGS, arithmetic, subnormal_step, unit_roundoff};
use crate::sampling::is_left_out;
use crate::support::{random, values, variable};

#[derive(Clone, Debug)]
pub struct Spec {
    pub batch: usize,
    pub queries: usize,
    pub keys: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub size: usize,
    pub value_size: usize,
    pub scale: f32,
    pub causal: bool,
    pub window: Option<(usize, usize)>,
    pub cap: Option<f64>,
    /// For each sample and key.
    pub kept: Option<Vec<u8>>,
    pub offsets: Option<[Vec<u32>; 2]>,
}

impl Spec {
    /// Causal.
    pub fn new([batch, queries, keys]: [usize; 3], [heads, kv_heads, size]: [usize; 3]) -> Self {
        Self {
            batch,
            queries,
            keys,
            heads,
            kv_heads,
            size,
            value_size: size,
            scale: (size.max(1) as f32).powf(-0.5),
            causal: true,
            window: None,
            cap: None,
            kept: None,
            offsets: None,
        }
    }

    pub fn sees(&self, sample: usize, query: usize, key: usize) -> bool {
        let ends = match &self.offsets {
            None => [self.queries, self.keys],
            Some([queries, keys]) => {
                let after = |offsets: &[u32], token| {
                    offsets.partition_point(|&start| start as usize <= token)
                };
                let next = after(queries, query);
                if next == 0 || next == queries.len() || next != after(keys, key) {
                    return false;
                }
                [queries[next] as usize, keys[next] as usize]
            }
        };
        let ahead = (ends[0] - query) as i128 - (ends[1] - key) as i128;
        (!self.causal || ahead <= 0)
            && self
                .window
                .is_none_or(|(before, after)| (-(before as i128)..=after as i128).contains(&ahead))
            && self
                .kept
                .as_ref()
                .is_none_or(|kept| kept[sample * self.keys + key] != 0)
    }

    pub fn options(&self, device: &Device) -> AttentionOptions {
        let mut options = AttentionOptions::new(self.scale).with_causal(self.causal);
        if let Some((before, after)) = self.window {
            options = options.with_window(before, after);
        }
        if let Some(cap) = self.cap {
            options = options.with_soft_cap(cap);
        }
        if let Some(kept) = &self.kept {
            options = options
                .with_key_mask(Tensor::from_slice(kept, (self.batch, self.keys), device).unwrap());
        }
        if let Some(offsets) = &self.offsets {
            let [queries, keys] = offsets
                .each_ref()
                .map(|of| Tensor::new(&of[..], device).unwrap());
            options = options.with_offsets(queries, keys);
        }
        options
    }

    /// On random tensors.
    pub fn case(&self, dtype: DType, device: &Device) -> Case {
        let draw = |seed, tokens, heads, size| {
            random(seed, (self.batch, tokens, heads, size), dtype, device)
        };
        Case {
            spec: self.clone(),
            options: self.options(device),
            tensors: [
                draw(0, self.queries, self.heads, self.size),
                draw(1, self.keys, self.kv_heads, self.size),
                draw(2, self.keys, self.kv_heads, self.value_size),
                draw(3, self.queries, self.heads, self.value_size),
            ],
        }
    }
}

#[derive(Clone)]
pub struct Case {
    pub spec: Spec,
    pub options: AttentionOptions,
    /// q, k, v and dy.
    pub tensors: [Tensor; 4],
}

impl Case {
    /// The output, the log-sum-exp and the gradients, from `forward::` and `backward::`.
    pub fn run(&self, needs_grad: [bool; 3]) -> (Tensor, Tensor, [Option<Tensor>; 3]) {
        let [q, k, v, dy] = &self.tensors;
        self.poison_freed_memory();
        let (y, lse) = forward::attention(q, k, v, &self.options).unwrap();
        self.poison_freed_memory();
        let gradients =
            backward::attention(dy, q, k, v, &y, &lse, &self.options, needs_grad).unwrap();
        (y, lse, gradients)
    }

    /// Every result's values, for comparing bits.
    pub fn results(&self) -> Vec<Vec<f64>> {
        let (y, lse, gradients) = self.run([true; 3]);
        [y, lse]
            .iter()
            .chain(gradients.iter().flatten())
            .map(values)
            .collect()
    }

    pub fn check(&self, needs_grad: [bool; 3]) {
        if is_left_out(format!("{:?} {:?}", self.spec, self.tensors[0].dtype())) {
            return;
        }
        let (y, lse, gradients) = self.run(needs_grad);
        assert!(
            !gradients
                .iter()
                .flatten()
                .chain([&y, &lse])
                .any(Tensor::track_op)
        );
        assert_eq!(gradients.each_ref().map(Option::is_some), needs_grad);
        let (expected, spec) = (self.expected(Some(&y)), &self.spec);
        assert_eq!(
            (lse.dims(), lse.dtype()),
            (
                &[spec.batch, spec.heads, spec.queries][..],
                arithmetic(y.dtype())
            )
        );
        self.compare("lse", &lse, &expected.lse);
        self.compare_all(&y, &gradients, &expected);
    }

    /// In the graph, with the `tracked` inputs as variables, and any additive mask that is one.
    pub fn check_graph(&self, tracked: [bool; 3]) {
        let leaf = |i: usize| {
            if tracked[i] {
                variable(&self.tensors[i])
            } else {
                self.tensors[i].clone()
            }
        };
        let leaves = [0, 1, 2].map(leaf);
        let y = ops::attention_with(&leaves[0], &leaves[1], &leaves[2], &self.options).unwrap();
        let store = (&y * &self.tensors[3]).unwrap().backward().unwrap();
        let gradient = |leaf: &Tensor| leaf.is_variable().then(|| store.get(leaf).unwrap().clone());
        let expected = self.expected(Some(&y));
        self.compare_all(&y, &leaves.each_ref().map(gradient), &expected);
        if let Some(gradient) = self.options.additive_mask.as_ref().and_then(gradient) {
            self.compare("dmask", &gradient, &expected.gradients[3]);
        }
    }

    pub fn expected(&self, y: Option<&Tensor>) -> Expected {
        let spec = &self.spec;
        let scores = (spec.batch, spec.heads, spec.queries, spec.keys);
        let added = self.options.additive_mask.as_ref();
        let added = added.map(|mask| values(&mask.broadcast_as(scores).unwrap()));
        let y = y.filter(|_| self.has_kernel()).map(values);
        let given = Given {
            spec,
            tensors: &self.tensors.each_ref().map(values),
            added: added.as_deref(),
            y: y.as_deref(),
            step: ROUNDINGS * unit_roundoff(arithmetic(self.tensors[0].dtype())),
        };
        given.expected()
    }

    fn has_kernel(&self) -> bool {
        let (q, size) = (&self.tensors[0], self.spec.size);
        q.dtype() != DType::F64
            && self.options.additive_mask.is_none()
            && size == self.spec.value_size
            && (q.device().is_cpu() || (size % 8 == 0 && size <= 256))
    }

    fn compare_all(&self, y: &Tensor, gradients: &[Option<Tensor>; 3], expected: &Expected) {
        let kind = |tensor: &Tensor| (tensor.shape().clone(), tensor.dtype());
        assert_eq!(kind(y), kind(&self.tensors[3]));
        self.compare("y", y, &expected.y);
        for (i, gradient) in gradients.iter().enumerate() {
            let Some(gradient) = gradient else { continue };
            assert_eq!(kind(gradient), kind(&self.tensors[i]));
            self.compare(["dq", "dk", "dv"][i], gradient, &expected.gradients[i]);
        }
    }

    fn compare(&self, what: &str, got: &Tensor, expected: &[Sum]) {
        let (dtype, device) = (got.dtype(), got.device());
        let on_tensor_cores = device.is_cuda() && dtype.size_in_bytes() == 2 && self.has_kernel();
        let got = values(got);
        assert_eq!(got.len(), expected.len());
        for (i, (&got, sum)) in got.iter().zip(expected).enumerate() {
            // Equal factors are rounded alike, and others independently.
            let factors = unit_roundoff(dtype) * (sum.value.abs() + 4.0 * sum.squares.sqrt())
                + subnormal_step(dtype) / 2.0 * sum.others;
            let tolerance = unit_roundoff(dtype) * sum.value.abs()
                + subnormal_step(dtype)
                + sum.error
                + if on_tensor_cores { factors } else { 0.0 };
            assert!(
                got == sum.value || ((got - sum.value).abs() <= tolerance && tolerance.is_finite()),
                "{what}[{i}] is {got}, not {} within {tolerance:e}, in {dtype:?} on {device:?}: {:?}",
                sum.value,
                self.spec,
            );
        }
    }

    /// Makes an element that a kernel fails to write show up as NaN.
    fn poison_freed_memory(&self) {
        let filled = |t: &Tensor| t.zeros_like().unwrap().affine(1.0, f64::NAN).unwrap();
        let full = self.tensors.iter().filter(|t| t.elem_count() > 0);
        drop(full.map(filled).collect::<Vec<_>>());
    }
}
