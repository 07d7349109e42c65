#include "norm.cuh"

using Forward = NormForward</*CENTERED=*/false, /*RESIDUAL=*/false>;
using Backward = NormBackward</*CENTERED=*/false, /*RESIDUAL=*/false>;
using AddForward = NormForward</*CENTERED=*/false, /*RESIDUAL=*/true>;
using AddBackward = NormBackward</*CENTERED=*/false, /*RESIDUAL=*/true>;

REDUCE_ROWS(rms_norm_forward, Forward)
REDUCE_ROWS_AND_COLUMNS(rms_norm_backward, Backward)
REDUCE_ROWS(add_rms_norm_forward, AddForward)
REDUCE_ROWS_AND_COLUMNS(add_rms_norm_backward, AddBackward)
