"""Macros that use clang's extensions on a CPU, and fall back on plain code elsewhere."""

CONVERT = """\
/* PoCL's convert_* functions may go lane by lane. */
#ifdef __clang__
#define pf_convert(x, type) __builtin_convertvector(x, type)
#else
#define pf_convert(x, type) convert_##type(x)
#endif"""
HAS_MATH_INSTRUCTIONS = "defined(__clang__) && defined(__AVX2__) && defined(__FMA__)"
CALL_BYTES = """\
/* The widest vector that this program and the device's library are sure to pass alike. */
#if !defined(__x86_64__) || defined(__AVX512F__)
#define PF_CALL_BYTES 128
#elif defined(__AVX__)
#define PF_CALL_BYTES 32
#else
#define PF_CALL_BYTES 16
#endif"""
LEAVE_ON_FAILURE = """\
/* After a check that leaves when it fails, the compiler can drop every repetition of it. */
#ifdef __clang__
#define pf_or_leave(passed) ({ if (__builtin_expect(!(passed), 0)) return; 1; })
#define pf_all_or_leave(check, any, type, index, length, status, number, mask) ({ \\
  const type pf_lanes = mask; \\
  if (__builtin_expect(any(pf_lanes & ~check(index, length, status, number, pf_lanes)) != 0, 0)) \\
    return; \\
  pf_lanes; })
#else
#define pf_or_leave(passed) (passed)
#define pf_all_or_leave(check, any, type, index, length, status, number, mask) \\
  check(index, length, status, number, mask)
#endif"""
STREAM, END_STREAMS = "pf_stream", "pf_end_streams()"
CACHE_HINTS = """\
#if defined(__clang__) && defined(__x86_64__)
#define pf_stream(value, place) __builtin_nontemporal_store(value, place)
#define pf_end_streams() __builtin_ia32_sfence()
#define pf_prefetch(address) __builtin_prefetch((const void *)(address))
#else
#define pf_stream(value, place) (*(place) = (value))
#define pf_end_streams()
#define pf_prefetch(address)
#endif"""
OPAQUE = """\
#define pf_hidden(value) ({ __typeof__(value) own = (value); __asm__("" : "+v"(own)); own; })
#if defined(__clang__) && defined(__AVX2__)
#define pf_opaque8 pf_hidden
#else
#define pf_opaque8
#endif
#if defined(__clang__) && defined(__AVX512F__)
#define pf_opaque16 pf_hidden
#else
#define pf_opaque16
#endif"""
WHOLE_STORE = """\
/* From version 22 on, clang turns the store of a select into a masked store, which on AMD's AVX2
   cores takes several times as long. The fence hides the select, and emits no instruction. */
#if __clang_major__ >= 22 && defined(__AVX__) && !defined(__AVX512F__)
#define pf_whole(value) ({ _Pragma("clang fp reassociate(on)") \\
  typedef float bits __attribute__((vector_size(sizeof(value)))); \\
  __builtin_astype(__arithmetic_fence(__builtin_astype(value, bits)), __typeof__(value)); })
#else
#define pf_whole(value) (value)
#endif"""
