// What stands around the C++ that Inductor writes for a part of an update, so that Python can call it.
// Inductor's own container would take three seconds to compile, for each part.

#include <array>
#include <cmath>
#include <limits>
#include <optional>

#include <c10/util/generic_math.h>
#include <torch/csrc/inductor/aoti_runtime/device_utils.h>
#include <torch/csrc/inductor/aoti_runtime/scalar_to_tensor.h>
#include <torch/csrc/inductor/aoti_runtime/utils.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

using namespace torch::aot_inductor;

// Of Python's stable ABI. They are declared here, as its headers may not be installed.
extern "C" {
struct PyObject;
extern PyObject* PyExc_RuntimeError;
PyObject* PyCapsule_New(void*, const char*, void (*)(PyObject*));
void* PyCapsule_GetPointer(PyObject*, const char*);
void PyErr_SetString(PyObject*, const char*);
void PyEval_RestoreThread(void*);
void* PyEval_SaveThread();
PyObject* PyList_GetItem(PyObject*, std::ptrdiff_t);
PyObject* PyList_New(std::ptrdiff_t);
int PyList_SetItem(PyObject*, std::ptrdiff_t, PyObject*);
}

// The generated code is a method of a class that has this member.
struct Model {
  int32_t device_idx_ = -1;
};

// A part runs with no gradients, and lets Python's other threads go on.
struct Running {
  const bool gradients = aoti_torch_grad_mode_is_enabled();
  void* const thread = PyEval_SaveThread();

  Running() { aoti_torch_grad_mode_set_enabled(false); }

  ~Running() {
    aoti_torch_grad_mode_set_enabled(gradients);
    PyEval_RestoreThread(thread);
  }
};

// Run a part. Its inputs and outputs are lists of capsules of handles, all of which the caller frees.
// The part frees copies of them: to free a tensor's last handle outside Python, it would have to take the GIL.
template <class Part, size_t INPUTS, size_t OUTPUTS>
PyObject* call(PyObject* capsules) {
  std::array<AtenTensorHandle, INPUTS> inputs;
  std::array<AtenTensorHandle, OUTPUTS> outputs;
  for (size_t i = 0; i < INPUTS; i++) {
    void* handle = PyCapsule_GetPointer(PyList_GetItem(capsules, i), nullptr);
    aoti_torch_new_tensor_handle(static_cast<AtenTensorHandle>(handle), &inputs[i]);
  }
  try {
    const Running running;
    Part().run(inputs.data(), outputs.data());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    return nullptr;
  }
  PyObject* results = PyList_New(OUTPUTS);
  for (size_t i = 0; i < OUTPUTS; i++) PyList_SetItem(results, i, PyCapsule_New(outputs[i], nullptr, nullptr));
  return results;
}
