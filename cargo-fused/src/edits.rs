//! The edits to candle-core's source. They only open the seams of patch/seams.rs.

use anyhow::{Context, Result, ensure};

use crate::tree::Tree;

pub const CANDLE_VERSION: &str = "0.11.1";
/// Of the published crate's `src`, as [`Tree::digest`] takes it.
const SOURCE_DIGEST: &str = "ba367e4b41ba2da4779e08605af7a38c7b1740fde4e8f9e8803ae18b0be66b86";
/// candle-fused's build.rs refuses any other.
pub const SEAMS_VERSION: i64 = 2;

/// A text that its file holds once, the first anchor from there on, and what replaces that anchor.
/// `@` stands for the anchor itself.
type Edit = (&'static str, &'static str, &'static str);

const BODY: &str = "{\n";

#[rustfmt::skip]
const EDITS: &[(&str, &[Edit])] = &[
    ("src/lib.rs", &[("pub use variable::Var;", ";", "; pub use tensor::seams; pub(crate) use seams::seam;")]),
    ("src/op.rs", &[
        ("pub struct BackpropOp(", "Option", "pub(crate) @"),
        ("fn new1(", "Self(op)", "crate::seams::record(op)"),
        ("fn new2(", "Self(op)", "crate::seams::record(op)"),
        ("fn new3(", "Self(op)", "crate::seams::record(op)"),
        ("fn new<A", "Self(op)", "crate::seams::record(op)"),
    ]),
    ("src/backprop.rs", &[
        ("fn sorted_nodes(", BODY, "@if let Some(hooks) = crate::seams::HOOKS.get() { return (hooks.sorted_nodes)(self); }"),
        ("fn backward(", BODY, "@return crate::seams::backward(self);"),
    ]),
    ("src/tensor.rs", &[
        ("use parking_lot::RwLock;", "parking_lot::RwLock;", "seams::{seam, RwLock}; #[path = \"seams.rs\"] pub mod seams;"),
        ("fn track_op(", "self.op.is_some()", "@ || seams::is_cut(self)"),
        ("fn detach(", "self.op.is_none() && !self.is_variable", "!self.track_op()"),
        ("macro_rules! unary_op ", "let storage", "seam!(Unary(self, UnaryOp::$op_name)); @"),
        ("macro_rules! binary_op ", "let storage", "seam!(Binary(self, rhs, BinaryOp::$op_name)); @"),
        ("macro_rules! binary_op_scalar ", "let storage", "seam!(Binary(self, &rhs, BinaryOp::$op_name)); @"),
        ("fn affine(", "let storage", "seam!(Affine(self, mul, add)); @"),
        ("fn elu(", "let storage", "seam!(Elu(self, alpha)); @"),
        ("fn powf(", "let storage", "seam!(Powf(self, e)); @"),
        ("fn cmp<", "let storage", "seam!(Cmp(self, &rhs, op)); @"),
        ("fn where_cond(", "let storage", "seam!(WhereCond(self, on_true, on_false)); @"),
        ("fn clamp<", BODY, "@let (min, max) = (&seams::bound(self, min)?, &seams::bound(self, max)?); seam!(Clamp(self, min, max));"),
        ("fn to_dtype(", "let storage", "seam!(ToDType(self, dtype)); @"),
        ("fn contiguous(", "let shape", "seam!(Copy(self)); @"),
        ("fn force_contiguous(", BODY, "@seam!(Copy(self));"),
        ("fn reshape<", "let op", "if !self.is_contiguous() { return self.force_contiguous()?.reshape(shape); } @"),
        ("fn reduce_impl<", "let storage", "seam!(Reduce(self, op, &[dim], keepdim)); @"),
        ("fn sum_impl<", "let storage", "seam!(Reduce(self, ReduceOp::Sum, &sum_dims, keepdim)); @"),
        ("fn mean_keepdim<", "let reduced_dim", "seam!(Mean(self, &mean_dims, true)); @"),
        ("fn mean<", "let reduced_dim", "seam!(Mean(self, &mean_dims, false)); @"),
        ("fn mean_all(", BODY, "@seam!(Mean(self, &Vec::from_iter(0..self.rank()), false));"),
        ("fn matmul(", "let storage = self.storage().matmul", "seam!(Matmul(self, rhs, &|| self.storage().matmul(&rhs.storage(), (batching, m, n, k), self.layout(), rhs.layout()))); @"),
        ("fn avg_pool2d_with_stride<", "let op", "seam!(AvgPool(self, kernel_size.into(), stride.into())); @"),
        ("fn max_pool2d_with_stride<", "let op", "seam!(MaxPool(self, kernel_size.into(), stride.into())); @"),
        ("fn interpolate1d(", "let op", "seam!(Nearest1d(self, target_size)); @"),
        ("fn interpolate2d(", "let op", "seam!(Nearest2d(self, [target_h, target_w])); @"),
        ("fn upsample_bilinear2d(", "let op", "seam!(Bilinear(self, [target_h, target_w], align_corners)); @"),
        ("fn upsample_bilinear2d_with_scale(", "let op", "seam!(BilinearByScale(self, [scale_h, scale_w], align_corners)); @"),
        ("fn index_select<", "let storage", "seam!(IndexSelect(self, indexes, dim)); @"),
        ("fn index_add<", "let storage", "seam!(IndexAdd(self, indexes, source, dim)); @"),
        ("fn gather<", "let storage", "seam!(Gather(self, indexes, dim)); @"),
        ("fn scatter_add<", "let shape", "seam!(ScatterAdd(self, indexes, source, dim)); @"),
        ("fn unfold<", "sizes.push(size);", "seam!(Unfold(self, dim, size, step)); @"),
        ("fn const_set(", "self.layout())", "@.inspect(|_| seams::written(\"const_set\", self, &[]))"),
        ("fn scatter_set<", "Ok(())", "seams::written(\"scatter_set\", self, &[source]); @"),
        ("fn scatter_add_set<", "Ok(())", "seams::written(\"scatter_add_set\", self, &[source]); @"),
    ]),
    ("src/tensor_cat.rs", &[
        ("fn cat<", "let all_copy2d", "crate::seam!(Cat(&Vec::from_iter(args.iter().map(A::as_ref)), dim)); @"),
        ("fn slice_set<", "Ok(())", "crate::seams::written(\"slice_set\", self, &[src]); @"),
    ]),
    ("src/variable.rs", &[("fn set(", "Ok(())", "crate::seams::written(\"Var::set\", self, &[]); @")]),
    ("src/conv.rs", &[
        ("fn conv1d_with_algo(", "let params", "crate::seam!(Conv(self, kernel, [padding, stride, dilation, groups])); @"),
        ("fn conv2d_with_algo(", "let params", "crate::seam!(Conv(self, kernel, [padding, stride, dilation, groups])); @"),
        ("fn conv_transpose1d(", "let params", "crate::seam!(ConvTranspose(self, kernel, [padding, stride, dilation, groups], output_padding)); @"),
        ("fn conv_transpose2d(", "let params", "crate::seam!(ConvTranspose(self, kernel, [padding, stride, dilation, 1], output_padding)); @"),
    ]),
    ("src/custom_op.rs", &[
        ("fn apply_op1_no_bwd<", BODY, "@crate::seam!(NoBackward(c.name(), &[self], &|x| x[0].apply_op1_no_bwd(c)));"),
        ("fn apply_op2_no_bwd<", BODY, "@crate::seam!(NoBackward(c.name(), &[self, rhs], &|x| x[0].apply_op2_no_bwd(&x[1], c)));"),
        ("fn apply_op3_no_bwd<", BODY, "@crate::seam!(NoBackward(c.name(), &[self, t2, t3], &|x| x[0].apply_op3_no_bwd(&x[1], &x[2], c)));"),
        ("dst.inplace_op(", "operands, c)", "@.inspect(|_| crate::seams::written(c.name(), self, &srcs))"),
    ]),
    ("src/storage.rs", &[
        ("fn apply_op1(", BODY, "@let _wait = crate::seams::Wait::open();"),
        ("fn apply_op2(", BODY, "@let _wait = crate::seams::Wait::open();"),
        ("fn apply_op3(", BODY, "@let _wait = crate::seams::Wait::open();"),
        ("fn inplace_op<", BODY, "@let _wait = crate::seams::Wait::open();"),
    ]),
    ("src/quantized/mod.rs", &[
        ("impl crate::Module for QMatMul", "xs.apply_op1_no_bwd(t.as_ref())", "{ crate::seam!(QMatMul(xs, t)); @ }"),
        ("pub struct QTensor", "pub fn indexed_moe_forward(&self, x: &Tensor, ids: &Tensor) -> Result<Tensor> {",
            "@ crate::seam!(NoBackward(\"indexed_moe_forward\", &[x], &|x| self.indexed_moe_forward(&x[0], ids)));"),
        ("fn gemv_fused_shared_lhs(", BODY, "@if lhs.track_op() { return Ok(None); }"),
        ("fn indexed_gemv(", BODY, "@if x.track_op() { return Ok(None); }"),
    ]),
];

/// Edits the published candle-core, and adds the seams.
pub fn open_seams(core: &mut Tree) -> Result<()> {
    let digest = core.digest("src/");
    ensure!(
        digest == SOURCE_DIGEST,
        "the source of candle-core {CANDLE_VERSION} in Cargo's cache is not the published one \
         (its digest is {digest}). Delete it there, and Cargo downloads it again"
    );
    for (file, edits) in EDITS {
        let text = edits.iter().try_fold(core.text(file)?, apply);
        core.insert(
            file,
            text.with_context(|| format!("in candle-core's {file}"))?,
        );
    }
    core.insert("src/seams.rs", include_str!("../patch/seams.rs"));
    // Cargo hands this to the build script of each direct dependent, so candle-fused finds the seams.
    let announce =
        format!("fn main() {{\n    println!(\"cargo::metadata=version={SEAMS_VERSION}\");\n}}\n");
    core.insert("build.rs", announce);
    Ok(())
}

fn apply(mut text: String, (scope, anchor, replacement): &Edit) -> Result<String> {
    let [(start, _)] = text.match_indices(scope).collect::<Vec<_>>()[..] else {
        anyhow::bail!("`{scope}` does not stand exactly once")
    };
    let found = text[start..].find(anchor);
    let at = start + found.with_context(|| format!("`{anchor}` does not follow `{scope}`"))?;
    text.replace_range(at..at + anchor.len(), &replacement.replace('@', anchor));
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_needs_its_one_place() {
        let edit = ("fn b", "x", "y; @");
        let edited = |text: &str| apply(text.to_string(), &edit).ok();
        assert_eq!(edited("fn a x fn b x x").unwrap(), "fn a x fn b y; x x");
        for other in ["fn a x", "fn b x fn b x", "x fn b"] {
            assert_eq!(edited(other), None);
        }
    }
}
