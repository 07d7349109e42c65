#include "norm.cuh"

using Forward = NormForward</*CENTERED=*/true, /*RESIDUAL=*/false>;
using Backward = NormBackward</*CENTERED=*/true, /*RESIDUAL=*/false>;

REDUCE_ROWS(layer_norm_forward, Forward)
REDUCE_ROWS_AND_COLUMNS(layer_norm_backward, Backward)
