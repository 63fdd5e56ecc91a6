// One type to a file, so that they compile side by side.
#include "cuda/attention_decode.cuh"

template void kv::cuda::launch_decode<kv::kBFloat16>(const Launch&, const TensorParams&, int);
