#include "jaxkern/cpu/elementwise.h"
#include "ops/glu/glu.h"

namespace jaxkern {

void gated_unit(Executor pool, const ElementwiseArgs& args, Pass pass, Nonlinearity nonlinearity) {
  dispatch_gated_unit(args.dtype, pass, nonlinearity,
                      [&]<class T>(auto unit) { map_elements<T>(pool, args, unit); });
}

}  // namespace jaxkern
