// Holds a package's inputs to what it was compiled for. AOTInductor checks nothing by default.
#include <stdexcept>
#include <string>

namespace flexind_inputs {

using torch::aot_inductor::RAIIAtenTensorHandle;

struct Dimension {
  int64_t size, stride, least, most;
};

template <class Result, class Getter>
static Result get(Getter getter, AtenTensorHandle tensor) {
  Result result;
  AOTI_TORCH_ERROR_CODE_CHECK(getter(tensor, &result));
  return result;
}

[[noreturn]] static inline void refuse(int input, const std::string& reason) {
  throw std::runtime_error("flexind: input " + std::to_string(input) + " " + reason);
}

static inline void check_kind(int input, AtenTensorHandle tensor, int64_t rank, int32_t dtype, int32_t device_type,
                              const char* expected) {
  if (get<int64_t>(aoti_torch_get_dim, tensor) != rank || get<int32_t>(aoti_torch_get_dtype, tensor) != dtype ||
      get<int32_t>(aoti_torch_get_device_type, tensor) != device_type)
    refuse(input, std::string("must be ") + expected + ", as it was at export");
}

static inline void check_size(int input, size_t axis, int64_t size, const Dimension& wanted) {
  if (size == wanted.size && size >= wanted.least && size <= wanted.most) return;
  const std::string found = "has size " + std::to_string(size) + " in dimension " + std::to_string(axis);
  if (size != wanted.size)
    refuse(input, found + ", where the exported shapes call for " + std::to_string(wanted.size));
  const std::string most = wanted.most == INT64_MAX ? "any" : std::to_string(wanted.most);
  refuse(input, found + ", outside the exported range of " + std::to_string(wanted.least) + " to " + most);
}

static inline void check_not_zero(int64_t size) {
  if (size < 1) throw std::runtime_error("flexind: a package cannot run attention with a batch or a length of 0");
}

// An input of other strides is replaced by a copy, unless the model writes to it.
template <size_t Rank>
static void conform(int input, RAIIAtenTensorHandle& tensor, const Dimension (&wanted)[Rank], bool written) {
  const int64_t* sizes = get<int64_t*>(aoti_torch_get_sizes, tensor);
  const int64_t* found = get<int64_t*>(aoti_torch_get_strides, tensor);
  int64_t strides[Rank];
  bool same = true, empty = false, expanded = false;
  for (size_t axis = 0; axis < Rank; axis++) {
    check_size(input, axis, sizes[axis], wanted[axis]);
    strides[axis] = wanted[axis].stride;
    same &= sizes[axis] == 1 || found[axis] == strides[axis];
    empty |= sizes[axis] == 0;
    expanded |= sizes[axis] > 1 && strides[axis] == 0;
  }
  if (same || empty) return;
  if (written) refuse(input, "is changed in place, so it must have the strides that it had at export");
  if (expanded) refuse(input, "was an expanded view at export, so it must have the strides that it had then");
  AtenTensorHandle handle;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(Rank, sizes, strides, get<int32_t>(aoti_torch_get_dtype, tensor),
                                                       get<int32_t>(aoti_torch_get_device_type, tensor),
                                                       get<int32_t>(aoti_torch_get_device_index, tensor), &handle));
  RAIIAtenTensorHandle copy(handle);
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(copy, tensor, /*non_blocking=*/0));
  tensor = std::move(copy);
}

}  // namespace flexind_inputs
