#include "norm.cuh"

using Forward = NormForward</*CENTERED=*/false, /*RESIDUAL=*/false>;
using Backward = NormBackward</*CENTERED=*/false, /*RESIDUAL=*/false>;
using AddForward = NormForward</*CENTERED=*/false, /*RESIDUAL=*/true>;
using AddBackward = NormBackward</*CENTERED=*/false, /*RESIDUAL=*/true>;
using ForwardOnto = NormForward</*CENTERED=*/false, /*RESIDUAL=*/false, /*ONTO=*/true>;

ROW_REDUCE(rms_norm_forward, Forward)
ROW_AND_COLUMN_REDUCE(rms_norm_backward, Backward)
ROW_REDUCE(add_rms_norm_forward, AddForward)
ROW_AND_COLUMN_REDUCE(add_rms_norm_backward, AddBackward)
ROW_REDUCE(rms_norm_onto_forward, ForwardOnto)
