#include "jaxkern/cuda/elementwise.cuh"
#include "ops/add/add.h"

namespace jaxkern {

void add(Executor stream, const ElementwiseArgs& args) {
  dispatch_addend(args.dtype, [&]<class T>() { map_elements<T>(stream, args, Add{}); });
}

}  // namespace jaxkern
