// An exchange between learners, from within a compiled update. It calls the operator that distributed.py defines.

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

extern "C" AOTITorchError aoti_torch_cpu_exchange(AtenTensorHandle values, AtenTensorHandle token, int32_t largest,
                                                  AtenTensorHandle* reduced, AtenTensorHandle* next_token) {
  aoti_torch_new_tensor_handle(values, &values);  // the dispatcher frees the handles that it is given
  aoti_torch_new_tensor_handle(token, &token);
  StableIValue stack[] = {reinterpret_cast<StableIValue>(values), reinterpret_cast<StableIValue>(token), largest != 0};
  if (const AOTITorchError error = aoti_torch_call_dispatcher("distreplay::exchange", "", stack)) return error;
  *reduced = reinterpret_cast<AtenTensorHandle>(stack[0]);
  *next_token = reinterpret_cast<AtenTensorHandle>(stack[1]);
  return AOTI_TORCH_SUCCESS;
}
