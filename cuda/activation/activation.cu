// The activations that most models use.
#include "ops.cuh"

ACTIVATION_AND_GATE(gelu, GeluTanh)
ACTIVATION_AND_GATE(gelu_erf, GeluErf)
ACTIVATION_AND_GATE(silu, Silu)
ACTIVATION(sigmoid, Sigmoid)
ACTIVATION(tanh, Tanh)
ACTIVATION(threshold, Threshold)
