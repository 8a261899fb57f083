"""The parts of an export that are particular to OpenCL's or CUDA's host API, or to plain C.

Each API's `support` defines the same few things for the launch code: `pf_buffer`, `pf_call`,
`pf_bytes`, `pf_distance`, `pf_allocate`, `pf_free`, `pf_clear`, `pf_read`, `pf_write` and
`pf_launch`. $name is the kernel's.
"""

from __future__ import annotations

from dataclasses import dataclass

from polyfuse.runtime.backend import GROUPS_PER_CORE


@dataclass(frozen=True)
class Api:
    source_suffix: str | None
    """None if the host's file holds the device's source."""
    host_suffix: str
    includes: str
    declarations: str
    """What the header declares before the function that runs the kernel."""
    handles: tuple[str, ...]
    """That function's first parameters. They are the members of `pf_call` too."""
    array: str
    """How it declares an array, up to the name."""
    kernel: str
    """What `pf_launch` takes for the device function $function, which is the $number-th."""
    most_started: str
    """The most groups that a persistent launch starts."""
    driver_message: str
    support: str


_OPENCL_DECLARATIONS = """\
/* The kernel, built for one device. Only one thread at a time may use it. */
typedef struct ${name}_program ${name}_program;

/* If the build fails, the compiler's log goes to stderr. */
int ${name}_build(cl_context context, cl_device_id device, ${name}_program **program);

void ${name}_release(${name}_program *program);

"""

_OPENCL_SUPPORT = """\
#include <stdio.h>
#include <stdlib.h>

/* The text of $name.cl. */
static const char *pf_source[] = {
$source
};
static const char *const pf_functions[] = {${functions}NULL};

struct ${name}_program {
  cl_context context;
  cl_program built;
  cl_uint cores;
  cl_kernel kernels[sizeof pf_functions / sizeof *pf_functions];
};

static void pf_print_log(cl_program built, cl_device_id device)
{
  size_t size = 0;
  clGetProgramBuildInfo(built, device, CL_PROGRAM_BUILD_LOG, 0, NULL, &size);
  char *log = (char *)calloc(size + 1, 1);
  if (log && !clGetProgramBuildInfo(built, device, CL_PROGRAM_BUILD_LOG, size, log, NULL))
    fputs(log, stderr);
  free(log);
}

int ${name}_build(cl_context context, cl_device_id device, ${name}_program **program)
{
  ${name}_program *own = (${name}_program *)calloc(1, sizeof *own);
  *program = NULL;
  if (!own)
    return CL_OUT_OF_HOST_MEMORY;
  own->context = context;
  cl_int status =
    clGetDeviceInfo(device, CL_DEVICE_MAX_COMPUTE_UNITS, sizeof own->cores, &own->cores, NULL);
  if (!status)
    own->built = clCreateProgramWithSource(
      context, sizeof pf_source / sizeof *pf_source, pf_source, NULL, &status);
  if (!status && (status = clBuildProgram(own->built, 1, &device, "-w", NULL, NULL)))
    pf_print_log(own->built, device);
  for (int n = 0; !status && pf_functions[n]; ++n)
    own->kernels[n] = clCreateKernel(own->built, pf_functions[n], &status);
  if (status)
    ${name}_release(own);
  else
    *program = own;
  return status;
}

void ${name}_release(${name}_program *program)
{
  for (int n = 0; program && program->kernels[n]; ++n)
    clReleaseKernel(program->kernels[n]);
  if (program && program->built)
    clReleaseProgram(program->built);
  free(program);
}

typedef cl_mem pf_buffer;
typedef struct { ${name}_program *program; cl_command_queue queue; } pf_call;

static inline int pf_is_in_order(pf_call call)
{
  cl_command_queue_properties flags = 0;
  clGetCommandQueueInfo(call.queue, CL_QUEUE_PROPERTIES, sizeof flags, &flags, NULL);
  return !(flags & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE);
}

static inline int64_t pf_bytes(cl_mem buffer)
{
  size_t size = 0;
  if (buffer)
    clGetMemObjectInfo(buffer, CL_MEM_SIZE, sizeof size, &size, NULL);
  return (int64_t)size;
}

static inline int pf_holds(cl_mem buffer, int64_t bytes)
{
  return pf_bytes(buffer) >= bytes;
}

/* Where a buffer starts: within *whole, or within the host's memory if that is null. */
static inline int64_t pf_start(cl_mem buffer, cl_mem *whole)
{
  void *host = NULL;
  size_t offset = 0;
  *whole = NULL;
  clGetMemObjectInfo(buffer, CL_MEM_ASSOCIATED_MEMOBJECT, sizeof *whole, whole, NULL);
  clGetMemObjectInfo(buffer, CL_MEM_OFFSET, sizeof offset, &offset, NULL);
  if (!*whole)
    *whole = buffer;
  clGetMemObjectInfo(*whole, CL_MEM_HOST_PTR, sizeof host, &host, NULL);
  if (host)
    *whole = NULL;
  return (int64_t)((uintptr_t)host + offset);
}

/* The bytes from a's start to b's. Those in separate memories are further apart than any size. */
static inline int64_t pf_distance(cl_mem a, cl_mem b)
{
  cl_mem whole_a, whole_b;
  const int64_t distance = pf_start(b, &whole_b) - pf_start(a, &whole_a);
  return whole_a == whole_b ? distance : INT64_MAX / 2;
}

static inline int pf_allocate(pf_call call, pf_buffer *buffer, int64_t bytes)
{
  cl_int status;
  *buffer = clCreateBuffer(call.program->context, CL_MEM_READ_WRITE, (size_t)bytes, NULL, &status);
  return status;
}

/* OpenCL keeps the buffer until the launches that use it have ended. */
static inline void pf_free(pf_call call, pf_buffer buffer)
{
  (void)call;
  clReleaseMemObject(buffer);
}

static inline int pf_clear(pf_call call, pf_buffer buffer, size_t bytes)
{
  const char zero = 0;
  return clEnqueueFillBuffer(call.queue, buffer, &zero, 1, 0, bytes, 0, NULL, NULL);
}

static inline int pf_write(pf_call call, pf_buffer buffer, const void *data, size_t bytes)
{
  return clEnqueueWriteBuffer(call.queue, buffer, CL_FALSE, 0, bytes, data, 0, NULL, NULL);
}

static inline int pf_read(pf_call call, pf_buffer buffer, int32_t *value)
{
  return clEnqueueReadBuffer(call.queue, buffer, CL_TRUE, 0, sizeof *value, value, 0, NULL, NULL);
}

static inline int pf_launch(
  pf_call call, cl_kernel kernel, const int64_t groups[3], const int64_t items[3],
  const pf_argument *arguments)
{
  size_t all[3], own[3];
  for (int axis = 0; axis < 3; ++axis) {
    if (groups[axis] <= 0 || items[axis] <= 0)
      return 0;
    own[axis] = (size_t)items[axis];
    all[axis] = (size_t)(groups[axis] * items[axis]);
  }
  for (cl_uint n = 0; arguments[n].value; ++n)
    PF_TRY(clSetKernelArg(kernel, n, arguments[n].bytes, arguments[n].value));
  return clEnqueueNDRangeKernel(call.queue, kernel, 3, NULL, all, own, 0, NULL, NULL);
}"""

POINTERS = """\
static inline int pf_holds(const void *array, int64_t bytes)
{
  return array || bytes <= 0;
}

/* A pointer vouches only for its first byte. */
static inline int64_t pf_bytes(const void *array)
{
  return array != NULL;
}

static inline int64_t pf_distance(const void *a, const void *b)
{
  return (int64_t)((uintptr_t)b - (uintptr_t)a);
}"""
"""For the APIs whose arrays are pointers."""

_CUDA_SUPPORT = """\
#include "$name.cu"

/* Not every kernel needs each of these functions. */
#pragma nv_diag_suppress declared_but_not_referenced

typedef void *pf_buffer;
typedef struct { cudaStream_t stream; } pf_call;

$pointers

static inline int pf_allocate(pf_call call, pf_buffer *buffer, int64_t bytes)
{
  return cudaMallocAsync(buffer, (size_t)bytes, call.stream);
}

static inline void pf_free(pf_call call, pf_buffer buffer)
{
  cudaFreeAsync(buffer, call.stream);
}

static inline int pf_clear(pf_call call, pf_buffer buffer, size_t bytes)
{
  return cudaMemsetAsync(buffer, 0, bytes, call.stream);
}

static inline int pf_write(pf_call call, pf_buffer buffer, const void *data, size_t bytes)
{
  return cudaMemcpyAsync(buffer, data, bytes, cudaMemcpyHostToDevice, call.stream);
}

static inline int pf_read(pf_call call, pf_buffer buffer, int32_t *value)
{
  PF_TRY(cudaMemcpyAsync(value, buffer, sizeof *value, cudaMemcpyDeviceToHost, call.stream));
  return cudaStreamSynchronize(call.stream);
}

template <class... Parameters>
static int pf_launch(
  pf_call call, void (*kernel)(Parameters...), const int64_t groups[3], const int64_t items[3],
  const pf_argument *arguments)
{
  for (int axis = 0; axis < 3; ++axis)
    if (groups[axis] <= 0 || items[axis] <= 0)
      return 0;
  for (int axis = 0; axis < 3; ++axis)
    if (groups[axis] > INT32_MAX || items[axis] > INT32_MAX)
      return cudaErrorInvalidConfiguration;
  void *values[sizeof...(Parameters) + 1];
  for (size_t n = 0; n <= sizeof...(Parameters); ++n)
    values[n] = const_cast<void *>(arguments[n].value);
  const dim3 grid((unsigned)groups[0], (unsigned)groups[1], (unsigned)groups[2]);
  const dim3 block((unsigned)items[0], (unsigned)items[1], (unsigned)items[2]);
  return cudaLaunchKernel(kernel, grid, block, values, 0, call.stream);
}"""

_C_SUPPORT = """\
#include <stdlib.h>
#include <string.h>

$plain_source
typedef void *pf_buffer;
typedef int pf_call;

#ifdef _OPENMP
#define pf_threads() omp_get_max_threads()
#else
#define pf_threads() 1
#endif

$pointers

#define pf_allocate(call, buffer, bytes) !(*(buffer) = malloc(bytes))
#define pf_free(call, buffer) free(buffer)
#define pf_clear(call, buffer, bytes) (memset(buffer, 0, bytes), 0)
#define pf_write(call, buffer, data, bytes) (memcpy(buffer, data, bytes), 0)
#define pf_read(call, buffer, value) (memcpy(value, buffer, sizeof *(value)), 0)

$entry_points

static inline int pf_launch(
  pf_call call, void (*entry)(const pf_argument *), const int64_t groups[3],
  const int64_t items[3], const pf_argument *arguments)
{
  (void)call, (void)items;
  if (groups[0] <= 0)
    return 0;
#ifdef _OPENMP
#pragma omp parallel num_threads((int)groups[0])
#endif
  entry(arguments);
  return 0;
}"""

APIS = {
    "opencl": Api(
        source_suffix=".cl",
        host_suffix=".c",
        includes="""\
#ifndef CL_TARGET_OPENCL_VERSION
#define CL_TARGET_OPENCL_VERSION 120
#endif
#ifdef __APPLE__
#include <OpenCL/cl.h>
#else
#include <CL/cl.h>
#endif""",
        declarations=_OPENCL_DECLARATIONS,
        handles=("${name}_program *pf_program", "cl_command_queue pf_queue"),
        array="cl_mem ",
        kernel="pf_on.program->kernels[$number]",
        most_started=f"(int64_t)({GROUPS_PER_CORE} * pf_on.program->cores)",
        driver_message="""status == CL_BUILD_PROGRAM_FAILURE
    ? "The OpenCL driver can't build the kernel. Its log went to stderr."
    : "An OpenCL call failed, and this is its error code.\"""",
        support=_OPENCL_SUPPORT,
    ),
    "cuda": Api(
        source_suffix=".cu",
        host_suffix=".cu",
        includes="#include <cuda_runtime_api.h>",
        declarations="",
        handles=("cudaStream_t pf_stream",),
        array="$const$type *",
        kernel="polyfuse::$function",
        most_started="1",
        driver_message="cudaGetErrorString((cudaError_t)status)",
        support=_CUDA_SUPPORT,
    ),
    "c": Api(
        source_suffix=None,
        host_suffix=".c",
        includes="",
        declarations="",
        handles=(),
        array="$const$type *",
        kernel="pf_entry_$function",
        most_started="pf_threads()",
        driver_message='"There is not enough memory for the temporaries."',
        support=_C_SUPPORT,
    ),
}
