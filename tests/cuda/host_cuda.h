// Lets a host compiler build CUDA source. Blocks run one after another. The threads of a block are
// coroutines: a warp's take turns between the instructions that they run together, and the warps
// take turns between barriers.
#include <setjmp.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)
#define memcpy __builtin_memcpy

// The C++ library's headers would take longer to compile than the kernels.
#define MATH1(name) \
  static inline float name(float a) { return __builtin_##name##f(a); } \
  static inline double name(double a) { return __builtin_##name(a); }
#define MATH2(name) \
  static inline float name(float a, float b) { return __builtin_##name##f(a, b); } \
  static inline double name(double a, double b) { return __builtin_##name(a, b); }
namespace polyfuse {
MATH1(sqrt) MATH1(cbrt) MATH1(exp) MATH1(exp2) MATH1(exp10) MATH1(expm1) MATH1(log) MATH1(log2)
MATH1(log10) MATH1(log1p) MATH1(erf) MATH1(erfc) MATH1(tgamma) MATH1(lgamma) MATH1(sin) MATH1(cos)
MATH1(tan) MATH1(asin) MATH1(acos) MATH1(atan) MATH1(sinh) MATH1(cosh) MATH1(tanh) MATH1(asinh)
MATH1(acosh) MATH1(atanh) MATH1(fabs) MATH1(rint) MATH1(round) MATH1(floor) MATH1(ceil) MATH1(trunc)
MATH2(atan2) MATH2(hypot) MATH2(copysign) MATH2(nextafter) MATH2(fdim) MATH2(pow) MATH2(fmod)
MATH2(fmax) MATH2(fmin)
static inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
static inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
template <class T> T rsqrt(T a) { return 1 / sqrt(a); }
template <class T> bool isnan(T a) { return __builtin_isnan(a); }
template <class T> bool isinf(T a) { return __builtin_isinf(a); }
template <class T> bool isfinite(T a) { return __builtin_isfinite(a); }
}
#define __fmul_rn(a, b) ((float)(a) * (float)(b))
#define __dmul_rn(a, b) ((double)(a) * (double)(b))
#define __popcll __builtin_popcountll
#define __clzll __builtin_clzll

template <class T> T atomicCAS(T *place, T expected, T value)
{
  const T old = *place;
  *place = old == expected ? value : old;
  return old;
}

template <class T> T atomicAdd(T *place, T term) { const T old = *place; *place += term; return old; }
template <class T> T atomicMax(T *place, T a) { return atomicCAS(place, *place, a > *place ? a : *place); }
template <class T> T atomicMin(T *place, T a) { return atomicCAS(place, *place, a < *place ? a : *place); }

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
static dim3 gridDim, blockDim, blockIdx, threadIdx;

namespace emulator {

enum Fault { NONE, BAD_CONFIGURATION, DIVERGENT_BARRIER, MISALIGNED_ADDRESS, DIVERGENT_WARP };
static Fault fault;

static const unsigned WARP = 32, MAX_THREADS = 1024, STACK_BYTES = 256 << 10;
static ucontext_t entries[MAX_THREADS];
static jmp_buf scheduler, paused[MAX_THREADS];  // Unlike swapcontext, these make no system call.
static char stacks[MAX_THREADS][STACK_BYTES];
// The line of a barrier, minus that of a warp's instruction, 0 at the end, or NEW.
static int waits_at[MAX_THREADS];
static const int NEW = 1 << 30;
static unsigned running, exchanges[MAX_THREADS];
static void (*body)(const void *);
static const void *closure;

static dim3 position(unsigned long long n, dim3 shape)
{
  return dim3(n % shape.x, n / shape.x % shape.y, n / shape.x / shape.y);
}

static void pause(int place)
{
  waits_at[running] = place;
  if (!_setjmp(paused[running]))
    _longjmp(scheduler, 1);
}

static void run_thread()
{
  for (;;) {
    body(closure);
    pause(0);
  }
}

static void resume(unsigned thread)
{
  running = thread, threadIdx = position(thread, blockDim);
  if (!THREADS_MEET)
    return body(closure), (void)(waits_at[thread] = 0);
  if (!_setjmp(scheduler))
    waits_at[thread] == NEW ? (void)setcontext(&entries[thread]) : _longjmp(paused[thread], 1);
}

// What each thread of this warp has passed. A thread may pass its next before another has read.
template <class T> const T *exchange(const T &own, int line)
{
  static T passed[2][MAX_THREADS];
  T *const all = passed[exchanges[running]++ % 2];
  all[running] = own;
  pause(-line);
  return all + running / WARP * WARP;
}

static void run_warp(unsigned first, unsigned count, bool backwards)
{
  do {
    for (unsigned n = 0; n < count; ++n)
      resume(first + (backwards ? count - 1 - n : n));
    for (unsigned n = first; n < first + count; ++n)
      if (waits_at[n] != waits_at[first] && (waits_at[n] < 0 || waits_at[first] < 0))
        fault = DIVERGENT_WARP;
  } while (waits_at[first] < 0 && !fault);
}

// Every other block runs its threads backwards, so that a missing barrier shows.
static void run_block(unsigned threads, bool backwards)
{
  const unsigned warps = (threads + WARP - 1) / WARP;
  do {
    for (unsigned n = 0; n < warps && !fault; ++n) {
      const unsigned first = WARP * (backwards ? warps - 1 - n : n);
      run_warp(first, threads - first < WARP ? threads - first : WARP, backwards);
    }
    for (unsigned n = 0; n < threads && !fault; ++n)
      fault = waits_at[n] == waits_at[0] ? fault : DIVERGENT_BARRIER;
  } while (waits_at[0] && !fault);
}

static void start_threads(unsigned threads)
{
  for (unsigned n = 0; THREADS_MEET && n < threads; ++n) {
    getcontext(&entries[n]);
    entries[n].uc_stack.ss_sp = stacks[n];
    entries[n].uc_stack.ss_size = STACK_BYTES;
    makecontext(&entries[n], run_thread, 0);
    waits_at[n] = NEW, exchanges[n] = 0;
  }
}

template <class Call> void run_grid(dim3 grid, dim3 block, const Call &call)
{
  const unsigned threads = block.x * block.y * block.z;
  const unsigned long long blocks = 1ull * grid.x * grid.y * grid.z;
  if (!threads || !blocks || threads > MAX_THREADS || block.z > 64 || (grid.y | grid.z) > 65535)
    fault = BAD_CONFIGURATION;
  gridDim = grid, blockDim = block, closure = &call;
  body = [](const void *call) { (*(const Call *)call)(); };
  start_threads(fault ? 0 : threads);
  for (unsigned long long n = 0; n < blocks && !fault; ++n) {
    blockIdx = position(blocks - 1 - n, grid);
    run_block(threads, n % 2);
  }
}

template <class T> T argument(const void *bytes)
{
  T value;
  memcpy(&value, bytes, sizeof value);
  return value;
}

// Like the driver, this finds the size of each argument from the kernel.
template <class... Parameters>
int launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, void **arguments)
{
  struct Call {
    Call(void (*kernel)(Parameters...), dim3 grid, dim3 block, Parameters... values)
    { run_grid(grid, block, [=] { kernel(values...); }); }
  };
  // Braces evaluate from left to right.
  Call{kernel, grid, block, argument<Parameters>(*arguments++)...};
  const Fault found = fault;
  fault = NONE;
  return found;
}

// For Python. `sizes` ends with 0.
template <class... Parameters>
int launch(void (*kernel)(Parameters...), const dim3 *shape, void **arguments, const int *sizes)
{
  const bool agree = ((*sizes++ == sizeof(Parameters)) && ...) && !*sizes;
  return agree ? launch(kernel, shape[0], shape[1], arguments) : BAD_CONFIGURATION;
}

}  // namespace emulator

#define __syncthreads() emulator::pause(__LINE__)
#define __shfl_xor_sync(mask, value, bits) \
  emulator::exchange(value, __LINE__)[emulator::running % emulator::WARP ^ (bits)]

#include "host_ptx.h"

// -fsanitize=alignment calls this where a GPU would fault.
extern "C" __attribute__((visibility("hidden"))) void __ubsan_handle_type_mismatch_v1(void *, void *)
{
  emulator::fault = emulator::MISALIGNED_ADDRESS;
}
