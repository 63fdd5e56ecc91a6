// One type to a file, so that they compile side by side.
#include "attention/cuda/sm90/persistent.cuh"

namespace kv::cuda::sm90 {

template void launch_persistent<kBFloat16, 0>(const Launch&, const Params&);
template void launch_persistent<kBFloat16, 1>(const Launch&, const Params&);
template void launch_persistent<kBFloat16, 2>(const Launch&, const Params&);
template void launch_persistent<kBFloat16, 3>(const Launch&, const Params&);
template void launch_persistent<kBFloat16, 4>(const Launch&, const Params&);
template void launch_persistent<kBFloat16, 5>(const Launch&, const Params&);

}  // namespace kv::cuda::sm90
