// Batched matrix products in float32 and bfloat16, with a layer's bias and ReLU applied while the sums are at hand.
// Each result is one thread's sum in one order, so it does not depend on the number of threads.
//
// The arithmetic is on words of 32 bits: one float32, or the bfloat16 values of two consecutive terms of a sum.

#include <cstdlib>

#if defined(__AVX512BF16__)
#include <immintrin.h>
#endif

#include "kernels.h"

namespace {

typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

constexpr int64_t BLOCK = 256;  // rows that are computed at a time

// Memory that a thread keeps from one product to the next.
class Scratch {
 public:
  ~Scratch() { std::free(data); }

  Vector* reserve(int64_t vectors) {
    if (vectors > size) {
      std::free(data);
      data = static_cast<Vector*>(std::aligned_alloc(sizeof(Vector), vectors * sizeof(Vector)));
      size = vectors;
    }
    return data;
  }

 private:
  Vector* data = nullptr;
  int64_t size = 0;
};

// Read up to a vector of bfloat16 values, each into the low half of a word.
inline Words load_halves(const char* from, int64_t count) {
#if defined(__AVX512BF16__)
  const __mmask16 mask = count >= LANES ? 0xFFFF : count > 0 ? (1u << count) - 1 : 0;
  return Words(_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(mask, from)));
#else
  Halves x = {};
  if (count > 0) std::memcpy(&x, from, 2 * least(count, LANES));
  return __builtin_convertvector(x, Words);
#endif
}

// Round to the nearest bfloat16, and ties to the even one.
inline void store_halves(char* to, Vector x, int64_t count) {
#if defined(__AVX512BF16__)
  _mm256_mask_storeu_epi16(to, count >= LANES ? 0xFFFF : (1u << count) - 1, __m256i(_mm512_cvtneps_pbh(x)));
#else
  const Words rounded = (Words(x) + 0x7FFF + (Words(x) >> 16 & 1)) >> 16;
  const Halves halves = __builtin_convertvector(x == x ? rounded : 0x7FC0, Halves);
  std::memcpy(to, &halves, 2 * least(count, LANES));
#endif
}

// Read up to a vector of a row's values, as floats.
inline Vector load_row(const Stack& x, const char* from, int64_t count) {
  if (x.is_dense(2)) return x.is_half ? Vector(load_halves(from, count) << 16) : load(from, count);
  Words values = {};
  for (int64_t j = 0; j < least(count, LANES); j++, from += x.strides[2])
    values[j] = x.is_half ? *reinterpret_cast<const uint16_t*>(from) << 16 : *reinterpret_cast<const uint32_t*>(from);
  return Vector(values);
}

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

// Each round interleaves the first half of the rows with the second, and log2(LANES) rounds make a transpose.
inline void transpose(Vector (&rows)[LANES]) {
  Words low;
#pragma GCC unroll 16
  for (int j = 0; j < LANES; j++) low[j] = j / 2 + j % 2 * LANES;
#pragma GCC unroll 4
  for (int round = 1; round < LANES; round *= 2) {
    Vector mixed[LANES];
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) {
      const Words picks = low + uint32_t(i % 2 * LANES / 2);
#if defined(__clang__)
      for (int j = 0; j < LANES; j++) mixed[i][j] = rows[i / 2 + j % 2 * LANES / 2][picks[j] % LANES];
#else
      mixed[i] = __builtin_shuffle(rows[i / 2], rows[i / 2 + LANES / 2], picks);
#endif
    }
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) rows[i] = mixed[i];
  }
}

int64_t words_in(const Stack& x, int axis) { return x.is_half ? (x.sizes[axis] + 1) / 2 : x.sizes[axis]; }

bool has_whole_words(const Stack& x, int axis) { return !x.is_half || (x.is_dense(axis) && x.sizes[axis] % 2 == 0); }

Stack transposed(const Stack& x) {
  Stack result = x;
  for (int axis = 1; axis < 3; axis++) {
    result.sizes[axis] = x.sizes[3 - axis];
    result.strides[axis] = x.strides[3 - axis];
  }
  return result;
}

// Copy the words of `width` columns from `left` on into a panel with `vectors` in each row. The rest are zeros.
void pack(const Stack b, int64_t member, int64_t left, int64_t width, Vector* panel, int64_t vectors) {
  const int64_t words = words_in(b, 1);
  if (!b.is_dense(2) && b.is_dense(1) && has_whole_words(b, 1)) {
    for (int64_t j = 0; j < vectors; j++) {
      for (int64_t k = 0; k < words; k += LANES) {
        Vector square[LANES];
#pragma GCC unroll 16
        for (int64_t i = 0; i < LANES; i++)
          square[i] = load(b.at(member, 0, left + j * LANES + i) + 4 * k, j * LANES + i < width ? words - k : 0);
        transpose(square);
        for (int64_t i = 0; i < least(LANES, words - k); i++) panel[(k + i) * vectors + j] = square[i];
      }
    }
    return;
  }
  for (int64_t j = 0; j < vectors; j++) {
    const char* from = b.at(member, 0, left + j * LANES);
    const int64_t count = width - j * LANES;
    if (!b.is_half && b.is_dense(2)) {
      for (int64_t k = 0; k < words; k++) panel[k * vectors + j] = load(from + k * b.strides[1], count);
      continue;
    }
    for (int64_t k = 0; k < words; k++, from += (1 + b.is_half) * b.strides[1]) {
      Words word = Words(load_row(b, from, count));
      if (b.is_half) word = word >> 16 | Words(load_row(b, from + b.strides[1], 2 * k + 1 < b.sizes[1] ? count : 0));
      panel[k * vectors + j] = Vector(word);
    }
  }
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

// Finish `width` sums of a row, and write them. The comparisons let a NaN through, as torch's do.
template <int VECTORS>
inline void write(const Product& p, const Vector* sums, const char* gate, char* to, int64_t width) {
#pragma GCC unroll 4
  for (int j = 0; j < VECTORS; j++) {
    const int64_t count = width - j * LANES;
    if (count <= 0) return;
    Vector x = sums[j];
    if (p.relu) x = x < 0 ? 0 : x;
    if (p.gate.data) x = load_row(p.gate, gate + j * LANES * p.gate.strides[2], count) <= 0 ? 0 : x;
    p.out.is_half ? store_halves(to + j * 2 * LANES, x, count) : store(to + j * 4 * LANES, x, count);
  }
}

inline bool is_zero(const char* row, int64_t words, bool is_half) {
  Words bits = {};
  for (int64_t k = 0; k < words; k += LANES) bits |= Words(load(row + 4 * k, words - k));
  bits &= is_half ? 0x7FFF7FFF : 0x7FFFFFFF;  // zeros of either sign
#if defined(__AVX512BF16__)
  return !_mm512_test_epi32_mask(__m512i(bits), __m512i(bits));
#else
  uint32_t any = 0;
  for (int j = 0; j < LANES; j++) any |= bits[j];
  return !any;
#endif
}

// List the rows that need arithmetic, and return their number. The others get their zeros here.
// Many rows of a gradient are zeros: those of padding, and of the critic whose value was not the least.
inline int64_t live_rows(const Product& p, int64_t member, int64_t first, int64_t end, int64_t* live) {
  const bool may_skip = p.gate.data && !p.bias.data && p.a.is_dense(2) && has_whole_words(p.a, 2);
  int64_t count = 0;
  for (int64_t row = first; row < end; row++) {
    if (may_skip && is_zero(p.a.at(member, row, 0), words_in(p.a, 2), p.a.is_half))
      std::memset(p.out.at(member, row, 0), 0, p.out.sizes[2] * p.out.item_size());
    else
      live[count++] = row;
  }
  return count;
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
    Vector bias[VECTORS] = {};
    for (int j = 0; p.bias.data && j < VECTORS; j++)
      bias[j] = load_row(p.bias, p.bias.at(member, 0, left + j * LANES), width - j * LANES);
    for (int64_t top = 0; top < count; top += ROWS) {
      Vector sums[ROWS][VECTORS];
      sum_up(starts + top, step, panel, words, bias, sums);
      for (int64_t i = top; i < least(top + ROWS, count); i++)
        write<VECTORS>(p, sums[i - top], p.gate.at(member, live[i], left), p.out.at(member, live[i], left), width);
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
  share(members * rows, members * rows * p.b.sizes[1] * p.b.sizes[2], [&](int64_t first, int64_t end) {
    for (int64_t member = first / rows; member * rows < end; member++)
      p.compute(member, first - least(member * rows, first), least(end - member * rows, rows));
  });
  return AOTI_TORCH_SUCCESS;
}
