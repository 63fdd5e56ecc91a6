// Finds a move's vectors, and the lines in which a batch takes them.
#pragma once

#include "copy/cuda/batch.h"

namespace kv::cuda {

// Makes a planned move's axes count vectors, with the axes of a line first. Where lines are interleaved, the
// axis from one to its neighbour comes next. False, with nothing changed, if elements must go one by one.
bool find_vectors(Move& move, Vectors& vectors);

}  // namespace kv::cuda
