// The two ways to scatter-add. Each sums in float32 in an order that depends only on the indices.
#pragma once

#include "ops/gather/gather.h"

namespace jaxkern {

void scatter_add_in_tiles(Executor, const GatherArgs&);
void scatter_add_by_sorting(Executor, const GatherArgs&, Workspace);

}  // namespace jaxkern
