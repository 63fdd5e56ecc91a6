// One type to a file, so that they compile side by side.
#include "attention/cuda/sm80/decode.cuh"

template void kv::cuda::launch_decode<kv::kFloat16>(const Launch&, const TensorParams&, int);
