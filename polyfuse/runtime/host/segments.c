/* Calls a segment from Python, and serves it while it runs.
 *
 * It follows the host launcher's threads.c and commands.c in one translation unit.
 */

Object *PyList_New(i64), *PyList_GetItem(Object *, i64), *PyLong_FromLongLong(long long);
Object *PyLong_FromUnsignedLongLong(unsigned long long), *PyFloat_FromDouble(double);
Object *PyComplex_FromDoubles(double, double), *PyNumber_Long(Object *), *PyNumber_Index(Object *);
Object *PyCapsule_New(void *, const char *, void (*)(Object *)), *PyErr_Occurred(void);
Object *PyObject_CallOneArg(Object *, Object *), *Py_BuildValue(const char *, ...);
void *PyCapsule_GetPointer(Object *, const char *), *PyLong_AsVoidPtr(Object *);
int PyList_Append(Object *, Object *), PyObject_IsTrue(Object *), madvise(void *, size_t, int);
long long PyLong_AsLongLong(Object *);
unsigned long long PyLong_AsUnsignedLongLong(Object *);
double PyFloat_AsDouble(Object *), PyComplex_RealAsDouble(Object *), PyComplex_ImagAsDouble(Object *);
void *malloc(size_t), *realloc(void *, size_t), *memcpy(void *, const void *, size_t);
void PyErr_Fetch(Object **, Object **, Object **), PyErr_NormalizeException(Object **, Object **, Object **);
int PyException_SetTraceback(Object *, Object *);
int PyGILState_Ensure(void);
void PyGILState_Release(int);
extern Object PyComplex_Type;

/* The slots of NumPy's C API, which its ABI fixes. */
enum { NUMPY_DESCR_FROM_TYPE = 45, NUMPY_NEW_FROM_DESCR = 94, NUMPY_SET_BASE = 282 };
static void **numpy_api;

typedef struct { Word *words; i64 length, room; } Log;
struct Call { Frame frame; Object *launch; i64 cores, words, polled, has_raised; _Atomic i64 skips; Log log; };

/* Memory */

enum { LARGE_BYTES = 128 << 10, HUGE_PAGE_BYTES = 2 << 20, MADV_HUGEPAGE = 14 };
enum { KEPT_BLOCKS = 32, KEPT_BYTES = 64 << 20 };

/* Fresh memory takes a page fault for each page, so the last few large blocks are kept. */
static _Atomic(Block *) kept_blocks[KEPT_BLOCKS];
static _Atomic i64 kept_bytes;
static _Atomic u32 large_blocks_made, blocks_evicted;

static Block *take_kept(int slot) {
  Block *block = kept_blocks[slot] ? __c11_atomic_exchange(kept_blocks + slot, 0, __ATOMIC_ACQ_REL) : 0;
  if (block)
    kept_bytes -= block->size;
  return block;
}

/* Python keeps the largest for a moment, and lets the system take them back meanwhile. */
static Object *make_huge_block;

static Block *leased_block(i64 size) {
  const int state = PyGILState_Ensure();
  Object *bytes = PyLong_FromLongLong(size), *lease = bytes ? PyObject_CallOneArg(make_huge_block, bytes) : 0;
  Block *block = lease ? malloc(sizeof *block) : 0;
  if (block)
    *block = (Block){.size = size, .data = ((Array *)lease)->data, .lease = lease};
  else
    PyErr_Clear(), Py_DecRef(lease);
  Py_DecRef(bytes), PyGILState_Release(state);
  return block;
}

static void keep_or_free(Block *block) {
  const i64 size = block->size;
  if (block->lease) {
    const int state = PyGILState_Ensure();
    Py_DecRef(block->lease), PyGILState_Release(state);
  }
  for (int turn = 0; size >= LARGE_BYTES && size <= KEPT_BYTES && turn < 2 * KEPT_BLOCKS; ++turn) {
    Block *none = 0;
    const int slot = turn < KEPT_BLOCKS ? turn : blocks_evicted++ % KEPT_BLOCKS;
    if (turn >= KEPT_BLOCKS)
      free(take_kept(slot));
    if (kept_bytes + size <= KEPT_BYTES &&
        __c11_atomic_compare_exchange_strong(kept_blocks + slot, &none, block, __ATOMIC_ACQ_REL, __ATOMIC_RELAXED))
      return (void)(kept_bytes += size);
  }
  free(block);
}

void pf_release(Block *block) {
  if (block && --block->users == 0)
    keep_or_free(block);
}

static Block *new_block(i64 size) {
  if (size > KEPT_BYTES)
    return leased_block(size);
  for (int slot = 0; size >= LARGE_BYTES && slot < KEPT_BLOCKS; ++slot) {
    Block *block = take_kept(slot);
    if (block && block->size >= size && block->size <= size + size / 4)
      return block;
    if (block)
      keep_or_free(block);
  }
  /* Arrays that start at the same place in a page would compete for the sets of the caches. */
  const i64 shift = size < LARGE_BYTES ? 0 : large_blocks_made++ % 16 * 4 * LINE_BYTES;
  Block *block = malloc(sizeof *block + LINE_BYTES + shift + size);
  if (!block)
    return 0;
  block->data = (char *)((i64)(block + 1) + LINE_BYTES - 1 & -LINE_BYTES) + shift;
  block->size = size, block->object = block->lease = 0;
  if (size >= 2 * HUGE_PAGE_BYTES)
    madvise((void *)((i64)block->data + PAGE_BYTES & -PAGE_BYTES), size - PAGE_BYTES, MADV_HUGEPAGE);
  return block;
}

void *pf_allocate(Block **owner, double bytes) {
  pf_release(*owner);
  *owner = bytes < 0x1p53 ? new_block(bytes > 0 ? bytes : 0) : 0;
  return *owner ? (*owner)->users = 1, (*owner)->data : 0;
}

static int bounds(const Block *block, int rank, int size, char **low, char **high) {
  *low = block->data, *high = block->data + size;
  for (int axis = 0; axis < rank; ++axis) {
    if (!block->shape[axis])
      return 0;
    *(block->strides[axis] < 0 ? low : high) += block->strides[axis] * (block->shape[axis] - 1);
  }
  return 1;
}

int pf_are_apart(const Block *a, int rank_a, int size_a, const Block *b, int rank_b, int size_b) {
  char *low_a, *high_a, *low_b, *high_b;
  return !bounds(a, rank_a, size_a, &low_a, &high_a) || !bounds(b, rank_b, size_b, &low_b, &high_b) ||
         high_a <= low_b || high_b <= low_a;
}

/* Messages */

static void release_capsule(Object *capsule) { pf_release(PyCapsule_GetPointer(capsule, 0)); }

/* It takes over the message's count of the block. An argument comes back as the same object. */
static Object *array_from(const Word *fields) {
  Block *block = fields[0].block;
  const i64 rank = fields[3].integer, *shape = &fields[4].integer, *strides = shape + rank;
  const Array *given = block ? block->object : 0;
  if (!block)
    return Py_NewRef(&_Py_NoneStruct);
  Object *(*dtype_of)(int) = numpy_api[NUMPY_DESCR_FROM_TYPE];
  Object *dtype = dtype_of(fields[2].integer);
  int is_same = given && given->data == fields[1].pointer && given->rank == rank &&
                PyObject_RichCompareBool(given->dtype, dtype, Py_EQ) == 1;
  for (i64 axis = 0; is_same && axis < rank; ++axis)
    is_same = given->shape[axis] == shape[axis] && (given->strides[axis] == strides[axis] || shape[axis] < 2);
  if (is_same)
    return Py_DecRef(dtype), Py_NewRef(block->object);
  Object *base = given ? Py_NewRef(block->object) : PyCapsule_New(block, 0, release_capsule);
  Object *(*make)(void *, Object *, int, const i64 *, const i64 *, void *, int, Object *) = numpy_api[NUMPY_NEW_FROM_DESCR];
  int (*set_base)(Object *, Object *) = numpy_api[NUMPY_SET_BASE];
  const int flags = given ? given->flags & WRITEABLE : WRITEABLE;
  Object *array = base ? make(array_type, dtype, rank, shape, strides, fields[1].pointer, flags, 0) : 0;
  if (!array)
    return Py_DecRef(base), (Object *)0;
  return set_base(array, base) ? Py_DecRef(array), (Object *)0 : array;
}

static const Word *next_value(const Word *value) {
  return value + (value->integer == PF_ARRAY ? 5 + 2 * value[4].integer : 2 + (value->integer == PF_COMPLEX));
}

/* A list of the values, and then the number. */
static Object *decoded(const Word *message, int number) {
  Object *list = PyList_New(0);
  for (int is_last = 0; list && !is_last;) {
    const i64 kind = message++->integer;
    Object *value = kind == PF_END        ? (is_last = 1, PyLong_FromLong(number))
                    : kind == PF_SIGNED   ? PyLong_FromLongLong(message->integer)
                    : kind == PF_UNSIGNED ? PyLong_FromUnsignedLongLong(message->integer)
                    : kind == PF_REAL     ? PyFloat_FromDouble(message->real)
                    : kind == PF_COMPLEX  ? PyComplex_FromDoubles(message[0].real, message[1].real)
                                          : array_from(message);
    message = next_value(message - 1);
    if (!value || PyList_Append(list, value))
      Py_DecRef(list), list = 0;
    Py_DecRef(value);
  }
  return list;
}

int pf_launch(Call *call, int number, const Word *message) {
  PyEval_RestoreThread(call->frame.thread);
  Object *values = decoded(message, number), *result = values ? PyObject_CallOneArg(call->launch, values) : 0;
  const int status = result ? PyObject_IsTrue(result) : PF_RAISED;
  Py_DecRef(values), Py_DecRef(result);
  call->frame.thread = PyEval_SaveThread();
  return status;
}

int pf_log(Call *call, const Word *message) {
  Log *log = &call->log;
  if (log->length + call->words > log->room) {
    const i64 room = 2 * log->room + 64 * call->words;
    Word *words = realloc(log->words, room * sizeof *words);
    if (!words)
      return 0;
    log->words = words, log->room = room;
  }
  const Word *end = message;
  while (end->integer != PF_END)
    end = next_value(end);
  memcpy(log->words + log->length, message, (end - message + 1) * sizeof *message);
  return log->length += end - message, 1;
}

/* The pending exception as the one value of ending 0, so that Python can first save the log's items. */
static Object *caught(void) {
  Object *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback), PyErr_NormalizeException(&type, &error, &traceback);
  if (traceback)
    PyException_SetTraceback(error, traceback);
  Object *result = Py_BuildValue("[Ni]", error, 0);
  return Py_DecRef(type), Py_DecRef(traceback), result;
}

/* The log's values go last in the result, as one list. Without a result, its arrays are released. */
static Object *with_log(Object *result, Log log) {
  for (const Word *value = log.words; !result && value < log.words + log.length; value = next_value(value))
    if (value->integer == PF_ARRAY)
      pf_release(value[1].block);
  Object *values = result ? decoded(log.words, 0) : 0;
  if (!values || PyList_Append(result, values))
    Py_DecRef(result), result = 0;
  return Py_DecRef(values), free(log.words), result;
}

/* Random numbers */

double log(double);
typedef struct { void *state, *next_uint64, *next_uint32; double (*next_double)(void *); void *next_raw, *address;
                 int has_spare; double spare; } LegacyState;

/* Marsaglia's polar method gives two numbers, of which NumPy keeps the first for the next call. */
double pf_polar_normal(i64 bitgen) {
#pragma STDC FP_CONTRACT OFF
  LegacyState *own = (LegacyState *)bitgen;
  double result = own->spare;
  own->spare = 0;
  for (own->has_spare = !own->has_spare; own->has_spare;) {
    const double u = 2 * own->next_double(own->state) - 1, v = 2 * own->next_double(own->state) - 1;
    const double square = u * u + v * v;
    if (0 < square && square < 1) {
      const double scale = __builtin_elementwise_sqrt(-2 * log(square) / square);
      own->spare = scale * u, result = scale * v;
      break;
    }
  }
  return result;
}

/* Signals and threads */

enum { POLL_NS = 1000000, MOST_SKIPS = 4096, CHUNKS_PER_GROUP = 8, CHUNK_NS = 5000, SAVED_BYTES_PER_NS = 16 };

static int has_raised(Call *call, i64 time) {
  Frame *frame = &call->frame;
  frame->signals_seen = frame->signals_seen ? frame->signals_seen : time;
  if (!call->has_raised && time - frame->signals_seen > LONG_NS)
    call->has_raised = is_interrupted(frame);
  return call->has_raised;
}

/* Each group starts on a range of its own, which keeps its data in its cache from run to run. */
typedef struct { _Alignas(LINE_BYTES) _Atomic i64 next; i64 stop, failed_at; int status; } Share;
typedef struct {
  Call *call;
  const SharedLoop *loop;
  i64 size;
  Share *shares;
  Word *messages;
  _Atomic i64 first_failure;
  _Atomic u32 running;
} Sharing;

/* The chunk that this thread is in, if any. */
static _Thread_local struct { Sharing *all; i64 start; } current;

i64 pf_poll(Call *call) {
  if (current.all && current.start > current.all->first_failure)
    return -1;
  if (current.all && group_id)
    return call->skips;
  const i64 time = now(), skips = call->skips;
  const i64 next = call->polled && time - call->polled > POLL_NS ? 0 : skips < MOST_SKIPS ? 2 * skips + 1 : skips;
  if (next != skips)
    call->skips = next;
  call->polled = time;
  return has_raised(call, time) ? -1 : next;
}

static void fail(Sharing *all, int id, int status, i64 at) {
  all->shares[id].status = status, all->shares[id].failed_at = at;
  for (i64 first = all->first_failure; at < first;)
    if (__c11_atomic_compare_exchange_weak(&all->first_failure, &first, at, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
      break;
}

/* Only the caller sees signals, and a worker may be in a loop that never ends. */
static void watch_workers(Sharing *all) {
  for (i64 began = now(), time, running; (running = all->running); relax())
    if (has_raised(all->call, time = now()))
      return fail(all, 0, PF_RAISED, -__INT64_MAX__);
    else if (time - began > SPIN_NS)
      syscall(SYS_futex, &all->running, FUTEX_WAIT, (u32)running, (i64[2]){0, SPIN_NS});
}

static void run_shares(void *const *arguments) {
  Sharing *all = arguments[0];
  const int id = group_id, groups = group_count, is_watched = id && all->loop->may_not_end;
  const __typeof__(current) outer = current; /* A signal's handler may call another segment. */
  Share *own = all->shares + id;
  Word message[all->call->words];
  if (is_watched)
    ++all->running;
  for (int turn = 0; turn < groups; ++turn) {
    Share *share = all->shares + (id + turn) % groups;
    while (share->next < share->stop) {
      const i64 start = (share->next += all->size) - all->size;
      if (start >= share->stop || start > all->first_failure)
        break;
      const i64 stop = share->stop - start < all->size ? share->stop : start + all->size;
      current.all = all, current.start = start;
      const int status = all->loop->chunk(all->loop->shared, start, stop, message);
      if (!id && has_raised(all->call, now()))
        fail(all, id, PF_RAISED, -__INT64_MAX__);
      else if (status && (!own->status || start < own->failed_at)) {
        memcpy(all->messages + id * all->call->words, message, sizeof message);
        fail(all, id, status, start);
      }
    }
  }
  current = outer;
  if (is_watched)
    --all->running;
  else if (!id)
    watch_workers(all);
}

static int run_in_shares(Call *call, const SharedLoop *loop, int groups, i64 ns, i64 began, Word *message) {
  const i64 count = loop->stop - loop->start, most = (groups + ns / LONG_NS) * CHUNKS_PER_GROUP;
  i64 each = (ns / CHUNK_NS < most ? ns / CHUNK_NS : most) / groups;
  each = groups == 1 && ns < LONG_NS || each < 1 ? 1 : each;
  Share shares[groups];
  Word messages[groups * call->words];
  const i64 size = (count + groups * each - 1) / (groups * each);
  Sharing all = {call, loop, size, shares, messages, __INT64_MAX__};
  for (int n = 0; n < groups; ++n)
    shares[n] = (Share){loop->start + count * n / groups, loop->start + count * (n + 1) / groups};
  void *const arguments[] = {&all};
  const Job job = {run_shares, arguments, groups};
  const i64 busy = groups > 1 ? run_on_pool(&job, began) : (run_group(&job, 0), now() - began);
  *loop->pace = busy * groups / loop->work;
  int first = 0;
  for (int n = 1; n < groups; ++n)
    if (shares[n].status && (!shares[first].status || shares[n].failed_at < shares[first].failed_at))
      first = n;
  if (shares[first].status)
    memcpy(message, messages + first * call->words, call->words * sizeof *message);
  return shares[first].status;
}

static _Thread_local int is_rerun;

int pf_is_rerun(void) { return is_rerun; }

int pf_share(Call *call, const SharedLoop *loop, Word *message) {
  const i64 count = loop->stop - loop->start;
  const double expected = loop->work * *loop->pace;
  const i64 ns = expected < 1e15 ? expected : 1e15;
  i64 bytes = 0;
  for (const Span *span = loop->saved; span->data; ++span)
    bytes += span->bytes;
  const int pays = ns > bytes / SAVED_BYTES_PER_NS * 4 || loop->has_copies;
  Block *copy = 0;
  if (bytes && pays && count > 1 && !pf_allocate(&copy, bytes))
    return PF_NO_MEMORY;
  char *at = copy ? copy->data : 0;
  for (const Span *span = loop->saved; copy && span->data; at += span++->bytes)
    memcpy(at, span->data, span->bytes);
  const i64 began = now();
  const int groups = pays ? take_workers(count < call->cores ? count : call->cores, ns, began) : 1;
  int status = run_in_shares(call, loop, groups, ns, began, message);
  if (status > 0 && copy) {
    at = copy->data;
    for (const Span *span = loop->saved; span->data; at += span++->bytes)
      memcpy(span->data, at, span->bytes);
    is_rerun = 1, status = loop->chunk(loop->shared, loop->start, loop->stop, message), is_rerun = 0;
  }
  pf_release(copy);
  return status;
}

/* The call */

static int encode(char kind, Object *value, Word *words, Block *block) {
  const Array *array = (Array *)value;
  if (kind == 'a') {
    *block = (Block){(i64)1 << 60, 0, array->data, value, 0, array->shape, array->strides};
    words->block = block;
  } else if (kind == 'f')
    words->real = PyFloat_AsDouble(value);
  else {
    Object *plain = kind == 'c' ? PyObject_CallOneArg(&PyComplex_Type, value) : PyNumber_Index(value);
    if (plain && kind == 'c')
      words[0].real = PyComplex_RealAsDouble(plain), words[1].real = PyComplex_ImagAsDouble(plain);
    else if (plain)
      words->integer = kind == 'u' ? PyLong_AsUnsignedLongLong(plain) : PyLong_AsLongLong(plain);
    Py_DecRef(plain);
  }
  return !PyErr_Occurred();
}

/* It takes the list of leaves, and returns a decoded message, or None if a guard has failed. */
static Object *call_segment(Object *self, Object *leaves) {
  const i64 *settings = (const i64 *)PyBytes_AsString(PyTuple_GetItem(self, 0));
  const char *kinds = PyBytes_AsString(PyTuple_GetItem(self, 1));
  const i64 count = PyObject_Size(leaves);
  int (*segment)(Call *, const Word *, Word *) = (void *)settings[0];
  Call call = {.launch = PyTuple_GetItem(self, 2), .cores = settings[1], .words = settings[2]};
  Word arguments[2 * count + 1], message[call.words];
  Block blocks[count + 1];
  for (i64 n = 0; n < count; ++n)
    if (!encode(kinds[n], PyList_GetItem(leaves, n), arguments + 2 * n, blocks + n))
      return PyErr_Clear(), Py_NewRef(&_Py_NoneStruct);
  call.frame.thread = PyEval_SaveThread();
  const int status = segment(&call, arguments, message);
  PyEval_RestoreThread(call.frame.thread);
  if (status == PF_MISS)
    return Py_NewRef(&_Py_NoneStruct);
  Object *result = status > 0 ? decoded(message, status) : status == PF_NO_MEMORY ? PyErr_NoMemory() : 0;
  return call.log.words ? with_log(status == PF_RAISED ? caught() : result, call.log) : result;
}

/* `segment` is a tuple: its settings, the kinds of its leaves, what launches a kernel, and its code. */
Object *pf_host_bind_segment(Object *segment, void *ndarray, Object *api, Object *large_block) {
  static const Method method = {"segment", call_segment, METH_O};
  array_type = ndarray, numpy_api = PyCapsule_GetPointer(api, 0);
  make_huge_block = large_block;
  return PyCFunction_NewEx(&method, segment, 0);
}
