// Batched matrix products in float32 and bfloat16, with a layer's bias and ReLU applied while the sums are at hand.
// Each result is one thread's sum in one order, so it does not depend on the number of threads.

#include "panels.h"
#include "sparse.h"

namespace {

template <bool HALF>
inline Vector add_product(Vector sum, const char* word, Vector b) {
  uint32_t bits;
  std::memcpy(&bits, word, sizeof bits);
  const Words a = bits + Words{};
  if constexpr (!HALF) return sum + Vector(a) * b;
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
#else
  return sum + Vector(a << 16) * Vector(Words(b) << 16) + Vector(a & 0xFFFF0000) * Vector(Words(b) & 0xFFFF0000);
#endif
}

// One tile of ROWS × VECTORS sums, which stay in registers. Inlined, it loses them to its caller's variables.
template <bool HALF, int ROWS, int VECTORS>
[[gnu::noinline]] void tile(const char* const* rows, int64_t step, const Vector* panel, int64_t words,
                            const Vector* bias, Vector (*out)[VECTORS]) {
  Vector sums[ROWS][VECTORS];
#pragma GCC unroll 32
  for (int n = 0; n < ROWS * VECTORS; n++) sums[n / VECTORS][n % VECTORS] = bias[n % VECTORS];
  for (int64_t k = 0; k < words; k++)
#pragma GCC unroll 8
    for (int i = 0; i < ROWS; i++)  // outermost, or AVX2 runs out of registers
#pragma GCC unroll 4
      for (int j = 0; j < VECTORS; j++)
        sums[i][j] = add_product<HALF>(sums[i][j], rows[i] + k * step, panel[k * VECTORS + j]);
#pragma GCC unroll 32
  for (int n = 0; n < ROWS * VECTORS; n++) out[n / VECTORS][n % VECTORS] = sums[n / VECTORS][n % VECTORS];
}

// Compute the rows `first` to `end` of one member, which are no more than BLOCK.
template <int ROWS, int VECTORS>
void multiply(const Product p, int64_t member, int64_t first, int64_t end) {
  static thread_local Scratch scratch;
  const int64_t words = words_in(p.b, 1);
  const bool packs_a = !has_whole_words(p.a, 2);
  Vector* const panel = scratch.reserve(words * (VECTORS + packs_a * BLOCK / LANES));
  Vector* const packed = panel + words * VECTORS;  // a panel of one vector for each LANES rows of `a`
  for (int64_t row = first; packs_a && row < end; row += LANES)
    pack(transposed(p.a), member, row, end - row, packed + (row - first) / LANES * words, 1);

  int64_t live[BLOCK];
  const char* starts[BLOCK + ROWS];  // of their words. A tile that reaches past the last row repeats that
  const int64_t count = live_rows(p, member, first, end, live);
  if (!count) return;
  for (int64_t i = 0; i < count; i++) {
    const char* in_panel = reinterpret_cast<char*>(packed + i / LANES * words) + i % LANES * 4;
    starts[i] = packs_a ? in_panel : p.a.at(member, live[i], 0);
  }
  for (int i = 0; i < ROWS; i++) starts[count + i] = starts[count - 1];

  const auto sum_up = p.a.is_half ? tile<true, ROWS, VECTORS> : tile<false, ROWS, VECTORS>;
  const int64_t step = packs_a ? sizeof(Vector) : p.a.is_half ? 4 : p.a.strides[2];
  for (int64_t left = 0; left < p.b.sizes[2]; left += VECTORS * LANES) {
    const int64_t width = least(p.b.sizes[2] - left, VECTORS * LANES);
    pack(p.b, member, left, width, panel, VECTORS);
    Vector bias[VECTORS];
    load_bias<VECTORS>(p, member, left, bias);
    for (int64_t top = 0; top < count; top += ROWS) {
      Vector sums[ROWS][VECTORS];
      sum_up(starts + top, step, panel, words, bias, sums);
      for (int64_t i = top; i < least(top + ROWS, count); i++)
        write<VECTORS>(p, sums[i - top], member, live[i], left, width);
    }
  }
}

}  // namespace

Stack::Stack(AtenTensorHandle tensor) {
  int32_t dtype;
  int64_t axes, *its_sizes, *its_strides;
  aoti_torch_get_data_ptr(tensor, reinterpret_cast<void**>(&data));
  aoti_torch_get_dtype(tensor, &dtype);
  aoti_torch_get_dim(tensor, &axes);
  aoti_torch_get_sizes(tensor, &its_sizes);
  aoti_torch_get_strides(tensor, &its_strides);
  is_half = dtype == aoti_torch_dtype_bfloat16();
  for (int64_t axis = 0; axis < axes; axis++) {
    sizes[3 - axes + axis] = its_sizes[axis];
    strides[3 - axes + axis] = its_sizes[axis] == 1 ? 0 : its_strides[axis] * item_size();
  }
}

AOTITorchError allocate(const int64_t (&sizes)[3], int64_t axes, bool is_half, AtenTensorHandle* made) {
  const int64_t strides[] = {sizes[1] * sizes[2], sizes[2], 1};
  const int32_t dtype = is_half ? aoti_torch_dtype_bfloat16() : aoti_torch_dtype_float32();
  const int32_t cpu = aoti_torch_device_type_cpu();
  return aoti_torch_empty_strided(axes, sizes + 3 - axes, strides + 3 - axes, dtype, cpu, 0, made);
}

void Product::compute(int64_t member, int64_t first_row, int64_t end_row) const {
  auto block = b.sizes[2] <= LANES ? multiply<8, 1> : multiply<6, 2>;
  if constexpr (LANES == 16)  // only AVX-512 has the registers for the widest tile
    if (b.sizes[2] > 2 * LANES) block = multiply<4, 4>;
#if defined(HAS_SPARSE_PRODUCT)
  if (is_sparse(*this, member)) block = a.is_half ? multiply_sparse<true> : multiply_sparse<false>;
#endif
  for (int64_t row = first_row; row < end_row; row += BLOCK) block(*this, member, row, least(row + BLOCK, end_row));
}

extern "C" AOTITorchError aoti_torch_cpu_product(AtenTensorHandle a, AtenTensorHandle b, AtenTensorHandle* bias,
                                                 AtenTensorHandle* gate, int32_t relu, int32_t to_half,
                                                 AtenTensorHandle* made) {
  Product p;
  p.a = Stack(a);
  p.b = Stack(b);
  if (bias) p.bias = Stack(*bias);
  if (gate) p.gate = Stack(*gate);
  p.relu = relu;
  const int64_t members = p.a.sizes[0];
  const int64_t rows = p.a.sizes[1];
  int64_t axes;
  aoti_torch_get_dim(a, &axes);
  if (const AOTITorchError error = allocate({members, rows, p.b.sizes[2]}, axes, to_half, made)) return error;
  p.out = Stack(*made);
  const int64_t together = rows % 2 ? 1 : 2;  // rows, as those in bfloat16 are transposed in pairs
  share(members * rows / together, members * rows * p.b.sizes[1] * p.b.sizes[2], [&](int64_t first, int64_t end) {
    first *= together;
    end *= together;
    for (int64_t member = first / rows; member * rows < end; member++)
      p.compute(member, first - least(member * rows, first), least(end - member * rows, rows));
  });
  return AOTI_TORCH_SUCCESS;
}
