// What the compiled update's own kernels share: vectors of the CPU's width, views of tensors, and the matrix product.

#pragma once

#include <cstdint>
#include <cstring>

#include <omp.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#if defined(__AVX512F__)
constexpr int64_t LANES = 16;
#elif defined(__AVX__)
constexpr int64_t LANES = 8;
#else
constexpr int64_t LANES = 4;
#endif

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// Read the first `count` floats of a vector, or all if it has fewer. The rest are zeros.
inline Vector load(const void* from, int64_t count = LANES) {
  Vector x = {};
  if (count >= LANES) {
    std::memcpy(&x, from, sizeof x);
  } else if (count > 0) {
#if defined(__AVX512F__) && !defined(__clang__)
    x = __builtin_ia32_loadups512_mask(static_cast<const float*>(from), x, (1u << count) - 1);
#else
    std::memcpy(&x, from, 4 * count);
#endif
  }
  return x;
}

inline void store(void* to, Vector x, int64_t count = LANES) {
  if (count >= LANES) {
    std::memcpy(to, &x, sizeof x);
  } else if (count > 0) {
#if defined(__AVX512F__) && !defined(__clang__)
    __builtin_ia32_storeups512_mask(static_cast<float*>(to), x, (1u << count) - 1);
#else
    std::memcpy(to, &x, 4 * count);
#endif
  }
}

// A float32 or bfloat16 tensor as (members, rows, columns), with any strides. An axis of size 1 repeats.
struct Stack {
  char* data = nullptr;
  bool is_half = false;
  int64_t sizes[3] = {1, 1, 1};
  int64_t strides[3] = {};  // in bytes

  Stack() = default;
  explicit Stack(AtenTensorHandle tensor);

  int64_t item_size() const { return is_half ? 2 : 4; }

  char* at(int64_t member, int64_t row, int64_t column) const {
    return data + member * strides[0] + row * strides[1] + column * strides[2];
  }

  // Whether the items along an axis are next to each other.
  bool is_dense(int axis) const { return strides[axis] == item_size() || sizes[axis] == 1; }
};

// Make a contiguous tensor with the last `axes` of the three sizes.
AOTITorchError allocate(const int64_t (&sizes)[3], int64_t axes, bool is_half, AtenTensorHandle* made);

// out = a @ b + bias. Then negative values become 0 with `relu`, as do all where `gate` is not positive.
struct Product {
  Stack a, b, out;
  Stack bias, gate;  // either may have no data
  bool relu = false;

  void compute(int64_t member, int64_t first_row, int64_t end_row) const;
};

// Call `work(first, end)` on each thread, with its share of `count` items. Little work stays on one thread.
template <typename Work>
void share(int64_t count, int64_t multiplications, const Work& work) {
  constexpr int64_t THREADED = 100'000;
  if (multiplications < THREADED) return work(0, count);
#pragma omp parallel
  {
    const int64_t thread = omp_get_thread_num();
    const int64_t threads = omp_get_num_threads();
    work(count * thread / threads, count * (thread + 1) / threads);
  }
}
