// The other activations. In a module of their own, the driver compiles them only for their users.
#include "ops.cuh"

ACTIVATION(squared_relu, SquaredRelu)
ACTIVATION(relu6, Relu6)
ACTIVATION(hard_sigmoid, HardSigmoid)
ACTIVATION(hard_swish, HardSwish)
ACTIVATION(mish, Mish)
ACTIVATION(elu, Elu)
ACTIVATION(leaky_relu, LeakyRelu)
ACTIVATION(softplus, Softplus)
