#include "norm.cuh"

using Forward = NormForward</*CENTERED=*/true, /*RESIDUAL=*/false>;
using Backward = NormBackward</*CENTERED=*/true, /*RESIDUAL=*/false>;

ROW_REDUCE(layer_norm_forward, Forward)
ROW_AND_COLUMN_REDUCE(layer_norm_backward, Backward)
