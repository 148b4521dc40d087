// GCC starts each parallel region with this call. Its own version makes system calls even for a team of one thread,
// which adds up over the dozens of regions of a small update. This one is seen only within the library.

#include <omp.h>

extern "C" {

void GOMP_parallel_start(void (*region)(void*), void* data, unsigned threads);
void GOMP_parallel_end();

[[gnu::visibility("hidden")]] void GOMP_parallel(void (*region)(void*), void* data, unsigned threads, unsigned) {
  if (omp_get_max_threads() == 1) return region(data);
  GOMP_parallel_start(region, data, threads);
  region(data);
  GOMP_parallel_end();
}
}
