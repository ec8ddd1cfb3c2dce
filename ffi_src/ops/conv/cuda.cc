// Which kernel a convolution runs on.
#include "ops/conv/conv.h"
#include "ops/conv/sm90/kernels.h"

namespace jaxkern {

void conv1d(Executor stream, const ConvArgs& args) {
#ifdef JAXKERN_SM90
  if (sm90::supports(args) && runs_sm90()) return sm90::conv1d(stream, args);
#endif
  conv1d_direct(stream, args);
}

void conv1d(Executor stream, const AntiAliasConvArgs& args) {
#ifdef JAXKERN_SM90
  if (sm90::supports(args) && runs_sm90()) return sm90::conv1d(stream, args);
#endif
  conv1d_direct(stream, args);
}

void conv1d_weight_gradient(Executor stream, const WeightGradientArgs& args) {
#ifdef JAXKERN_SM90
  if (sm90::supports(args) && runs_sm90()) return sm90::conv1d_weight_gradient(stream, args);
#endif
  conv1d_weight_gradient_direct(stream, args);
}

}  // namespace jaxkern
