// An LSTM or a GRU over all the steps of its sequences, and its gradient. scan.py has the shapes, and a twin.
// Sequences are independent, so each thread takes some of them through all their steps.

#include <initializer_list>

#include "kernels.h"

namespace {

// exp(x) - 1, to float32's precision also near 0. With x = n·log 2 + r, it is 2^n·(exp(r) - 1) + 2^n - 1.
inline Vector expm1(Vector x) {
  constexpr float ROUNDER = 12582912;  // 1.5·2^23: a sum with it is whole, and has n in its low bits
  x = x < -80 ? -80 : x > 80 ? 80 : x;
  const Vector shifted = x * 1.44269504f + ROUNDER;
  const Vector n = shifted - ROUNDER;
  const Vector r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Vector series = r * (1.f / 5040) + 1.f / 720;
  for (const float term : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2}) series = series * r + term;
  const Vector power = Vector((Words(shifted) + 127) << 23);
  return power * (r + r * r * series) + (power - 1);
}

inline Vector sigmoid(Vector x) { return 1 / (2 + expm1(-x)); }

inline Vector tanh(Vector x) {
  const Vector grown = expm1(2 * x);
  return grown / (grown + 2);
}

// One vector of units, at one step of one sequence. Its parts, such as the gates, are `width` floats apart.
struct Units {
  float* first;
  int64_t width;
  int64_t count;

  Vector operator[](int part) const { return load(first + part * width, count); }
  void set(int part, Vector x) const { store(first + part * width, x, count); }
};

// On entry, `gates` holds the last output's share of each gate.
inline void lstm_step(Units inputs, Units before, Units after, Units gates) {
  const Vector input = sigmoid(inputs[0] + gates[0]);
  const Vector forget = sigmoid(inputs[1] + gates[1]);
  const Vector candidate = tanh(inputs[2] + gates[2]);
  const Vector output = sigmoid(inputs[3] + gates[3]);
  const Vector cell = forget * before[1] + input * candidate;
  gates.set(0, input);
  gates.set(1, forget);
  gates.set(2, candidate);
  gates.set(3, output);
  after.set(0, output * tanh(cell));
  after.set(1, cell);
}

inline void gru_step(Units inputs, Units before, Units after, Units gates) {
  const Vector reset = sigmoid(inputs[0] + gates[0]);
  const Vector keep = sigmoid(inputs[1] + gates[1]);
  const Vector candidate = tanh(inputs[2] + reset * gates[2]);
  gates.set(0, reset);
  gates.set(1, keep);
  gates.set(3, candidate);
  after.set(0, candidate + keep * (before[0] - candidate));
}

// `carried` is the gradient of a state that bypasses the weight: on entry that of `after`, and then that of `before`.
inline void lstm_back(Units grad, Vector of_output, Units carried, Units before, Units after, Units gates,
                      Units of_gates) {
  const Vector input = gates[0];
  const Vector forget = gates[1];
  const Vector candidate = gates[2];
  const Vector output = gates[3];
  const Vector squashed = tanh(after[1]);
  const Vector of_cell = grad[1] + carried[1] + of_output * output * (1 - squashed * squashed);
  of_gates.set(0, of_cell * candidate * input * (1 - input));
  of_gates.set(1, of_cell * before[1] * forget * (1 - forget));
  of_gates.set(2, of_cell * input * (1 - candidate * candidate));
  of_gates.set(3, of_output * squashed * output * (1 - output));
  carried.set(0, Vector{});
  carried.set(1, of_cell * forget);
}

inline void gru_back(Vector of_output, Units carried, Units before, Units gates, Units of_gates) {
  const Vector reset = gates[0];
  const Vector keep = gates[1];
  const Vector candidate = gates[3];
  const Vector of_candidate = of_output * (1 - keep) * (1 - candidate * candidate);
  of_gates.set(0, of_candidate * gates[2] * reset * (1 - reset));
  of_gates.set(1, of_output * (before[0] - candidate) * keep * (1 - keep));
  of_gates.set(2, of_candidate * reset);
  of_gates.set(3, of_candidate);
  carried.set(0, of_output * keep);
}

// The first `columns` of one step of (sequences, steps, features), as a matrix with a row for each sequence.
Stack at_step(const Stack& x, int64_t step, int64_t columns) {
  Stack matrix;
  matrix.data = x.at(0, step, 0);
  matrix.sizes[1] = x.sizes[0];
  matrix.sizes[2] = columns;
  matrix.strides[1] = x.strides[0];
  matrix.strides[2] = sizeof(float);
  return matrix;
}

// Call `visit(units)` for each vector of units of some sequences, where `units(x, step)` finds them in a tensor.
template <typename Visit>
inline void each_vector(int64_t first, int64_t end, int64_t width, const Visit& visit) {
  for (int64_t row = first; row < end; row++)
    for (int64_t unit = 0; unit < width; unit += LANES)
      visit([=](const Stack& x, int64_t step) {
        return Units{reinterpret_cast<float*>(x.at(row, step, 0)) + unit, width, width - unit};
      });
}

}  // namespace

extern "C" AOTITorchError aoti_torch_cpu_scan(AtenTensorHandle all_inputs, AtenTensorHandle weight,
                                              AtenTensorHandle bias, AtenTensorHandle first_state,
                                              AtenTensorHandle* made_states, AtenTensorHandle* made_gates) {
  const Stack inputs(all_inputs);
  const Stack start(first_state);
  Product recurrent;
  recurrent.b = Stack(weight);
  recurrent.bias = Stack(bias);
  const int64_t rows = inputs.sizes[0];
  const int64_t steps = inputs.sizes[1];
  const int64_t columns = inputs.sizes[2];
  const int64_t width = recurrent.b.sizes[1];
  const int64_t state_size = start.sizes[2];
  if (const AOTITorchError error = allocate({rows, steps + 1, state_size}, 3, false, made_states)) return error;
  if (const AOTITorchError error = allocate({rows, steps, 4 * width}, 3, false, made_gates)) return error;
  const Stack states(*made_states);
  const Stack gates(*made_gates);
  share(rows, rows * steps * columns * width, [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; row++)
      std::memcpy(states.at(row, 0, 0), start.at(0, row, 0), state_size * sizeof(float));
    Product product = recurrent;
    for (int64_t t = 0; t < steps; t++) {
      product.a = at_step(states, t, width);
      product.out = at_step(gates, t, columns);
      product.compute(0, first, end);
      each_vector(first, end, width, [&](auto units) {
        if (state_size > width) lstm_step(units(inputs, t), units(states, t), units(states, t + 1), units(gates, t));
        else gru_step(units(inputs, t), units(states, t), units(states, t + 1), units(gates, t));
      });
    }
  });
  return AOTI_TORCH_SUCCESS;
}

extern "C" AOTITorchError aoti_torch_cpu_scan_back(AtenTensorHandle all_grads, AtenTensorHandle weight,
                                                   AtenTensorHandle all_states, AtenTensorHandle all_gates,
                                                   AtenTensorHandle* made_of_gates, AtenTensorHandle* made_of_start) {
  const Stack grads(all_grads);
  const Stack states(all_states);
  const Stack gates(all_gates);
  Product recurrent;
  recurrent.b = Stack(weight);
  const int64_t rows = gates.sizes[0];
  const int64_t steps = gates.sizes[1];
  const int64_t columns = recurrent.b.sizes[1];
  const int64_t width = recurrent.b.sizes[2];
  const int64_t state_size = states.sizes[2];
  if (const AOTITorchError error = allocate(gates.sizes, 3, false, made_of_gates)) return error;
  if (const AOTITorchError error = allocate({rows, 2, state_size}, 3, false, made_of_start)) return error;
  const Stack of_gates(*made_of_gates);
  const Stack carried(*made_of_start);  // the gradient of a state: what bypasses the weight, and what goes through it
  recurrent.out = at_step(carried, 1, width);
  share(rows, rows * steps * columns * width, [&](int64_t first, int64_t end) {
    std::memset(carried.at(first, 0, 0), 0, (end - first) * 2 * state_size * sizeof(float));
    Product product = recurrent;
    for (int64_t t = steps - 1; t >= 0; t--) {
      each_vector(first, end, width, [&](auto units) {
        const Units grad = units(grads, t + 1);
        const Units direct = units(carried, 0);
        const Vector of_output = grad[0] + direct[0] + units(carried, 1)[0];
        const Units before = units(states, t);
        if (state_size > width)
          lstm_back(grad, of_output, direct, before, units(states, t + 1), units(gates, t), units(of_gates, t));
        else
          gru_back(of_output, direct, before, units(gates, t), units(of_gates, t));
      });
      product.a = at_step(of_gates, t, columns);
      product.compute(0, first, end);
    }
  });
  return AOTI_TORCH_SUCCESS;
}
