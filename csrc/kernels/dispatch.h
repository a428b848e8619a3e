#pragma once

#include <vector>

#include "kernels.h"

namespace sooner {

// The variants that this processor runs, fastest first.
std::vector<const Kernels*> supported_variants();

}  // namespace sooner
