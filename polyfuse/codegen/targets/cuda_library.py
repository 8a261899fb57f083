"""What OpenCL C has built in and CUDA lacks. A program gets the definitions that it uses."""

from __future__ import annotations

import re
from string import Template
from textwrap import indent

from polyfuse.codegen.library.complex_math import BASICS, basic_function
from polyfuse.codegen.targets import cuda_instructions
from polyfuse.codegen.targets.renderer import SCALAR_TYPE

DEVICE = "static __device__ __forceinline__"
VECTOR_TYPE = rf"{SCALAR_TYPE}(?:2|4|8|16)"

_SCALARS = {
    "int8_t": "signed char",
    "int64_t": "long long",
    "uchar": "unsigned char",
    "ushort": "unsigned short",
    "uint": "unsigned int",
    "ulong": "unsigned long long",
}

# A long has 32 bits on Windows, and a char has no sign on Arm.
SIGNED = {"char": "int8_t", "long": "int64_t"}
_IDS = {
    "get_group_id": "blockIdx",
    "get_local_id": "threadIdx",
    "get_num_groups": "gridDim",
    "get_local_size": "blockDim",
}

# nvcc's own headers define these, and NVRTC has none.
_CONSTANTS = {
    "INFINITY": "(1.0f / 0.0f)",
    "NAN": "(-(0.0f / 0.0f))",
    "INT_MIN": "(-2147483647 - 1)",
    "INT_MAX": "2147483647",
    "LLONG_MIN": "(-9223372036854775807LL - 1)",
    "FLT_MAX": "3.402823466e+38f",
    "DBL_MAX": "1.7976931348623157e+308",
    "M_PI": "3.141592653589793",
    "M_PI_F": "3.141592654f",
}

_VECTOR = """\
/* Integers are added and multiplied without a sign, so that they wrap around. */
template <int Bytes> struct pf_integers { typedef unsigned int wrapping; };
template <> struct pf_integers<8> { typedef unsigned long long wrapping; };
template <class T> struct pf_lane : pf_integers<sizeof(T)> {};
template <> struct pf_lane<float> { typedef float wrapping; };
template <> struct pf_lane<double> { typedef double wrapping; };

/* A comparison gives lanes of 0 or -1, as wide as those that it compared. */
template <int Bytes> struct pf_mask { typedef signed char lane; };
template <> struct pf_mask<2> { typedef short lane; };
template <> struct pf_mask<4> { typedef int lane; };
template <> struct pf_mask<8> { typedef long long lane; };

#define PF_EACH_LANE _Pragma("unroll") for (int n = 0; n < N; ++n)
#define PF_LANEWISE(Result, head, lane) \\
  friend __device__ __forceinline__ Result operator head \\
  { Result r; PF_EACH_LANE r.s[n] = lane; return r; }
#define PF_OPERATOR(op, As) \\
  PF_LANEWISE(pf_vector, op(pf_vector a, pf_vector b), (As)a.s[n] op (As)b.s[n])
#define PF_TEST(op) PF_LANEWISE(mask, op(pf_vector a, pf_vector b), a.s[n] op b.s[n] ? -1 : 0)

template <class T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) pf_vector
{
  typedef typename pf_lane<T>::wrapping wrapping;
  typedef pf_vector<typename pf_mask<sizeof(T)>::lane, N> mask;
  T s[N];

  pf_vector() = default;
  __device__ __forceinline__ pf_vector(T all) { PF_EACH_LANE s[n] = all; }
  template <class A, class B, class... Rest>
  __device__ __forceinline__ pf_vector(A a, B b, Rest... rest) : s{(T)a, (T)b, (T)rest...} {}
  template <class From>
  __device__ __forceinline__ explicit pf_vector(pf_vector<From, N> a)
  { PF_EACH_LANE s[n] = (T)a.s[n]; }

  PF_OPERATOR(+, wrapping) PF_OPERATOR(-, wrapping) PF_OPERATOR(*, wrapping)
  PF_OPERATOR(/, T) PF_OPERATOR(%, T) PF_OPERATOR(<<, wrapping) PF_OPERATOR(>>, T)
  PF_OPERATOR(&, T) PF_OPERATOR(|, T) PF_OPERATOR(^, T)
  PF_TEST(<) PF_TEST(<=) PF_TEST(>) PF_TEST(>=) PF_TEST(==) PF_TEST(!=) PF_TEST(&&) PF_TEST(||)
  PF_LANEWISE(pf_vector, -(pf_vector a), -(wrapping)a.s[n])
  PF_LANEWISE(pf_vector, ~(pf_vector a), ~a.s[n])
};"""

_FUNCTIONS = {
    "pf_vector": _VECTOR,
    "pf_load": """\
template <bool Aligned, int N, class T>
$device pf_vector<T, N> pf_load(const T *p)
{
  pf_vector<T, N> value;
  if (Aligned)
    value = *(const pf_vector<T, N> *)p;
  else
    PF_EACH_LANE value.s[n] = p[n];
  return value;
}""",
    "pf_store": """\
template <bool Aligned, int N, class T>
$device void pf_store(T *p, pf_vector<T, N> value)
{
  if (Aligned)
    *(pf_vector<T, N> *)p = value;
  else
    PF_EACH_LANE p[n] = value.s[n];
}""",
    "pf_select": """\
template <class M, class T, int N>
$device
pf_vector<T, N> pf_select(pf_vector<M, N> mask, pf_vector<T, N> a, pf_vector<T, N> b)
{
  PF_EACH_LANE b.s[n] = mask.s[n] < 0 ? a.s[n] : b.s[n];
  return b;
}""",
    "barrier": "#define barrier(flags) __syncthreads()",
    "pf_atomic_add": """\
$device void pf_atomic_add(long long *place, long long term)
{ atomicAdd((ulong *)place, (ulong)term); }""",
    "atomic_cmpxchg": """\
$device int atomic_cmpxchg(volatile int *place, int expected, int value)
{ return atomicCAS((uint *)place, (uint)expected, (uint)value); }""",
    "atom_cmpxchg": """\
$device long long atom_cmpxchg(volatile long long *place, long long expected, long long value)
{ return atomicCAS((ulong *)place, (ulong)expected, (ulong)value); }""",
}

_BIT_CAST = Template("""\
template <class From>
$device $type $name(From bits)
{
  static_assert(sizeof($type) == sizeof(From), "the types must have one size");
  $type result;
  memcpy(&result, &bits, sizeof result);
  return result;
}""")

# Those of OpenCL's functions that polyfuse doesn't know, but that a kernel may call.
_GENERIC = {
    "mad": ("a b c", "a * b + c"),
    "mad24": ("a b c", "a * b + c"),
    "mul24": ("a b", "a * b"),
    "clamp": ("a b c", "a >= b ? (a > c ? c : a) : b"),
    "mix": ("a b c", "a + (b - a) * c"),
    "step": ("a b", "b < a ? 0 : 1"),
    "degrees": ("a", "a * (A)(180 / M_PI)"),
    "radians": ("a", "a * (A)(M_PI / 180)"),
    "pown": ("a b", "pow(a, (A)b)"),
    "powr": ("a b", "a < 0 ? (A)NAN : pow(a, b)"),
    "bitselect": ("a b c", "(a & ~c) | (b & c)"),
    "popcount": ("a", "__popcll((ulong)a << (64 - 8 * sizeof(A)))"),
    "clz": ("a", "a ? __clzll((ulong)a << (64 - 8 * sizeof(A))) : 8 * sizeof(A)"),
    **{
        f"{prefix}_{name}": definition
        for prefix in ("native", "half")
        for name, definition in {
            **{f: ("a", f"{f}(a)") for f in ("sin", "cos", "tan", "sqrt", "rsqrt")},
            **{f: ("a", f"{f}(a)") for f in ("exp", "exp2", "exp10", "log", "log2", "log10")},
            "recip": ("a", "1 / a"),
            "divide": ("a b", "a / b"),
            "powr": ("a b", "pow(a, b)"),
        }.items()
    },
}


def _definition(name: str) -> str | None:
    if name in _FUNCTIONS:
        return Template(_FUNCTIONS[name]).substitute(device=DEVICE)
    if instruction := cuda_instructions.definition(name):
        parameters, body = instruction
        return f"{DEVICE} void {name}({parameters})\n{{\n{indent(body, '  ')}\n}}"
    if name in _CONSTANTS:
        return f"#ifndef {name}\n#define {name} {_CONSTANTS[name]}\n#endif"
    if name in _SCALARS:
        return f"typedef {_SCALARS[name]} {name};"
    if re.fullmatch(VECTOR_TYPE, name):
        lane = name.rstrip("0123456789")
        return f"typedef pf_vector<{SIGNED.get(lane, lane)}, {name[len(lane) :]}> {name};"
    if cast := re.fullmatch(rf"as_({VECTOR_TYPE}|{SCALAR_TYPE})", name):
        return _BIT_CAST.substitute(device=DEVICE, name=name, type=SIGNED.get(cast[1], cast[1]))
    if ids := _IDS.get(name):
        return f"#define {name}(axis) ((axis) == 0 ? {ids}.x : (axis) == 1 ? {ids}.y : {ids}.z)"
    if name in _GENERIC:
        names, result = _GENERIC[name][0].split(), _GENERIC[name][1]
        types = ", ".join(f"class {each.upper()}" for each in names)
        parameters = ", ".join(f"{each.upper()} {each}" for each in names)
        return f"template <{types}>\n{DEVICE} A {name}({parameters})\n{{ return {result}; }}"
    if found := re.fullmatch(r"c(float|double)_t", name):
        return f"struct alignas(2 * sizeof({found[1]})) {name} {{ {found[1]} real, imag; }};"
    if found := re.fullmatch(rf"c(float|double)_({'|'.join(BASICS)})", name):
        return f"{DEVICE} {basic_function(found[2], found[1], f'c{found[1]}_t')}"
    return None


def needed_by(code: str, preamble: str) -> list[str]:
    """The definitions that `code` needs beyond the preamble, each after those that it uses."""
    definitions, seen = [], set()

    def visit(text: str) -> None:
        for name, bracket in re.findall(r"\b([A-Za-z]\w*)(\(?)", text):
            # These are ordinary words, which may name a variable or a preamble's own function.
            is_other = name in _GENERIC and (not bracket or _defines(preamble + code, name))
            if name not in seen and not is_other:
                seen.add(name)
                if (definition := _definition(name)) is not None:
                    visit(definition)
                    definitions.append(definition)

    visit(code)
    return definitions


def _defines(code: str, function: str) -> bool:
    return re.search(rf"(__device__|#define) [\w\s*]*\b{function}\(", code) is not None
