// Finds the vectors and the lines of a conversion.
#pragma once

#include "copy/cuda/batch.h"

namespace kv::cuda {

// Makes a planned move's axes count vectors, with the axes of a line first. Where a side is transposed, the
// axis along which it is contiguous comes next. False, with nothing changed, if elements must go one by one.
bool find_vectors(Move& move, Vectors& vectors);

}  // namespace kv::cuda
