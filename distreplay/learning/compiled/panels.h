// What the dense and the sparse product share: reading rows, packing panels, and writing sums.
//
// The arithmetic is on words of 32 bits: one float32, or the bfloat16 values of two consecutive terms of a sum.

#pragma once

#include <cstdlib>
#include <utility>

#if defined(__AVX512BF16__)
#include <immintrin.h>
#endif

#include "kernels.h"

namespace {

typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

constexpr int64_t BLOCK = 256;  // rows that are computed at a time

// Call `step(j)` for each j below COUNT, with no loop, so that arrays which j indexes can stay in registers.
template <int COUNT, typename Step>
[[gnu::always_inline]] inline void unrolled(const Step& step) {
  [&]<int... j>(std::integer_sequence<int, j...>) { (step(j), ...); }(std::make_integer_sequence<int, COUNT>());
}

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
[[gnu::noinline]] void pack(const Stack b, int64_t member, int64_t left, int64_t width, Vector* panel,
                            int64_t vectors) {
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

// Read the bias of the columns from `left` on, or zeros.
template <int VECTORS>
inline void load_bias(const Product& p, int64_t member, int64_t left, Vector* bias) {
  for (int j = 0; j < VECTORS; j++, left += LANES)
    bias[j] = p.bias.data ? load_row(p.bias, p.bias.at(member, 0, left), p.b.sizes[2] - left) : Vector{};
}

// Finish COUNT vectors of sums with `count` values in each, and write them. A NaN gets through, as it does in torch.
template <int COUNT>
[[gnu::always_inline]] inline void finish(const Product& p, const Vector* sums, const char* gate, char* to,
                                          int64_t count) {
  Vector x[COUNT];
  unrolled<COUNT>([&](int j) { x[j] = sums[j]; });
  if (p.relu) unrolled<COUNT>([&](int j) { x[j] = x[j] < 0 ? 0 : x[j]; });
  const int64_t step = LANES * p.gate.strides[2];
  if (p.gate.data) unrolled<COUNT>([&](int j) { x[j] = load_row(p.gate, gate + j * step, count) <= 0 ? 0 : x[j]; });
  if (p.out.is_half)
    unrolled<COUNT>([&](int j) { store_halves(to + j * 2 * LANES, x[j], count); });
  else
    unrolled<COUNT>([&](int j) { store(to + j * 4 * LANES, x[j], count); });
}

// Finish and write `width` sums of a row, from the column `left` on. They are in up to VECTORS vectors.
template <int VECTORS>
[[gnu::flatten]] inline void write(const Product& p, const Vector* sums, int64_t member, int64_t row, int64_t left,
                                   int64_t width) {
  const auto gate = [&](int64_t column) { return p.gate.at(member, row, left + column); };
  const auto out = [&](int64_t column) { return p.out.at(member, row, left + column); };
  if (width == VECTORS * LANES && p.gate.is_dense(2)) return finish<VECTORS>(p, sums, gate(0), out(0), LANES);
  for (int64_t j = 0; j < width; j += LANES) finish<1>(p, sums + j / LANES, gate(j), out(j), width - j);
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
  const bool is_gradient = !p.bias.data && (p.gate.data || !p.b.is_dense(2));  // as weights are transposed for it
  const bool may_skip = is_gradient && p.a.is_dense(2) && has_whole_words(p.a, 2);
  int64_t count = 0;
  for (int64_t row = first; row < end; row++) {
    if (may_skip && is_zero(p.a.at(member, row, 0), words_in(p.a, 2), p.a.is_half))
      std::memset(p.out.at(member, row, 0), 0, p.out.sizes[2] * p.out.item_size());
    else
      live[count++] = row;
  }
  return count;
}

}  // namespace
