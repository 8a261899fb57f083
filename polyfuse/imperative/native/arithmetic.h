/* NumPy's arithmetic where C's differs. No operation traps, whatever its operands. */

typedef __INT8_TYPE__ i8; typedef __INT16_TYPE__ i16; typedef __INT32_TYPE__ i32;
typedef __UINT8_TYPE__ u8; typedef __UINT16_TYPE__ u16; typedef __UINT32_TYPE__ u32;
typedef __UINT64_TYPE__ u64; typedef float f32; typedef double f64;
typedef _Complex float c64; typedef _Complex double c128;
/* NumPy's bool is a byte, and may hold any value. */
typedef u8 b8;

#define PF_INLINE static inline __attribute__((always_inline, unused))
#define pf_choose(T, condition, a, b) ({ const T yes = a, no = b; condition ? yes : no; })
/* The compiler would select an operand and then apply the update, a longer chain in a recurrence. */
#define pf_late_choice(T, condition, a, b) ({ T yes = a, no = b; __asm__("" : "+r"(yes)); condition ? yes : no; })
#define pf_unlikely(x) __builtin_expect(!!(x), 0)

#define PF_INTEGER(T, U, IS_SIGNED) \
  PF_INLINE T floor_divide_##T(T a, T b) { \
    if (b == 0 || (IS_SIGNED && b == (T)-1)) return b ? 0 - (U)a : 0; \
    if (IS_SIGNED && __builtin_constant_p(b) && b > 0 && !(b & (b - 1))) return a >> __builtin_ctzll(b); \
    return a / b - (a % b != 0 && (a < 0) != (b < 0)); } \
  PF_INLINE T remainder_##T(T a, T b) { \
    if (b == 0 || (IS_SIGNED && b == (T)-1)) return 0; \
    if (__builtin_constant_p(b) && b > 0 && !(b & (b - 1))) return a & (b - 1); \
    if (!__builtin_constant_p(b) && a >= 0 && a < b) return a; /* As for most of a periodic grid. */ \
    const T r = a % b; return r != 0 && (r < 0) != (b < 0) ? r + b : r; } \
  PF_INLINE T fmod_##T(T a, T b) { return b == 0 || (IS_SIGNED && b == (T)-1) ? 0 : a % b; } \
  PF_INLINE T left_shift_##T(T a, T b) { return (U)b < 8 * sizeof a ? (u64)a << b : 0; } \
  PF_INLINE T right_shift_##T(T a, T b) { return (U)b < 8 * sizeof a ? a >> b : -(a < 0); } \
  static __attribute__((const, noinline, unused)) T power_##T(T a, T b) { \
    u64 result = 1, base = a; \
    for (; b > 0; b >>= 1, base *= base) result *= b & 1 ? base : 1; \
    return result; } \
  PF_INLINE T absolute_##T(T a) { return a < 0 ? 0 - (U)a : a; } \
  PF_INLINE T sign_##T(T a) { return (a > 0) - (a < 0); } \
  PF_INLINE T maximum_##T(T a, T b) { return a > b ? a : b; } \
  PF_INLINE T minimum_##T(T a, T b) { return a < b ? a : b; }
PF_INTEGER(i8, u8, 1) PF_INTEGER(i16, u16, 1) PF_INTEGER(i32, u32, 1) PF_INTEGER(i64, u64, 1)
PF_INTEGER(u8, u8, 0) PF_INTEGER(u16, u16, 0) PF_INTEGER(u32, u32, 0) PF_INTEGER(u64, u64, 0)

PF_INLINE int add_overflows(i64 a, i64 b) { return __builtin_add_overflow(a, b, &a); }
PF_INLINE int subtract_overflows(i64 a, i64 b) { return __builtin_sub_overflow(a, b, &a); }
PF_INLINE int multiply_overflows(i64 a, i64 b) { return __builtin_mul_overflow(a, b, &a); }
PF_INLINE int power_overflows(i64 a, i64 b) {
  for (i64 result = 1; b > 0 && (a > 1 || a < -1); --b)
    if (__builtin_mul_overflow(result, a, &result)) return 1;
  return 0;
}

#if defined(__FMA__) || defined(__aarch64__)
#define pf_multiply_add __builtin_elementwise_fma
#else
#define pf_multiply_add(a, b, c) ((a) * (b) + (c))
#endif

#define PF_FLOAT(T, C, f) \
  PF_INLINE T remainder_##T(T a, T b) { \
    const T r = __builtin_fmod##f(a, b); \
    return r == 0 ? __builtin_copysign##f(0, b) : (r < 0) != (b < 0) ? r + b : r; } \
  PF_INLINE T floor_divide_##T(T a, T b) { \
    if (b == 0) return a / b; \
    const T r = __builtin_fmod##f(a, b), q = (a - r) / b - (r != 0 && (r < 0) != (b < 0)); \
    const T whole = __builtin_floor##f(q); \
    return q == 0 ? __builtin_copysign##f(0, a / b) : whole + (q - whole > (T)0.5); } \
  PF_INLINE i32 truncate##f##_i32(T a) { return a >= (T)-0x1p31 & a < (T)0x1p31 ? a : (T)-0x1p31; } \
  PF_INLINE i64 truncate##f##_i64(T a) { return __builtin_fabs##f(a) < (T)0x1p63 ? (i64)a : -__INT64_MAX__ - 1; } \
  PF_INLINE u64 truncate##f##_u64(T a) { return a >= (T)0x1p63 & a < (T)0x1p64 ? (u64)a : truncate##f##_i64(a); } \
  PF_INLINE T sign_##T(T a) { return a != a ? a : (a > 0) - (a < 0); } \
  PF_INLINE T maximum_##T(T a, T b) { return a > b || a != a ? a : b; } \
  PF_INLINE T minimum_##T(T a, T b) { return a < b || a != a ? a : b; } \
  /* These three round as NumPy's vector code does. */ \
  PF_INLINE C multiply_##C(C a, C b) { \
    const T x = __real__ a, y = __imag__ a, u = __real__ b, v = __imag__ b; \
    return __builtin_complex((T)pf_multiply_add(x, u, -(y * v)), (T)pf_multiply_add(x, v, y * u)); } \
  PF_INLINE T absolute_##C(C a) { \
    const T x = __builtin_fabs##f(__real__ a), y = __builtin_fabs##f(__imag__ a); \
    const T large = maximum_##T(x, y), small = x < y ? x : y, ratio = small / large; \
    const T root = __builtin_sqrt##f(pf_multiply_add(ratio, ratio, (T)1)); \
    return x == __builtin_inf() || y == __builtin_inf() ? __builtin_inf() : large == 0 ? 0 : large * root; } \
  PF_INLINE C divide_##C(C a, C b) { \
    const T x = __real__ a, y = __imag__ a, u = __real__ b, v = __imag__ b; \
    if (u == 0 && v == 0) return __builtin_complex(x / (T)0, y / (T)0); \
    const int is_wide = __builtin_fabs##f(u) >= __builtin_fabs##f(v); \
    const T ratio = is_wide ? v / u : u / v, scale = 1 / (is_wide ? u + v * ratio : v + u * ratio); \
    return is_wide ? __builtin_complex((x + y * ratio) * scale, (y - x * ratio) * scale) \
                   : __builtin_complex((x * ratio + y) * scale, (y * ratio - x) * scale); } \
  /* And these three as Python does. */ \
  PF_INLINE C single_multiply_##C(C a, C b) { \
    const T x = __real__ a, y = __imag__ a, u = __real__ b, v = __imag__ b; \
    return __builtin_complex(x * u - y * v, x * v + y * u); } \
  PF_INLINE T single_absolute_##C(C a) { return __builtin_hypot##f(__real__ a, __imag__ a); } \
  PF_INLINE C single_divide_##C(C a, C b) { \
    const T x = __real__ a, y = __imag__ a, u = __real__ b, v = __imag__ b; \
    const int is_wide = __builtin_fabs##f(u) >= __builtin_fabs##f(v); \
    const T ratio = is_wide ? v / u : u / v, size = is_wide ? u + v * ratio : u * ratio + v; \
    return is_wide ? __builtin_complex((x + y * ratio) / size, (y - x * ratio) / size) \
                   : __builtin_complex((x * ratio + y) / size, (y * ratio - x) / size); } \
  /* It has no branch, so that it runs in vectors. A large power is taken in two halves. */ \
  PF_INLINE C exp_##C(C a) { \
    const T x = __real__ a, y = __imag__ a, half = x > 80 ? x / 2 : x; \
    const T size = __builtin_exp##f(half), rest = x > 80 ? size : 1; \
    const T real = __builtin_cos##f(y) * size * rest, imag = __builtin_sin##f(y) * size * rest; \
    const int is_lost = y - y != 0 && x - x != 0 && x == x; \
    return __builtin_complex(is_lost ? size : real, y == 0 ? y : is_lost && x < 0 ? 0 : imag); } \
  PF_INLINE C power_##C(C a, C b) { \
    const T n = __real__ b; \
    if (b == 0 || a == 0) return b == 0 ? 1 : n > 0 ? 0 : __builtin_complex((T)__builtin_nan(""), (T)__builtin_nan("")); \
    if (__imag__ b != 0 || !(n > -100 && n < 100) || n != (int)n) return __builtin_cpow##f(a, b); \
    C result = 1; \
    for (int rest = n < 0 ? -n : n; rest; rest >>= 1, a = multiply_##C(a, a)) \
      result = rest & 1 ? multiply_##C(result, a) : result; \
    return n < 0 ? divide_##C(1, result) : result; }
PF_FLOAT(f32, c64, f) PF_FLOAT(f64, c128, )

/* Python's math.hypot is rounded correctly, and C's is not. The exact residual corrects the root. */
PF_INLINE f64 rounded_hypot(f64 a, f64 b) {
  a = __builtin_fabs(a), b = __builtin_fabs(b);
  const f64 large = a < b ? b : a, scale = large > 0x1p400 ? 0x1p-600 : large < 0x1p-400 ? 0x1p600 : 1;
  const f64 x = large * scale, y = (a < b ? a : b) * scale, xx = x * x, yy = y * y;
  const f64 root = __builtin_sqrt(xx + yy), square = root * root;
  if (pf_unlikely(!(root > 0 && root < __builtin_inf()))) return a == __builtin_inf() || b == __builtin_inf() ? __builtin_inf() : root;
  const f64 lost = __builtin_fma(x, x, -xx) + __builtin_fma(y, y, -yy) - __builtin_fma(root, root, -square);
  return (root + (xx - square + yy + lost) / (2 * root)) * (1 / scale);
}

/* These call routines of numpy/random/distributions.h, given their addresses and a bitgen_t's. */
PF_INLINE f64 pf_draw_f64(i64 routine, i64 bitgen) { return ((f64 (*)(void *))routine)((void *)bitgen); }
PF_INLINE i64 pf_draw_i64(i64 routine, i64 bitgen, u64 low, u64 span, _Bool is_masked) {
  u64 result;
  ((void (*)(void *, u64, u64, i64, _Bool, u64 *))routine)((void *)bitgen, low, span, 1, is_masked, &result);
  return result;
}

PF_INLINE Block *pf_retain(Block *block) {
  if (block) ++block->users;
  return block;
}

/* An allocation in a loop usually finds its own memory of the last iteration. */
PF_INLINE void *pf_reallocate(Block **owner, double bytes) {
  const Block *own = *owner;
  return own && own->users == 1 && own->size >= bytes ? own->data : pf_allocate(owner, bytes);
}
