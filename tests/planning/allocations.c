/* Preloaded, it counts the bytes that PyTorch's CPU allocator holds. The profiler can't: it misses what
   gloo's threads free. Each counted block ends in its size and a tag, by which `free` knows it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <malloc.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

#define TAG 0x9e3779b97f4a7c15

void *__libc_memalign(size_t, size_t);
void __libc_free(void *);

static atomic_long held, most;

static uint64_t *trailer(void *block) { return (uint64_t *)((char *)block + malloc_usable_size(block)) - 2; }

/* The allocator calls from one place. Looking an address up is slow, so that stops once it is found. */
static int is_pytorch(void *caller) {
  static void *known;
  Dl_info info;
  if (!known && dladdr(caller, &info) && strstr(info.dli_fname, "libc10.so")) known = caller;
  return caller == known;
}

int posix_memalign(void **result, size_t alignment, size_t size) {
  void *block = __libc_memalign(alignment, size + 16);
  if (!block) return ENOMEM;
  if (is_pytorch(__builtin_return_address(0))) {
    trailer(block)[0] = size;
    trailer(block)[1] = (uint64_t)block ^ TAG;
    long now = held += size, before = most;
    while (now > before && !atomic_compare_exchange_weak(&most, &before, now)) {}
  }
  *result = block;
  return 0;
}

void free(void *block) {
  if (block && trailer(block)[1] == ((uint64_t)block ^ TAG)) {
    held -= trailer(block)[0];
    *(volatile uint64_t *)&trailer(block)[1] = 0;
  }
  __libc_free(block);
}

/* Count from here: what a forked rank has inherited is not its own. */
void allocations_start(void) { held = most = 0; }

long allocations_peak(void) { return most; }
