// For initcheck, which does not see what Hopper's TMA writes, and so takes cuBLAS's results
// for uninitialised. Preloaded, this fills each result first, unless cuBLAS is to read it.
#include <cublasLt.h>
#include <cublas_v2.h>
#include <cuda.h>
#include <dlfcn.h>

#define ORIGINAL(name) reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

static size_t bytes_of(cudaDataType type) { return type == CUDA_R_32F ? 4 : 2; }

static void fill(void* result, size_t stride, size_t width, size_t lines, cudaStream_t stream) {
  cuMemsetD2D8Async(reinterpret_cast<CUdeviceptr>(result), stride, 0xff, width, lines, stream);
}

template <class T>
static T read(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t attribute) {
  T value{};
  size_t written;
  cublasLtMatrixLayoutGetAttribute(layout, attribute, &value, sizeof(T), &written);
  return value;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t of_a,
                              const void* b, cublasLtMatrixLayout_t of_b, const void* beta,
                              const void* c, cublasLtMatrixLayout_t of_c, void* d,
                              cublasLtMatrixLayout_t of_d, const cublasLtMatmulAlgo_t* algorithm,
                              void* workspace, size_t workspace_bytes, cudaStream_t stream) {
  if (c != d || *static_cast<const float*>(beta) == 0.f) {
    const size_t bytes = bytes_of(read<cudaDataType>(of_d, CUBLASLT_MATRIX_LAYOUT_TYPE));
    fill(d, read<size_t>(of_d, CUBLASLT_MATRIX_LAYOUT_LD) * bytes,
         read<size_t>(of_d, CUBLASLT_MATRIX_LAYOUT_ROWS) * bytes,
         read<size_t>(of_d, CUBLASLT_MATRIX_LAYOUT_COLS), stream);
  }
  if (workspace_bytes) fill(workspace, workspace_bytes, workspace_bytes, 1, stream);
  return ORIGINAL(cublasLtMatmul)(handle, operation, alpha, a, of_a, b, of_b, beta, c, of_c, d,
                                  of_d, algorithm, workspace, workspace_bytes, stream);
}

// candle's matmul, whose results are contiguous and never added to.
cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t on_a, cublasOperation_t on_b, int m, int n, int k,
    const void* alpha, const void* a, cudaDataType a_type, int lda, long long a_stride,
    const void* b, cudaDataType b_type, int ldb, long long b_stride, const void* beta, void* c,
    cudaDataType c_type, int ldc, long long c_stride, int batch, cublasComputeType_t compute,
    cublasGemmAlgo_t algorithm) {
  cudaStream_t stream;
  cublasGetStream(handle, &stream);
  const size_t bytes = bytes_of(c_type) * m * n * batch;
  fill(c, bytes, bytes, 1, stream);
  using Function = cublasStatus_t (*)(...);
  return reinterpret_cast<Function>(dlsym(RTLD_NEXT, __func__))(
      handle, on_a, on_b, m, n, k, alpha, a, a_type, lda, a_stride, b, b_type, ldb, b_stride, beta,
      c, c_type, ldc, c_stride, batch, compute, algorithm);
}
