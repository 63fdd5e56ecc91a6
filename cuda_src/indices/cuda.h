#pragma once

#include "core/launch.h"
#include "indices/table_slots.h"

namespace kv::cuda {

// Every array lies on the launch's GPU, which is current, and none is empty but the table.

// Unsigned indices as int64, in scratch memory.
View widen_indices(Launch& launch, const View& indices);

void table_slots(Launch& launch, const SlotsPlan& plan);

}  // namespace kv::cuda
