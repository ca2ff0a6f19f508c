// Threads and memory for the CPU kernels.
#pragma once

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/common.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size) (void)0
#define ASAN_UNPOISON_MEMORY_REGION(address, size) (void)0
#endif

namespace tmx {

using Task = void (*)(int64_t begin, int64_t end, void* context);

// torch's own pool obeys torch.set_num_threads and survives a fork, which OpenMP's directives do
// not. torchmx/_backend/pool.py looks up its stable C entry points, so that nothing links libtorch.
struct TorchPool {
  int32_t (*parallel_for)(int64_t, int64_t, int64_t, Task, void*);
  int32_t (*get_num_threads)(uint32_t*);
};

inline TorchPool pool;

inline void use_pool(uintptr_t parallel_for, uintptr_t get_num_threads) {
  pool = {bit_cast<decltype(pool.parallel_for)>(parallel_for),
          bit_cast<decltype(pool.get_num_threads)>(get_num_threads)};
}

inline int64_t thread_count() {
  uint32_t count = 1;
  pool.get_num_threads(&count);
  return count;
}

// While it lives, this thread computes with subnormal numbers. torch.set_flush_denormal makes some
// threads read them as zeros, so a draw would depend on which thread made it.
class KeepSubnormals {
 public:
  KeepSubnormals() : before_(read()) {
    if (before_ & FLUSH) write(before_ & ~FLUSH);
  }
  ~KeepSubnormals() {
    if (before_ & FLUSH) write(before_);
  }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t FLUSH = 0x8040;  // The FTZ and DAZ bits of MXCSR.
  static uint64_t read() { return __builtin_ia32_stmxcsr(); }
  static void write(uint64_t state) { __builtin_ia32_ldmxcsr(state); }
#elif defined(__aarch64__)
  static constexpr uint64_t FLUSH = 1 << 24;  // The FZ bit of FPCR.
  static uint64_t read() {
    uint64_t state;
    asm volatile("mrs %0, fpcr" : "=r"(state));
    return state;
  }
  static void write(uint64_t state) { asm volatile("msr fpcr, %0" : : "r"(state) : "memory"); }
#else  // torch has no such setting on other processors.
  static constexpr uint64_t FLUSH = 0;
  static uint64_t read() { return 0; }
  static void write(uint64_t) {}
#endif
  const uint64_t before_;
};

// Work that threads take in shrinking pieces, until none is left. With equal shares all would wait
// for the slowest, and a core that has a busy neighbour runs at as little as half the speed.
struct SharedWork {
  Task task;
  void* context;
  int64_t n, threads, smallest_piece, taken;

  void take_pieces() {
    int64_t begin = __atomic_load_n(&taken, __ATOMIC_RELAXED);
    while (begin < n) {
      const int64_t piece = greatest(smallest_piece, (n - begin) / (2 * threads));
      const int64_t end = begin + least(piece, n - begin);
      if (__atomic_compare_exchange_n(&taken, &begin, end, true, __ATOMIC_RELAXED,
                                      __ATOMIC_RELAXED)) {
        task(begin, end, context);
        begin = __atomic_load_n(&taken, __ATOMIC_RELAXED);
      }
    }
  }
};

// Runs `task` over [0, n), with a thread for each `grain` at most. Inside another task it runs on
// one thread.
inline void parallel_for(int64_t n, int64_t grain, Task task, void* context) {
  const int64_t threads = n <= grain ? 1 : least(thread_count(), ceil_div(n, grain));
  if (threads == 1) {
    const KeepSubnormals keep;
    return task(0, n, context);
  }
  // A task sets up its scratch for each piece, so a thread gets only a few.
  const int64_t smallest = least(ceil_div(n, threads), greatest(grain, n / (16 * threads)));
  SharedWork work = {task, context, n, threads, smallest, 0};
  const Task run = [](int64_t first, int64_t last, void* address) {
    SharedWork& work = *static_cast<SharedWork*>(address);
    const KeepSubnormals keep;
    last - first == work.threads ? work.task(0, work.n, work.context) : work.take_pieces();
  };
  pool.parallel_for(0, threads, 1, run, &work);
}

// Between these two calls, a fork by another thread waits. Its child would get half of a change.
inline pthread_rwlock_t fork_gate = PTHREAD_RWLOCK_INITIALIZER;

inline void delay_forks() { pthread_rwlock_rdlock(&fork_gate); }
inline void allow_forks() { pthread_rwlock_unlock(&fork_gate); }

// Once, as the module that uses them is imported.
inline void make_forks_wait() {
  // The child overwrites the lock, since pthread_rwlock_init may refuse one that is held.
  pthread_atfork([] { pthread_rwlock_wrlock(&fork_gate); }, allow_forks,
                 [] { fork_gate = PTHREAD_RWLOCK_INITIALIZER; });
}

// Lowers `*shared` to `value`, from any thread.
inline void report(int64_t* shared, int64_t value) {
  int64_t seen = __atomic_load_n(shared, __ATOMIC_RELAXED);
  while (value < seen && !__atomic_compare_exchange_n(shared, &seen, value, true, __ATOMIC_RELAXED,
                                                      __ATOMIC_RELAXED)) {
  }
}

// Large pages spare most page faults on first touch and most TLB misses after it.
inline void prefer_huge_pages(void* data, int64_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < (4 << 20)) return;
  const uintptr_t page = sysconf(_SC_PAGESIZE), first = (uintptr_t(data) + page - 1) & -page;
  madvise(reinterpret_cast<void*>(first), (uintptr_t(data) + bytes - first) & -page, MADV_HUGEPAGE);
#endif
}

// Null if there is no memory. Release it with `free`.
inline void* allocate(int64_t bytes) {
  void* data = malloc(bytes);
  if (data) prefer_huge_pages(data, bytes);
  return data;
}

// Scratch arrays in one allocation. Take them all to learn its size, `open` it, and take them
// again.
struct Arena {
  uintptr_t memory = 0;
  int64_t size = 0;

  Arena() = default;
  Arena(const Arena&) = delete;
  ~Arena() { free(reinterpret_cast<void*>(memory)); }

  // False if there is no memory.
  bool open() {
    memory = uintptr_t(allocate(size));
    if (memory) ASAN_POISON_MEMORY_REGION(reinterpret_cast<void*>(memory), size);
    size = 0;
    return memory;
  }

  // The gaps keep arrays of one length out of each other's cache sets, and show up overruns.
  template <class T>
  T* take(int64_t n) {
    T* array = reinterpret_cast<T*>(memory + size);
    if (memory) ASAN_UNPOISON_MEMORY_REGION(array, n * sizeof(T));
    size += ceil_div(n * sizeof(T), 64) * 64 + 192;
    return array;
  }
};

}  // namespace tmx
