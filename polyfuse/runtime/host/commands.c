/* Runs a command buffer, as a built-in function of Python. commands.py says what each command does.
 *
 * It follows threads.c in one translation unit. What is used of Python's C API is declared here.
 */

typedef struct { char head[OBJECT_HEAD_BYTES - sizeof(void *)]; void *type; } Object;
/* NumPy's ABI fixes this start of an array. */
typedef struct {
  Object object;
  char *data;
  int rank;
  const i64 *shape, *strides;
  Object *base, *dtype;
  int flags;
} Array;
typedef struct { char *name; Object *(*function)(Object *, Object *); int flags; char *doc; } Method;

Object *PyObject_GetItem(Object *, Object *), *PyTuple_GetItem(Object *, i64);
Object *PyObject_Vectorcall(Object *, Object *const *, size_t, Object *), *PyLong_FromLong(long);
Object *PyCFunction_NewEx(const Method *, Object *, Object *), *PyErr_NoMemory(void), *Py_NewRef(Object *);
void *PyEval_SaveThread(void), PyEval_RestoreThread(void *), PyErr_Clear(void);
void Py_IncRef(Object *), Py_DecRef(Object *), *aligned_alloc(size_t, size_t), free(void *);
int PyObject_RichCompareBool(Object *, Object *, int), PyErr_CheckSignals(void);
int PyType_IsSubtype(void *, void *);
char *PyBytes_AsString(Object *);
i64 PyObject_Size(Object *);
extern Object _Py_NotImplementedStruct, _Py_NoneStruct, _Py_FalseStruct, PyBytes_Type;

enum { Py_EQ = 2, METH_O = 8, WRITEABLE = 0x400, PAGE_BYTES = 4096 };
enum { FETCH, HOLD, CALL, EXPECT_LENGTH, EXPECT_TYPE, EXPECT_EQUAL, EXPECT_TRUE, EXPECT_ARRAY,
       EXPECT_OWNER, EXPECT_APART, RUN, RETURN };
enum { END, LAUNCH, ZERO, CHECK_STATUS };
enum { VALUES, CONSTANTS, SCRATCH, STATUS, WORK_QUEUES, FIRST_FREE };

typedef struct { Object **objects; char **addresses; void *thread; i64 time, signals_seen; } Frame;

/* Python's handlers, such as that of Ctrl-C, get their turn. */
static int is_interrupted(void *context) {
  Frame *frame = context;
  PyEval_RestoreThread(frame->thread);
  const int raised = PyErr_CheckSignals();
  frame->thread = PyEval_SaveThread(), frame->signals_seen = now();
  return raised;
}

/* As codegen/library/work_stealing.py reads it. In a long launch, balance matters more than visits. */
typedef struct { _Alignas(LINE_BYTES) int visits; int has_rdtscp, is_guided; } WorkQueue;
enum { GUIDED_NS = 100000 };

/* Returns whether it was interrupted. `*ns` is what one thread needs, going by the last run. */
static int launch(Frame *frame, const i64 *fields) {
  i64 *const ns = (i64 *)fields[1];
  const i64 most = fields[2], count = fields[3], start = frame->time;
  const int is_long = *ns / most > LONG_NS;
  void *arguments[count + 1];
  const Job job = {(Entry)fields[0], arguments, is_long ? most : take_workers(most, *ns, start)};
  WorkQueue queues[job.groups];
  for (int n = 0; n < job.groups; ++n)
    queues[n] = (WorkQueue){.is_guided = *ns / job.groups < GUIDED_NS};
  frame->addresses[WORK_QUEUES] = job.groups > 1 ? (char *)queues : 0;
  for (i64 n = 0; n < count; ++n)
    arguments[n] = (void *)((i64)frame->addresses[fields[4 + 2 * n]] + fields[5 + 2 * n]);

  i64 busy = 0;
  if (is_long) {
    if (run_interruptibly(&job, is_interrupted, frame))
      return 1;
  } else if (job.groups > 1)
    busy = run_on_pool(&job, start);
  else
    run_group(&job, 0);
  frame->time = now();
  *ns = (busy ? busy : frame->time - start) * job.groups;
  return frame->time - frame->signals_seen > LONG_NS && is_interrupted(frame);
}

/* One block is kept from call to call, since fresh memory takes a page fault for each page. */
static struct Block { char *memory; i64 size; } idle_scratch;

static struct Block take_scratch(i64 size) {
  struct Block block = idle_scratch;
  idle_scratch = (struct Block){0};
  if (block.size >= size)
    return block;
  free(block.memory);
  size = (size + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
  return (struct Block){aligned_alloc(PAGE_BYTES, size), size};
}

/* Runs the commands that need no GIL. Returns where they end, or null if there is an exception. */
static const i64 *run(Frame *frame, const i64 *command, i64 scratch_bytes) {
  const struct Block scratch = scratch_bytes ? take_scratch(scratch_bytes) : (struct Block){0};
  if (scratch_bytes && !scratch.memory)
    return (void *)PyErr_NoMemory();
  int status = 0;
  frame->addresses[SCRATCH] = scratch.memory, frame->addresses[STATUS] = (char *)&status;
  frame->thread = PyEval_SaveThread();
  frame->time = frame->signals_seen = now();
  while (command && *command != END && !(*command == CHECK_STATUS && status)) {
    const i64 *fields = command + 2;
    if (*command == ZERO)
      memset(frame->addresses[fields[0]] + fields[1], 0, fields[2]);
    command = *command == LAUNCH && launch(frame, fields) ? 0 : fields + command[1];
  }
  PyEval_RestoreThread(frame->thread);
  if (scratch_bytes)
    free(idle_scratch.memory), idle_scratch = scratch;
  if (!command || *command == END)
    return command ? command + 2 : 0;
  Object *number = PyLong_FromLong(status);
  if (number)
    Py_DecRef(PyObject_Vectorcall((Object *)command[2], &number, 1, 0)), Py_DecRef(number);
  return 0;
}

static int is_like(const Array *array, const i64 *fields) {
  const i64 rank = fields[3], *shape = fields + 4, *strides = shape + rank;
  if (array->rank != rank || (array->flags & WRITEABLE) != fields[1] ||
      (i64)array->data & (fields[2] - 1))
    return 0;
  for (i64 axis = 0; axis < rank; ++axis)
    if (array->shape[axis] != shape[axis] || array->strides[axis] != strides[axis])
      return 0;
  Object *dtype = (Object *)fields[0];
  return array->dtype == dtype || PyObject_RichCompareBool(array->dtype, dtype, Py_EQ) == 1;
}

static void *array_type;

static int is_array(const Object *value) {
  return value->type == array_type || PyType_IsSubtype(value->type, array_type);
}

/* The type of what holds an array's memory, or null if an array does. */
static void *owner_type(const Object *value) {
  while (value && is_array(value))
    value = ((const Array *)value)->base;
  return value ? value->type : 0;
}

static int is_as_expected(const Frame *frame, i64 command, const i64 *fields) {
  Object *const value = frame->objects[fields[0]];
  char *const *at = frame->addresses;
  switch (command) {
  case EXPECT_LENGTH: return PyObject_Size(value) == fields[1];
  case EXPECT_TYPE: return value->type == (void *)fields[1];
  case EXPECT_EQUAL: return PyObject_RichCompareBool(value, (Object *)fields[1], Py_EQ) == 1;
  case EXPECT_TRUE: return value != &_Py_NoneStruct && value != &_Py_FalseStruct;
  case EXPECT_ARRAY: return is_like((Array *)value, fields + 1);
  case EXPECT_OWNER: return (owner_type(value) == (void *)fields[1]) == fields[2];
  default: /* EXPECT_APART */
    return at[fields[0]] + fields[2] <= at[fields[3]] + fields[4] ||
           at[fields[3]] + fields[5] <= at[fields[0]] + fields[1];
  }
}

static Object *call(const Frame *frame, const i64 *fields, i64 count) {
  Object *arguments[count + 1];
  for (i64 n = 0; n < count; ++n)
    arguments[n] = frame->objects[fields[1 + n]];
  return PyObject_Vectorcall((Object *)fields[0], arguments, count, 0);
}

static char *address_of(Object *value) {
  if (is_array(value))
    return ((Array *)value)->data;
  return value->type == &PyBytes_Type ? PyBytes_AsString(value) : 0;
}

static Object *interpret(Object *self, Object *values) {
  const i64 *command = (const i64 *)PyBytes_AsString(PyTuple_GetItem(self, 0));
  const i64 slots = *command++;
  Object *objects[slots], *result = 0;
  char *addresses[slots];
  Frame frame = {objects, addresses};
  objects[VALUES] = values, addresses[CONSTANTS] = PyBytes_AsString(PyTuple_GetItem(self, 1));
  i64 filled = FIRST_FREE;
  while (command && !result) {
    const i64 kind = command[0], length = command[1], *fields = command + 2;
    command = fields + length;
    if (kind == RUN)
      command = run(&frame, command, fields[0]);
    else if (kind == RETURN)
      result = objects[fields[0]];
    else if (kind <= CALL) {
      Object *made = kind == CALL   ? call(&frame, fields, length - 1)
                     : kind == HOLD ? Py_NewRef((Object *)fields[0])
                                    : PyObject_GetItem(objects[fields[0]], (Object *)fields[1]);
      if (made)
        objects[filled] = made, addresses[filled++] = address_of(made);
      else if (kind == FETCH)
        PyErr_Clear(), result = &_Py_NotImplementedStruct;
      else
        command = 0;
    } else if (!is_as_expected(&frame, kind, fields))
      PyErr_Clear(), result = &_Py_NotImplementedStruct;
  }
  Py_IncRef(result);
  while (filled > FIRST_FREE)
    Py_DecRef(objects[--filled]);
  return result;
}

/* `program` is a tuple: the commands, the constants, and all the objects that they point to. */
Object *pf_host_bind(Object *program, void *ndarray) {
  static const Method method = {"run", interpret, METH_O};
  array_type = ndarray;
  return PyCFunction_NewEx(&method, program, 0);
}
