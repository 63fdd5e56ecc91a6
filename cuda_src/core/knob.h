#pragma once

#include <cstdlib>

// Overrides a tuning constant from the environment, for sweeps.
#define KV_KNOB(name, fallback) (std::getenv(name) ? std::atoi(std::getenv(name)) : (fallback))
