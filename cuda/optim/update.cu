// The optimizers whose step is elementwise. Each formula updates its moments by the gradient `g`,
// and returns what the value loses. Their namesakes in src/train/optim have the same for the host.
#include "state.cuh"

// `decay` has the learning rate in it.
struct AdamW {
  static constexpr int MOMENTS = 2;

  template <class State>
  static DEVICE float change(const ParamState& param, float g, float value, float (&moments)[2]) {
    moments[0] = fmaf(moments[0], param.kept[0], g * param.taken[0]);
    moments[1] = fmaf(moments[1], param.kept[1], g * param.taken[1] * g);
    const float direction =
        State::ratio(moments[0], fmaf(State::root(moments[1]), param.correction, param.eps));
    return fmaf(param.step_size, direction, param.decay * value);
  }
};

struct Sgd {
  static constexpr int MOMENTS = 1;

  template <class>
  static DEVICE float change(const ParamState& param, float g, float value, float (&moments)[1]) {
    g = fmaf(value, param.decay, g);
    moments[0] = param.momentum.after(g, moments[0]);
    return param.momentum.direction(g, moments[0]) * float(param.lr);
  }
};

template <class State, class Formula, class Value, class Stored>
DEVICE void update_as(const ParamState& param, unsigned block, float factor) {
  constexpr int MOMENTS = Formula::MOMENTS;
  State::template for_spans<1>(param, block, [&](auto span) {
    constexpr int N = span.N;
    const Run<N> gradient = span.template load<Stored>(param.gradient.data);
    Run<N> moments[MOMENTS];
    repeat<MOMENTS>([&](int k) { moments[k] = span.moment(k); });
    Run<N> value = span.template values<Value>();
    repeat<N>([&](int i) {
      float own[MOMENTS];
      repeat<MOMENTS>([&](int k) { own[k] = moments[k][i]; });
      value[i] -= Formula::template change<State>(param, gradient[i] * factor, value[i], own);
      repeat<MOMENTS>([&](int k) { moments[k][i] = own[k]; });
    });
    repeat<MOMENTS>([&](int k) { span.set_moment(k, moments[k]); });
    span.template set_values<Value>(value);
  });
}

template <class State, class Formula>
DEVICE void update_chunk(const Table<ParamState>& table, const Control& control) {
  const Status status = take_decision(control);
  if (status.skipped != 0.f) return;
  const ParamState param = table.of_block();
  with_type(param.kind, [&](auto zero) {
    using Value = decltype(zero);
    if (param.gradient.kind == F32) {
      update_as<State, Formula, Value, float>(param, table.block(), status.factor);
    } else if constexpr (!std::is_same_v<Value, float>) {
      update_as<State, Formula, Value, Value>(param, table.block(), status.factor);
    }
  });
}

STATE_KERNELS(update, 512, Control, update_chunk, AdamW)
STATE_KERNELS(update_sgd, 512, Control, update_chunk, Sgd)
