/* Runs a launch on the calling thread, with the help of whichever workers turn up.
 *
 * A launch starts one group for each thread, and the groups steal each other's work. The caller is
 * group 0, so it can finish alone: it waits only for workers that have already joined in.
 *
 * Users need no system headers, so what is used of libc is declared here.
 */

typedef __UINT32_TYPE__ u32;
typedef __SIZE_TYPE__ size_t;
typedef struct { i64 words[16]; } opaque; /* Room for a sigset_t, cpu_set_t or pthread_attr_t. */

void *memset(void *, int, size_t);
long syscall(long, ...);
int sched_yield(void), sched_getcpu(void), clock_gettime(int, i64[2]), sigfillset(opaque *);
int sched_getaffinity(int, size_t, opaque *), sched_setaffinity(int, size_t, const opaque *);
int pthread_attr_init(opaque *), pthread_attr_destroy(opaque *);
int pthread_attr_setstacksize(opaque *, size_t), pthread_sigmask(int, const opaque *, opaque *);
int pthread_create(void **, const opaque *, void *(*)(void *), void *), pthread_detach(void *);
void *pthread_self(void);
int pthread_setname_np(void *, const char *);
int pthread_join(void *, void **), pthread_cancel(void *), pthread_setcanceltype(int, int *);

enum { CLOCK_MONOTONIC = 1, SIG_SETMASK = 2, FUTEX_WAIT = 128, FUTEX_WAKE = 129 };
enum { PTHREAD_CANCEL_DEFERRED, PTHREAD_CANCEL_ASYNCHRONOUS };
#ifdef __x86_64__
enum { SYS_futex = 202 };
#define relax() __builtin_ia32_pause()
#else
enum { SYS_futex = 98 };
#define relax() __builtin_arm_isb(15)
#endif

enum {
  SPIN_NS = 300000,
  YIELD_AFTER_NS = 20000,
  GROUP_NS = 2000,    /* Less work than this doesn't pay for another thread, */
  WAKE_NS = 100000,   /* and less than this doesn't pay for waking it. */
  LONG_NS = 50000000, /* Signals are seen to about this often. */
  STALL_NS = 500000,  /* A wait this long means that a worker lost its core. */
  STALL_PENALTY = 8,
};
enum { STACK_BYTES = 16 << 20, LINE_BYTES = 64 };

typedef void (*Entry)(void *const *arguments);
typedef struct { Entry entry; void *const *arguments; int groups; } Job;

static struct {
  _Alignas(LINE_BYTES) _Atomic u32 epoch; /* Odd while workers may join the job. */
  Job job;
  _Atomic int callers_cpu;
  _Alignas(LINE_BYTES) _Atomic u32 joined;
  _Alignas(LINE_BYTES) _Atomic int workers_asleep, callers_asleep;
  _Atomic int is_taken;
  int workers;
  i64 last_wanted, alone_until;
} pool;

static _Thread_local int group_id, group_count;

i64 pf_host_group_id(void) { return group_id; }
i64 pf_host_group_count(void) { return group_count; }

/* An OpenMP runtime's GOMP_parallel, whose team takes this thread's launches in the pool's place. */
static _Thread_local void (*start_team)(void (*)(void *), void *, unsigned threads, unsigned flags);
static int is_forked;

void pf_host_use_team(void *start) { start_team = is_forked ? 0 : start; }

/* A forked child has none of its parent's workers, and would wait for ever for those of OpenMP. */
void pf_host_forget_workers(void) { memset(&pool, 0, sizeof pool), is_forked = 1; }

static void run_group(const Job *job, int id) {
  group_id = id, group_count = job->groups;
  job->entry(job->arguments);
}

static i64 now(void) {
  i64 time[2];
  clock_gettime(CLOCK_MONOTONIC, time);
  return time[0] * 1000000000 + time[1];
}

/* A worker yields while it spins, so that it costs other processes nothing. */
static void await_change(_Atomic u32 *word, u32 value, _Atomic int *asleep, int yields) {
  for (i64 start = 0, waited = 0; waited < SPIN_NS; waited = now() - start) {
    for (int turn = 0; turn < 16; ++turn, relax())
      if (*word != value)
        return;
    start = start ? start : now();
    if (yields && waited > YIELD_AFTER_NS)
      sched_yield();
  }
  ++*asleep;
  while (*word == value)
    syscall(SYS_futex, word, FUTEX_WAIT, value, 0);
  --*asleep;
}

static void wake(_Atomic u32 *word, _Atomic int *asleep) {
  if (*asleep)
    syscall(SYS_futex, word, FUTEX_WAKE, __INT_MAX__);
}

/* Linux often wakes a thread on its waker's core, and leaves it there for milliseconds. */
static void leave_callers_cpu(void) {
  const int cpu = pool.callers_cpu;
  opaque allowed, others;
  if (cpu < 0 || cpu != sched_getcpu() || sched_getaffinity(0, sizeof allowed, &allowed))
    return;
  others = allowed;
  others.words[cpu / 64] &= ~(1ull << cpu % 64);
  if (sched_setaffinity(0, sizeof others, &others) == 0)
    sched_setaffinity(0, sizeof allowed, &allowed);
}

static void *work(void *number) {
  const int id = (int)(size_t)number;
  pthread_setname_np(pthread_self(), "polyfuse");
  for (;;) {
    leave_callers_cpu();
    const u32 seen = pool.epoch;
    if (seen & 1) {
      ++pool.joined;
      /* The job may have closed before the caller could see this worker. */
      if (pool.epoch == seen && id < pool.job.groups)
        run_group(&pool.job, id);
      --pool.joined;
      wake(&pool.joined, &pool.callers_asleep);
    }
    await_change(&pool.epoch, seen, &pool.workers_asleep, 1);
  }
}

/* The thread blocks every signal, so those stay the user's. */
static int start_thread(void **thread, void *(*body)(void *), void *argument) {
  opaque all, before, attributes;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  const int error = pthread_create(thread, &attributes, body, argument);
  pthread_attr_destroy(&attributes);
  pthread_sigmask(SIG_SETMASK, &before, 0);
  return !error;
}

/* How many groups to start for work that takes one thread `ns`. More than 1 takes the pool. */
static int take_workers(int most, i64 ns, i64 time) {
  const int groups = ns / GROUP_NS < most ? (int)(ns / GROUP_NS) : most;
  if (groups < 2 || __c11_atomic_exchange(&pool.is_taken, 1, __ATOMIC_ACQUIRE))
    return 1;
  /* Short launches wake the workers only when they follow each other closely. */
  const int pays = ns > WAKE_NS || !pool.workers_asleep || time - pool.last_wanted < SPIN_NS;
  pool.last_wanted = time;
  if (start_team || (pays && time >= pool.alone_until))
    return groups;
  pool.is_taken = 0;
  return 1;
}

typedef struct { const Job *job; _Atomic int started; } Team;

static void run_in_team(void *argument) {
  Team *team = argument;
  for (int id; (id = team->started++) < team->job->groups;)
    run_group(team->job, id);
}

/* Returns the time that the caller spent on its own share. */
static i64 run_on_pool(const Job *job, i64 start) {
  if (start_team) {
    /* A team of another size than the usual one would end threads, or start them. */
    start_team(run_in_team, &(Team){job}, 0, 0);
    pool.is_taken = 0;
    return now() - start;
  }
  pool.job = *job, pool.callers_cpu = sched_getcpu();
  for (void *thread; pool.workers < job->groups - 1;)
    if (start_thread(&thread, work, (void *)(size_t)++pool.workers))
      pthread_detach(thread);
  ++pool.epoch;
  wake(&pool.epoch, &pool.workers_asleep);
  run_group(job, 0);
  ++pool.epoch;
  const i64 done = now();
  for (u32 joined; (joined = pool.joined);)
    await_change(&pool.joined, joined, &pool.callers_asleep, 0);
  /* On a busy machine, going without the workers for a while bounds what they can cost. */
  const i64 waited = now() - done;
  if (waited > STALL_NS && waited > done - start)
    pool.alone_until = done + STALL_PENALTY * waited;
  pool.is_taken = 0;
  return done - start;
}

typedef struct { const Job *job; _Atomic u32 *finished; void *thread; int id; } Runner;

/* Generated code takes no lock and allocates nothing, so it can be cancelled anywhere. */
static void *run_cancellably(void *argument) {
  const Runner *runner = argument;
  pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, 0);
  run_group(runner->job, runner->id);
  pthread_setcanceltype(PTHREAD_CANCEL_DEFERRED, 0);
  ++*runner->finished;
  syscall(SYS_futex, runner->finished, FUTEX_WAKE, 1);
  return 0;
}

/* A long launch gets threads of its own, so that the caller can end it. Returns whether it did. */
static int run_interruptibly(const Job *job, int (*is_interrupted)(void *), void *context) {
  Runner runners[job->groups];
  _Atomic u32 finished = 0;
  int started = 0, interrupted = 0;
  for (; started < job->groups; ++started) {
    runners[started] = (Runner){job, &finished, 0, started};
    if (!start_thread(&runners[started].thread, run_cancellably, runners + started))
      break;
  }
  if (!started)
    run_group(job, 0);
  for (u32 seen; !interrupted && (seen = finished) < started;)
    if (syscall(SYS_futex, &finished, FUTEX_WAIT, seen, (i64[2]){0, LONG_NS}) && finished == seen)
      interrupted = is_interrupted(context);
  for (int n = 0; interrupted && n < started; ++n)
    pthread_cancel(runners[n].thread);
  while (started)
    pthread_join(runners[--started].thread, 0);
  return interrupted;
}
