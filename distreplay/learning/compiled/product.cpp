// Batched float32 matrix products, for the sizes at which BLAS spends a third of its time around the arithmetic.
// Each result is one thread's sum in one order, so it does not depend on the number of threads.

#include <algorithm>
#include <cstring>

#include <omp.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

namespace {

#if defined(__AVX512F__)
constexpr int64_t LANES = 16;
#elif defined(__AVX__)
constexpr int64_t LANES = 8;
#else
constexpr int64_t LANES = 4;
#endif
constexpr int64_t THREADED = 100'000;  // multiplications, from which more threads pay

typedef float Vector __attribute__((vector_size(LANES * sizeof(float))));
typedef Vector Unaligned __attribute__((aligned(sizeof(float))));

// A tensor (members, rows, columns) with any strides.
struct Stack {
  float* data;
  int64_t sizes[3], strides[3];

  explicit Stack(AtenTensorHandle tensor) {
    aoti_torch_get_data_ptr(tensor, reinterpret_cast<void**>(&data));
    int64_t* values;
    aoti_torch_get_sizes(tensor, &values), std::copy_n(values, 3, sizes);
    aoti_torch_get_strides(tensor, &values), std::copy_n(values, 3, strides);
  }

  float* at(int64_t member, int64_t row, int64_t column) const {
    return data + member * strides[0] + row * strides[1] + column * strides[2];
  }
};

// Copy `width` columns of b from `left` on, and fill the panel's other columns with zeros.
template <int VECTORS>
void pack(const Stack& b, int64_t member, int64_t left, int64_t width, Vector (*panel)[VECTORS]) {
  const int64_t depth = b.sizes[1], step = b.strides[2];
  for (int64_t k = 0; k < depth; k++) {
    const float* from = b.at(member, k, left);
    if (step == 1 && width == VECTORS * LANES) {
      std::memcpy(panel[k], from, sizeof panel[k]);
    } else {
      float* to = static_cast<float*>(std::memset(panel[k], 0, sizeof panel[k]));
      for (int64_t j = 0; j < width; j++) to[j] = from[j * step];
    }
  }
}

// One tile of ROWS × VECTORS sums, which stay in registers. Inlined, it loses them to its caller's variables.
template <int ROWS, int VECTORS>
[[gnu::noinline]] void tile(const float* const* rows, int64_t step, const Vector (*panel)[VECTORS], int64_t depth,
                            float* const* out) {
  Vector sums[ROWS][VECTORS] = {};
  for (int64_t k = 0; k < depth; k++)
    for (int i = 0; i < ROWS; i++)  // outermost, or AVX2 runs out of registers
      for (int j = 0; j < VECTORS; j++) sums[i][j] += rows[i][k * step] * panel[k][j];
#pragma GCC unroll 8
  for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 8
    for (int j = 0; j < VECTORS; j++) reinterpret_cast<Unaligned*>(out[i])[j] = sums[i][j];
}

// Compute the rows `first` to `end` of one member.
template <int ROWS, int VECTORS>
void multiply(const Stack a, const Stack b, const Stack out, int64_t member, int64_t first, int64_t end) {
  const int64_t depth = b.sizes[1], columns = b.sizes[2];
  Vector panel[MAX_DEPTH][VECTORS];
  float narrow[ROWS][VECTORS * LANES];  // a tile that reaches past the last column goes here first
  for (int64_t left = 0; left < columns; left += VECTORS * LANES) {
    const int64_t width = std::min(columns - left, VECTORS * LANES);
    const bool whole = width == VECTORS * LANES;
    pack(b, member, left, width, panel);
    for (int64_t top = first; top < end; top += ROWS) {
      float *from[ROWS], *to[ROWS];
      for (int i = 0; i < ROWS; i++) {
        const int64_t row = std::min(top + i, end - 1);  // one that reaches past the last row repeats that
        from[i] = a.at(member, row, 0), to[i] = whole ? out.at(member, row, left) : narrow[i];
      }
      tile<ROWS>(from, a.strides[2], panel, depth, to);
      for (int i = 0; !whole && i < ROWS && top + i < end; i++)
        std::copy_n(narrow[i], width, out.at(member, top + i, left));
    }
  }
}

}  // namespace

extern "C" AOTITorchError aoti_torch_cpu_product(AtenTensorHandle left, AtenTensorHandle right, AtenTensorHandle* made) {
  const Stack a(left), b(right);
  const int64_t members = a.sizes[0], rows = a.sizes[1], columns = b.sizes[2];
  const int64_t sizes[] = {members, rows, columns}, strides[] = {rows * columns, columns, 1};
  const int32_t float32 = aoti_torch_dtype_float32(), cpu = aoti_torch_device_type_cpu();
  if (const AOTITorchError error = aoti_torch_empty_strided(3, sizes, strides, float32, cpu, 0, made)) return error;
  const Stack out(*made);
  // Only AVX-512 has the registers for the widest tile.
  const auto wide = LANES == 16 && columns > 2 * LANES ? multiply<4, 4> : multiply<6, 2>;
  const auto part = columns > LANES ? wide : multiply<8, 1>;
#pragma omp parallel if (members * rows * columns * b.sizes[1] >= THREADED)
  {
    const int64_t thread = omp_get_thread_num(), threads = omp_get_num_threads();
    const int64_t first = members * rows * thread / threads, end = members * rows * (thread + 1) / threads;
    for (int64_t member = first / rows; member * rows < end; member++)
      part(a, b, out, member, std::max<int64_t>(first - member * rows, 0), std::min(end - member * rows, rows));
  }
  return AOTI_TORCH_SUCCESS;
}
