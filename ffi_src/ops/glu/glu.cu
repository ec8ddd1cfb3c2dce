#include "jaxkern/cuda/elementwise.cuh"
#include "ops/glu/glu.h"

namespace jaxkern {

void gated_unit(Executor stream, const ElementwiseArgs& args, Pass pass,
                Nonlinearity nonlinearity) {
  dispatch_gated_unit(args.dtype, pass, nonlinearity,
                      [&]<class T>(auto unit) { map_elements<T>(stream, args, unit); });
}

}  // namespace jaxkern
