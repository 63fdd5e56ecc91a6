#include "runtime/tensor_map.h"

#include <cuda.h>
#include <cuda_runtime.h>

#include <algorithm>

#include "core/error.h"
#include "runtime/device.h"

namespace kv::cuda {

TensorMap make_tensor_map(const Launch& launch, const Tensor4d& tensor, int box_rows) {
  static_assert(sizeof(TensorMap) == sizeof(CUtensorMap) && alignof(TensorMap) >= alignof(CUtensorMap));
  static const auto encode = [&] {
    void* function;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          launch.op, "looking up cuTensorMapEncodeTiled");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  cuuint64_t sizes[4], strides[3];
  std::copy_n(tensor.sizes, 4, sizes);
  // An axis of size 1 has stride 0, which the driver refuses.
  for (int axis = 0; axis < 3; ++axis)
    strides[axis] = tensor.sizes[axis + 1] > 1 ? tensor.stride_bytes[axis] : 16;
  const cuuint32_t box[] = {cuuint32_t(128 / tensor.itemsize), cuuint32_t(box_rows), 1, 1},
                   steps[] = {1, 1, 1, 1};
  TensorMap map;
  CUresult status = encode(
      reinterpret_cast<CUtensorMap*>(&map),
      tensor.itemsize == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 4,
      const_cast<char*>(tensor.data), sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    fail(ErrorKind::kCuda, launch.op, "making a tensor map failed with driver error ", status);
  return map;
}

}  // namespace kv::cuda
