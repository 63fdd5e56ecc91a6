#include "attention/cuda/sm80/decode.cuh"

namespace kv::cuda {

void launch_decode_nvfp4(const Launch& launch, const TensorParams& common, const GroupedLayer& layer,
                         int dim) {
  Nvfp4Params params{common, {common.scales[0], common.scales[1]}};
  // What remains of the format is the scale of the scales.
  params.format.scale_kind = layer.parts[0].static_scales.at ? kStaticScales : kUniformScale;
  for (int part = 0; part < 2; ++part) {
    const StaticScales& scales = layer.parts[part].static_scales;
    params.scales[part] = {scales.at, 0, 0, scales.head_bytes};
  }
  if (dim == 256) return launch_decode_shape<kE2M1, 256, 16>(launch, params);
  if (params.config.warp_rows == 16) return launch_decode_shape<kE2M1, 128, 16>(launch, params);
  launch_decode_shape<kE2M1, 128, 32>(launch, params);
}

}  // namespace kv::cuda
