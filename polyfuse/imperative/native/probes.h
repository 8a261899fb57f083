/* What a segment is built with for a profile. Row 0 is for all that lies outside its nests. */

int clock_gettime(int, i64[2]);
struct { double seconds, runs, flops, bytes; } pf_rows[PF_NESTS + 1];
static int pf_row;

/* The loads, or the stores, of one array since the nest was entered. */
static struct { const char *low, *high; double bytes; } pf_touched[PF_SPANS + 1];

static inline void *pf_touch(int span, const void *element, i64 size) {
  const char *at = element;
  __typeof__(*pf_touched) *own = pf_touched + span;
  own->low = own->bytes && own->low < at ? own->low : at;
  own->high = own->bytes && own->high > at + size ? own->high : at + size;
  own->bytes += size;
  return (void *)element;
}

void pf_enter(int row, int runs) {
  static i64 before[2];
  i64 now[2];
  clock_gettime(1, now);
  pf_rows[pf_row].seconds += now[0] - before[0] + 1e-9 * (now[1] - before[1]);
  before[0] = now[0], before[1] = now[1];
  for (int span = 0; span < PF_SPANS; pf_touched[span++].bytes = 0) {
    const double reach = pf_touched[span].high - pf_touched[span].low, bytes = pf_touched[span].bytes;
    pf_rows[pf_row].bytes += reach < bytes ? reach : bytes;
  }
  pf_rows[pf_row = row].runs += runs;
}
