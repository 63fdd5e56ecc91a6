// A record of bad GPU indices for one call alone.
#pragma once

#include <memory>

#include "core/fault.h"
#include "core/launch.h"

namespace kv::cuda {

// Gives a launch a record of its own. Its fault reaches raise_recorded_fault() once, like any other, but also
// stays in the result. Call it before anything is launched.
std::shared_ptr<const FaultRecord> keep_own_faults(Launch& launch);

// Throws IndexError if the record holds a fault. It clears nothing.
void raise_fault(const FaultRecord& record);

}  // namespace kv::cuda
