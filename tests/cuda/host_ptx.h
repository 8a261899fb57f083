// The PTX instructions that appear in asm statements. Each takes its operands in the order in which
// the instruction lists them.
//
// The places of the fragments' elements are the formulas of NVIDIA's "PTX ISA", in the sections on
// the matrix fragments of mma.m16n8k16 and mma.m16n8k32, and on ldmatrix. They share nothing with
// the generator. test_fragments.py compares them with the layouts of CUTLASS.

extern "C" { int bank_conflicts; }  // How many accesses of 8 x 16 bytes took more than one pass.

static char shared_origin alignas(128);
#define __cvta_generic_to_shared(pointer) ((const char *)(pointer) - &shared_origin)

namespace ptx {

using emulator::running, emulator::WARP;
typedef unsigned int u32;
#ifdef __aarch64__
typedef __fp16 half;
#else
typedef _Float16 half;
#endif

static void cvt_f32_f16(float &a, unsigned short bits) { a = __builtin_bit_cast(half, bits); }
static void cvt_rn_f16_f64(unsigned short &bits, double a) { bits = __builtin_bit_cast(short, (half)a); }
static void cvt_rn_f16_f32(unsigned short &bits, float a) { cvt_rn_f16_f64(bits, a); }

static char *in_shared(u32 address)
{
  if (address % 16)
    emulator::fault = emulator::MISALIGNED_ADDRESS;
  return &shared_origin + (int)address;
}

static void count_conflicts(const u32 *eight)
{
  for (int a = 0; a < 8; ++a)
    for (int b = 0; b < a; ++b)
      if (eight[a] != eight[b] && eight[a] % 128 == eight[b] % 128)
        return (void)++bank_conflicts;
}

// Threads 8*n to 8*n + 7 give the rows of matrix n. Four neighbours then share each row.
template <bool Transposed, class... Registers> void load_matrices(u32 address, Registers &...into)
{
  const u32 *rows = emulator::exchange(address, __LINE__), lane = running % WARP;
  u32 *const registers[] = {&into...};
  for (u32 *each : registers) {
    *each = 0;
    for (u32 n = 0; n < 2; ++n) {
      const u32 row = lane / 4, column = 2 * (lane % 4) + n;
      const auto *elements = (const unsigned short *)in_shared(rows[Transposed ? column : row]);
      *each |= (u32)elements[Transposed ? row : column] << 16 * n;
    }
    lane ? void() : count_conflicts(rows);
    rows += 8;
  }
}

#define LDMATRIX(suffix, transposed) \
  static void ldmatrix_sync_aligned_m8n8_x2##suffix(u32 &a, u32 &b, u32 address) \
  { load_matrices<transposed>(address, a, b); } \
  static void ldmatrix_sync_aligned_m8n8_x4##suffix(u32 &a, u32 &b, u32 &c, u32 &d, u32 address) \
  { load_matrices<transposed>(address, a, b, c, d); }
LDMATRIX(_shared_b16, false) LDMATRIX(_trans_shared_b16, true)

struct Place { int row, column; };

// Where element i of a thread's fragment lies in its matrix. B is depth x columns.
extern "C" Place place_in_fragment(char matrix, int depth, int lane, int i)
{
  const int group = lane >> 2, member = lane % 4;
  if (matrix == 'C')
    return {i < 2 ? group : group + 8, member * 2 + (i & 1)};
  if (matrix == 'A' && depth == 16)
    return {i < 2 || (4 <= i && i < 6) ? group : group + 8, member * 2 + (i & 1) + (i < 4 ? 0 : 8)};
  if (matrix == 'A')
    return {i < 4 || (8 <= i && i < 12) ? group : group + 8, member * 4 + (i & 3) + (i < 8 ? 0 : 16)};
  if (depth == 16)
    return {member * 2 + (i & 1) + (i < 2 ? 0 : 8), group};
  return {member * 4 + (i & 3) + (i < 4 ? 0 : 16), group};
}

struct bf16 {
  unsigned short bits;
  operator float() const { return __builtin_bit_cast(float, (u32)bits << 16); }
};
struct Fragments { u32 a[4], b[2]; };

template <class A, class B, class Total, class Sum>
void multiply(Total *const (&d)[4], const Fragments &own, const Total (&c)[4])
{
  const int depth = 32 / sizeof(A);
  const Fragments *all = emulator::exchange(own, __LINE__);
  // A warp's threads run in turn, so the first to get here unpacks the matrices for them all.
  static Sum a[16][32], b[32][8];
  static unsigned arrived;
  for (int lane = 0; arrived % WARP == 0 && lane < WARP; ++lane)
    for (int i = 0; i < depth / 2; ++i) {
      const Place left = place_in_fragment('A', depth, lane, i);
      const Place right = place_in_fragment('B', depth, lane, i);
      a[left.row][left.column] = ((const A *)all[lane].a)[i];
      if (i < depth / 4)
        b[right.row][right.column] = ((const B *)all[lane].b)[i];
    }
  ++arrived;
  for (int i = 0; i < 4; ++i) {
    const Place place = place_in_fragment('C', depth, running % WARP, i);
    Sum total = c[i];
    for (int k = 0; k < depth; ++k)
      total += a[place.row][k] * b[k][place.column];
    *d[i] = total;
  }
}

#define MMA(name, A, B, Total, Sum) \
  static void mma_sync_aligned_##name(Total &d0, Total &d1, Total &d2, Total &d3, u32 a0, u32 a1, \
      u32 a2, u32 a3, u32 b0, u32 b1, Total c0, Total c1, Total c2, Total c3) \
  { multiply<A, B, Total, Sum>({&d0, &d1, &d2, &d3}, {{a0, a1, a2, a3}, {b0, b1}}, {c0, c1, c2, c3}); }
MMA(m16n8k16_row_col_f32_f16_f16_f32, half, half, float, double)
MMA(m16n8k16_row_col_f32_bf16_bf16_f32, bf16, bf16, float, double)
MMA(m16n8k32_row_col_s32_s8_s8_s32, signed char, signed char, int, long long)
MMA(m16n8k32_row_col_s32_s8_u8_s32, signed char, unsigned char, int, long long)
MMA(m16n8k32_row_col_s32_u8_s8_s32, unsigned char, signed char, int, long long)
MMA(m16n8k32_row_col_s32_u8_u8_s32, unsigned char, unsigned char, int, long long)

// An asynchronous copy leaves junk at once, and its data only when its thread waits for it.
struct Copy { char *target; const void *source; };
static const unsigned MAX_COPIES = 64;
static Copy copies[emulator::MAX_THREADS][MAX_COPIES];
static unsigned copies_started[emulator::MAX_THREADS];

static void cp_async_cg_shared_global(u32 address, const void *source, int size)
{
  if (size != 16 || copies_started[running] == MAX_COPIES)
    return (void)(emulator::fault = emulator::BAD_CONFIGURATION);
  if ((unsigned long long)source % 16)
    emulator::fault = emulator::MISALIGNED_ADDRESS;
  copies[running][copies_started[running]++] = {in_shared(address), source};
  __builtin_memset(in_shared(address), 0xff, size);
}

static void cp_async_wait_all()
{
  for (unsigned &n = copies_started[running]; n; --n)
    memcpy(copies[running][n - 1].target, copies[running][n - 1].source, 16);
}

}  // namespace ptx
