#include "jaxkern/cpu/elementwise.h"
#include "ops/add/add.h"

namespace jaxkern {

void add(Executor pool, const ElementwiseArgs& args) {
  dispatch_addend(args.dtype, [&]<class T>() { map_elements<T>(pool, args, Add{}); });
}

}  // namespace jaxkern
