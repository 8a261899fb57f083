/* What a segment's code and the launcher agree on. */

typedef __INT64_TYPE__ i64;

/* Memory with a count of its users. That of an argument belongs to a NumPy array. */
typedef struct { _Atomic i64 users; i64 size; char *data; void *object, *lease; const i64 *shape, *strides; } Block;
typedef union { i64 integer; double real; void *pointer; Block *block; } Word;
typedef struct Call Call;

/* A segment returns one of these, or else the number of the statement that ended it, from 1. */
enum { PF_MISS = 0, PF_RAISED = -1, PF_NO_MEMORY = -2 };

/* A message is a list of values that ends with PF_END. Each starts with its kind. An array goes on
 * with its block, address, NumPy type number, rank, shape and strides in bytes. */
enum { PF_END, PF_SIGNED, PF_UNSIGNED, PF_REAL, PF_COMPLEX, PF_ARRAY };

/* The iterations of a loop from `start` to `stop`. It returns 0, or what the segment must return. */
typedef int (*Chunk)(const void *shared, i64 start, i64 stop, Word *message);
typedef struct { void *data; i64 bytes; } Span;
typedef struct {
  Chunk chunk;
  const void *shared;
  i64 start, stop;
  double work;
  float *pace;       /* The nanoseconds for an operation, going by the last run. */
  const Span *saved; /* What to put back if a chunk fails. A null address ends the list. */
  int has_copies;    /* Its iterations add to copies, so even one thread needs `saved`. */
  int may_not_end;   /* It holds a `while` loop. */
} SharedLoop;

void *pf_allocate(Block **owner, double bytes);
void pf_release(Block *block);
int pf_are_apart(const Block *a, int rank_a, int size_a, const Block *b, int rank_b, int size_b);
/* It returns how many more times it can be skipped, or -1 if a signal's handler has raised,
 * or an earlier iteration of the shared loop around it has failed. */
i64 pf_poll(Call *call);
int pf_share(Call *call, const SharedLoop *loop, Word *message);
int pf_is_rerun(void);
/* The next normal number of a RandomState, from the address of the bitgen_t in it. */
double pf_polar_normal(i64 bitgen);
/* It keeps a message for the end of the call, and returns 0 if there is no memory for that. */
int pf_log(Call *call, const Word *message);
/* It returns 1 if the kernel has run, 0 if it declines, or PF_RAISED. */
int pf_launch(Call *call, int number, const Word *message);
