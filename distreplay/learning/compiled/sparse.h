// The product for an `a` that is about half zeros or more, as the outputs of a ReLU and their gradients are.
//
// Each row of the result adds up only those rows of `b` whose factor is not zero. So every multiplication needs a
// load of its own, which keeps pace only from the first cache: `b` is taken in panels of 32 KB.

#pragma once

#include "panels.h"

#if defined(__AVX512BF16__) && defined(__AVX512VBMI2__)
#define HAS_SPARSE_PRODUCT

namespace {

constexpr int64_t DEPTH = 64;        // rows of a panel, one for each bit of a mask
constexpr int PANEL_VECTORS = 8;     // in each of them
constexpr double MAX_DENSITY = 0.6;  // with a greater share of the multiplications left, the dense product is faster

constexpr int values_in_vector(bool is_half) { return LANES * (is_half ? 2 : 1); }

// Return a bit for each of DEPTH values, which is set unless the value is a zero of either sign.
template <bool HALF>
inline uint64_t nonzero(const char* values) {
  uint64_t mask = 0;
  unrolled<DEPTH / values_in_vector(HALF)>([&](int j) {
    const __m512i x = __m512i(load(values + j * sizeof(Vector)));
    const uint64_t found = HALF ? _mm512_test_epi16_mask(x, _mm512_set1_epi16(0x7FFF))
                                : _mm512_test_epi32_mask(x, _mm512_set1_epi32(0x7FFFFFFF));
    mask |= found << j * values_in_vector(HALF);
  });
  return mask;
}

// Whether the sparse product is the faster. It samples all of the member's rows, so that every thread chooses alike.
bool is_sparse(const Product& p, int64_t member) {
  constexpr int64_t SAMPLES = 32;
  const Stack a = p.a.is_dense(2) ? p.a : transposed(p.a);
  const int64_t columns = p.b.sizes[2];
  if (p.a.sizes[2] % DEPTH || columns % LANES || !a.is_dense(2) || least(a.sizes[1], a.sizes[2]) < DEPTH) return false;
  const int64_t panel_width = PANEL_VECTORS * values_in_vector(a.is_half);
  const int64_t padded = (columns + panel_width - 1) / panel_width * panel_width;
  if (columns < MAX_DENSITY * padded) return false;
  int64_t found = 0;
  for (int64_t i = 0; i < SAMPLES; i++) {
    const char* values = a.at(member, i * a.sizes[1] / SAMPLES, i % (a.sizes[2] / DEPTH) * DEPTH);
    found += __builtin_popcountll(a.is_half ? nonzero<true>(values) : nonzero<false>(values));
  }
  return found * padded < MAX_DENSITY * SAMPLES * DEPTH * columns;
}

// Copy `width` columns from `left` on of the rows `first` to `end`, into rows of VECTORS. The rest are zeros.
template <bool HALF, int VECTORS>
[[gnu::flatten]] void copy_rows(Stack x, int64_t member, int64_t first, int64_t end, int64_t left, int64_t width,
                                Vector* to) {
  if (x.is_dense(2)) {
    const int64_t words = HALF ? width / 2 : width;
    for (int64_t row = first; row < end; row++, to += VECTORS)
      unrolled<VECTORS>([&](int j) { to[j] = load(x.at(member, row, left) + j * sizeof(Vector), words - j * LANES); });
    return;
  }
  x.data += first * x.strides[1];
  x.sizes[1] = end - first;
  pack(x, member, left, width, to, HALF ? 2 * VECTORS : VECTORS);
  if constexpr (HALF) {  // each word has a value of two rows, which are now taken apart
    const __m512i lows = __m512i(Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x40004 + 0x20000);
    const __m512i highs = __m512i(Words(lows) + 0x10001);
    for (int64_t row = first; row < end; row += 2, to += 2 * VECTORS) {
      __m512i words[2 * VECTORS];
      unrolled<2 * VECTORS>([&](int j) { words[j] = __m512i(to[j]); });
      unrolled<VECTORS>([&](int j) {
        to[j] = Vector(_mm512_permutex2var_epi16(words[2 * j], lows, words[2 * j + 1]));
        to[VECTORS + j] = Vector(_mm512_permutex2var_epi16(words[2 * j], highs, words[2 * j + 1]));
      });
    }
  }
}

// Vectors are interleaved in quarters. So order a panel's bfloat16 values such that its columns come out in turn.
inline void order_for_interleaving(Vector* panel) {
  for (int64_t n = 0; n < DEPTH * PANEL_VECTORS; n++)
    panel[n] = Vector(_mm512_permutexvar_epi64(__m512i{0, 4, 1, 5, 2, 6, 3, 7}, __m512i(panel[n])));
}

// Return the panel's row for the lowest bit of `mask`, and clear that bit.
inline const Vector* take_row(const Vector* panel, uint64_t& mask) {
  const Vector* row = panel + __builtin_ctzll(mask) * PANEL_VECTORS;
  mask &= mask - 1;
  return row;
}

// Add the panel's rows that `mask` names to `from`, each times its factor, and write the sums to `to`.
[[gnu::noinline, gnu::flatten]] void add_floats(const char* factors, uint64_t mask, const Vector* panel,
                                                const Vector* from, Vector* to) {
  Vector sums[PANEL_VECTORS];
  unrolled<PANEL_VECTORS>([&](int j) { sums[j] = from[j]; });
  while (mask) {
    const float factor = reinterpret_cast<const float*>(factors)[__builtin_ctzll(mask)];
    const Vector* row = take_row(panel, mask);
    unrolled<PANEL_VECTORS>([&](int j) { sums[j] += factor * row[j]; });
  }
  unrolled<PANEL_VECTORS>([&](int j) { to[j] = sums[j]; });
}

// The same in bfloat16, where two rows are interleaved into words and added at once.
[[gnu::noinline, gnu::flatten]] void add_halves(const char* factors, uint64_t mask, const Vector* panel,
                                                const Vector* from, Vector* to) {
  Vector sums[2 * PANEL_VECTORS];
  unrolled<2 * PANEL_VECTORS>([&](int j) { sums[j] = from[j]; });
  if (__builtin_parityll(mask)) mask |= mask + 1;  // a zero completes the last pair
  alignas(Vector) uint16_t chosen[DEPTH];
  _mm512_storeu_si512(chosen, _mm512_maskz_compress_epi16(mask, _mm512_loadu_si512(factors)));
  const __m512i later = _mm512_maskz_compress_epi16(mask >> 32, _mm512_loadu_si512(factors + sizeof(Vector)));
  _mm512_storeu_si512(chosen + __builtin_popcount(mask), later);
  for (const uint32_t* word = reinterpret_cast<uint32_t*>(chosen); mask; word++) {
    const __m512bh pair = __m512bh(*word + Words{});
    const Vector* first = take_row(panel, mask);
    const Vector* second = take_row(panel, mask);
    unrolled<PANEL_VECTORS>([&](int j) {
      __m512i x = __m512i(first[j]);
      __m512i y = __m512i(second[j]);
      asm("" : "+v"(x), "+v"(y));  // or the compiler may load each twice
      sums[2 * j] = _mm512_dpbf16_ps(sums[2 * j], pair, __m512bh(_mm512_unpacklo_epi16(x, y)));
      sums[2 * j + 1] = _mm512_dpbf16_ps(sums[2 * j + 1], pair, __m512bh(_mm512_unpackhi_epi16(x, y)));
    });
  }
  unrolled<2 * PANEL_VECTORS>([&](int j) { to[j] = sums[j]; });
}

// Compute the rows `first` to `end` of one member, which are no more than BLOCK.
template <bool HALF>
void multiply_sparse(const Product p, int64_t member, int64_t first, int64_t end) {
  constexpr int WIDTH = PANEL_VECTORS * values_in_vector(HALF);
  constexpr int SUMS = WIDTH / LANES;
  constexpr int FACTORS = DEPTH / values_in_vector(HALF);  // vectors of a row's factors for one panel
  constexpr auto add_rows = HALF ? add_halves : add_floats;
  static thread_local Scratch scratch;
  Vector* const panel = scratch.reserve(DEPTH * PANEL_VECTORS + BLOCK * (SUMS + FACTORS));
  Vector* const partial = panel + DEPTH * PANEL_VECTORS;  // each row's sums over the panels so far
  Vector* const copied = partial + BLOCK * SUMS;          // the factors, where the rows of `a` are not dense
  const bool copies_a = !p.a.is_dense(2);

  int64_t live[BLOCK];
  const int64_t count = live_rows(p, member, first, end, live);
  for (int64_t left = 0; count && left < p.b.sizes[2]; left += WIDTH) {
    const int64_t width = least(p.b.sizes[2] - left, WIDTH);
    Vector bias[SUMS];
    load_bias<SUMS>(p, member, left, bias);
    for (int64_t top = 0; top < p.b.sizes[1]; top += DEPTH) {
      if (copies_a) copy_rows<HALF, FACTORS>(p.a, member, first, end, top, DEPTH, copied);
      const auto factors = [&](int64_t i) {
        return copies_a ? reinterpret_cast<char*>(copied + i * FACTORS) : p.a.at(member, live[i], top);
      };
      uint64_t masks[BLOCK];
      for (int64_t i = 0; i < count; i++) masks[i] = nonzero<HALF>(factors(i));
      copy_rows<HALF, PANEL_VECTORS>(p.b, member, top, top + DEPTH, left, width, panel);
      if (HALF) order_for_interleaving(panel);
      for (int64_t i = 0; i < count; i++) {
        Vector* const sums = partial + i * SUMS;
        add_rows(factors(i), masks[i], panel, top ? sums : bias, sums);
        if (top + DEPTH == p.b.sizes[1]) write<SUMS>(p, sums, member, live[i], left, width);
      }
    }
  }
}

}  // namespace

#endif
