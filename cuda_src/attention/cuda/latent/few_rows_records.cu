// A few formats to a file, so that they compile side by side.
#include "attention/cuda/latent/few_rows.cuh"

namespace kv::cuda::latent {

template void launch_few_rows<kV32Records>(const Launch&, const Params&, int);
template void launch_few_rows<kV4Records>(const Launch&, const Params&, int);

}  // namespace kv::cuda::latent
