#include "attention/cuda/latent/many_rows.cuh"

namespace kv::cuda::latent {

template void launch_many_rows<kFloat16Latents>(const Launch&, const ManyRowsParams&);
template void launch_many_rows<kBFloat16Latents>(const Launch&, const ManyRowsParams&);
template void launch_many_rows<kE4M3Latents>(const Launch&, const ManyRowsParams&);
template void launch_many_rows<kV32Records>(const Launch&, const ManyRowsParams&);
template void launch_many_rows<kV4Records>(const Launch&, const ManyRowsParams&);

}  // namespace kv::cuda::latent
