// The calls that an exported host function makes, for use after host_cuda.h.
#pragma once

typedef void *cudaStream_t;
typedef int cudaError_t;
enum { cudaErrorInvalidConfiguration = emulator::BAD_CONFIGURATION };
enum { cudaMemcpyDeviceToHost, cudaMemcpyHostToDevice };

#define cudaMallocAsync(pointer, bytes, stream) !(*(pointer) = __builtin_malloc(bytes))
#define cudaFreeAsync(pointer, stream) __builtin_free(pointer)
#define cudaMemsetAsync(pointer, value, bytes, stream) !__builtin_memset(pointer, value, bytes)
#define cudaMemcpyAsync(to, from, bytes, kind, stream) !__builtin_memcpy(to, from, bytes)
#define cudaStreamSynchronize(stream) 0
#define cudaGetErrorString(status) "The emulator found a fault."
#define cudaLaunchKernel(kernel, grid, block, values, shared_bytes, stream) \
  emulator::launch(kernel, grid, block, values)
