// Adam's step and the targets' move, for lists of tensors. Those of one row are dense, and laid out alike.

#include <cstdint>

#include <omp.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

namespace {

constexpr int64_t THREADED = 16'384;  // values, from which more threads pay
constexpr int64_t BLOCK = 16;         // values that stay with one thread, so that threads share no cache line

using List = const AtenTensorHandle*;

int64_t size_of(AtenTensorHandle tensor) {
  int64_t size;
  aoti_torch_get_numel(tensor, &size);
  return size;
}

bool is_double(AtenTensorHandle tensor) {
  int32_t dtype;
  aoti_torch_get_dtype(tensor, &dtype);
  return dtype == aoti_torch_dtype_float64();
}

template <typename T>
T* values(AtenTensorHandle tensor) {
  void* data;
  aoti_torch_get_data_ptr(tensor, &data);
  return static_cast<T*>(data);
}

double scalar(AtenTensorHandle tensor) { return is_double(tensor) ? *values<double>(tensor) : *values<float>(tensor); }

// Call `work(zero, row, first, end)` with each thread's share of each tensor. `zero` has the tensor's type.
template <typename Work>
void for_each(List tensors, int64_t rows, const Work& work) {
  const auto run = [&](int64_t thread, int64_t threads) {
    for (int64_t row = 0; row < rows; row++) {
      const int64_t size = size_of(tensors[row]);
      const int64_t first = size * thread / threads / BLOCK * BLOCK;
      const int64_t end = thread + 1 == threads ? size : size * (thread + 1) / threads / BLOCK * BLOCK;
      is_double(tensors[row]) ? work(0.0, row, first, end) : work(0.0f, row, first, end);
    }
  };
  int64_t total = 0;
  for (int64_t row = 0; row < rows; row++) total += size_of(tensors[row]);
  if (total < THREADED || omp_get_max_threads() == 1) return run(0, 1);
#pragma omp parallel
  run(omp_get_thread_num(), omp_get_num_threads());
}

inline float root_of(float x) { return __builtin_sqrtf(x); }
inline double root_of(double x) { return __builtin_sqrt(x); }
inline float magnitude(float x) { return __builtin_fabsf(x); }
inline double magnitude(double x) { return __builtin_fabs(x); }

}  // namespace

// Inductor ends each call with a null pointer, for the result that there is not.

extern "C" AOTITorchError aoti_torch_cpu_adam(List params, int64_t rows, List grads, int64_t, List firsts, int64_t,
                                              List seconds, int64_t, List counts, int64_t, List numbers, int64_t given,
                                              int32_t decoupled, double negligible, ...) {
  const double lr = scalar(numbers[0]);
  const double beta1 = scalar(numbers[1]);
  const double beta2 = scalar(numbers[2]);
  const double decay = given > 4 ? scalar(numbers[4]) : 0;
  for_each(params, rows, [&]<typename T>(T, int64_t row, int64_t start, int64_t end) {
    const double count = scalar(counts[row]);
    const T size = lr / (1 - __builtin_pow(beta1, count));
    const T correction = 1 / root_of(1 - __builtin_pow(beta2, count));
    const T eps = scalar(numbers[3]);
    const T kept = decoupled ? 1 - lr * decay : 1;
    const T of_param = decoupled ? 0 : decay;
    const T of_grad = 1 - beta1;
    const T of_second = beta2;
    const T of_square = 1 - beta2;
    const T tiny = negligible;
    const T* grad = values<T>(grads[row]);
    T* param = values<T>(params[row]);
    T* firsts_of_row = values<T>(firsts[row]);
    T* seconds_of_row = values<T>(seconds[row]);
#pragma omp simd
    for (int64_t i = start; i < end; i++) {
      const T pull = grad[i] + param[i] * of_param;
      const T first = firsts_of_row[i] + (pull - firsts_of_row[i]) * of_grad;
      const T second = seconds_of_row[i] * of_second + pull * pull * of_square;
      param[i] = param[i] * kept - size * first / (root_of(second) * correction + eps);
      firsts_of_row[i] = magnitude(first) <= tiny ? 0 : first;
      seconds_of_row[i] = second <= tiny ? 0 : second;
    }
  });
  return AOTI_TORCH_SUCCESS;
}

extern "C" AOTITorchError aoti_torch_cpu_move(List targets, int64_t rows, List sources, int64_t,
                                              AtenTensorHandle rate, ...) {
  for_each(targets, rows, [&]<typename T>(T, int64_t row, int64_t start, int64_t end) {
    T* target = values<T>(targets[row]);
    const T* source = values<T>(sources[row]);
    // As torch does, it goes from the nearer end, so that a rate of 1 copies exactly.
    const T weight = scalar(rate);
    const T* nearer = weight < 0.5 ? target : source;
    const T share = weight < 0.5 ? weight : weight - 1;
#pragma omp simd
    for (int64_t i = start; i < end; i++) target[i] = nearer[i] + (source[i] - target[i]) * share;
  });
  return AOTI_TORCH_SUCCESS;
}
