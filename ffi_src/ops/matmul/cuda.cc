// Which kernel a product runs on.
#include "ops/matmul/matmul.h"
#include "ops/matmul/sm90/kernel.h"

namespace jaxkern {

void matmul(Executor stream, const MatmulArgs& args) {
#ifdef JAXKERN_SM90
  if (sm90::supports(args) && runs_sm90()) return sm90::matmul(stream, args);
#endif
  matmul_shared(stream, args);
}

}  // namespace jaxkern
