// A few formats to a file, so that they compile side by side.
#include "attention/cuda/latent/few_rows.cuh"

namespace kv::cuda::latent {

template void launch_few_rows<kFloat16Latents>(const Launch&, const Params&, int);
template void launch_few_rows<kBFloat16Latents>(const Launch&, const Params&, int);
template void launch_few_rows<kE4M3Latents>(const Launch&, const Params&, int);
template void launch_few_rows<kE5M2Latents>(const Launch&, const Params&, int);

}  // namespace kv::cuda::latent
