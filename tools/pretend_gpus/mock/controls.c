// What a test can make pretend GPUs do, and what it can see of them. See docs/pretend-gpus.md.
#include "pretend.h"

#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <time.h>

bool takes_fault(void) {
  const char *prefix = getenv("PRETEND_GPU_FAULT");
  if (!prefix) return false;
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s-%d", prefix, current->physical);
  return unlink(path) == 0;
}

void wait_while_held(void) {
  const char *path = getenv("PRETEND_GPU_HOLD");
  while (path && access(path, F_OK) == 0) usleep(2000);
}

// The file $PRETEND_GPU_COUNTERS/<pid>, which a test reads and resets while the process runs.
static _Atomic s64 *counters;

static void open_counters(void) {
  const char *folder = getenv("PRETEND_GPU_COUNTERS");
  if (!folder) return;
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/%d", folder, getpid());
  size_t size = COUNTERS * sizeof *counters;
  int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  void *mapped = MAP_FAILED;
  if (file >= 0 && ftruncate(file, size) == 0)
    mapped = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (mapped == MAP_FAILED) {
    COMPLAIN("cannot write %s: %m. PRETEND_GPU_COUNTERS must name a folder", path);
    abort();
  }
  close(file);
  counters = mapped;
}

bool is_counting(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, open_counters);
  return counters;
}

void add_to_counter(Counter counter, size_t amount) {
  if (is_counting()) counters[counter] += amount;
}

// A stream's waits for work count as idle time at its next kernel, if it has run one before.
static _Thread_local s64 idle_time = -1, idle_since;

void note_idle(bool idle) {
  if (idle_time < 0) return;
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  s64 microseconds = now.tv_sec * 1000000 + now.tv_nsec / 1000;
  if (idle) idle_since = microseconds;
  else idle_time += microseconds - idle_since;
}

void note_kernel(void) {
  if (idle_time > 0) add_to_counter(IDLE_MICROSECONDS, idle_time);
  idle_time = 0;
}

static void raise_counter(Counter counter, s64 value) {
  s64 old = counters[counter];
  while (old < value && !atomic_compare_exchange_weak(&counters[counter], &old, value)) continue;
}

// Device memory is a shared mapping while the mock counts, so Linux leaves it out of RssAnon.
static s64 host_memory_in_use(void) {
  FILE *status = fopen("/proc/self/status", "re");
  char line[256];
  s64 kibibytes = 0;
  while (fgets(line, sizeof line, status) && sscanf(line, "RssAnon: %ld", &kibibytes) != 1) continue;
  fclose(status);
  return kibibytes << 10;
}

void count_copy(bool from_device, bool to_device, size_t size) {
  if (!is_counting() || !(from_device || to_device)) return;
  add_to_counter(!from_device ? TO_DEVICE : !to_device ? TO_HOST : WITHIN_DEVICES, size);
  if (from_device != to_device) raise_counter(PEAK_IN_HOST, host_memory_in_use());
}
