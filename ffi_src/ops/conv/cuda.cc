// Which kernel a convolution runs on.
#include "ops/conv/conv.h"
#include "ops/conv/sm90/kernels.h"

namespace jaxkern {
namespace {

template <class Args>
void run_members(Executor stream, std::span<const Args> members) {
#ifdef JAXKERN_SM90
  const auto is_supported = [](const Args& args) { return sm90::supports(args); };
  if (std::ranges::all_of(members, is_supported) && runs_sm90())
    return sm90::conv1d(stream, members);
#endif
  if (members.size() == 1) return conv1d_direct(stream, members[0]);
  for (const Args& args : members) run_members<Args>(stream, {&args, 1});
}

}  // namespace

void conv1d(Executor stream, std::span<const ConvArgs> members) { run_members(stream, members); }

void conv1d(Executor stream, std::span<const AntiAliasConvArgs> members) {
  run_members(stream, members);
}

void conv1d(Executor stream, const ResidualUnitArgs& args) {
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
