#include "jaxkern/nonlinearity.h"

#include "jaxkern/call.h"

namespace jaxkern {

Activation take_activation(const Call& call, const std::string& prefix) {
  const auto name = call.attribute<std::string_view>(prefix + "activation", "none");
  if (name == "none") return {};
  Activation activation = parse_activation(name);
  if (activation == Activation::kLeakyRelu) {
    activation.negative_slope = call.attribute<float>(prefix + "negative_slope");
  }
  return activation;
}

Nonlinearity take_nonlinearity(const Call& call, bool gated, bool may_be_none) {
  const bool is_none = call.attribute<std::string_view>("activation") == "none";
  require(may_be_none || !is_none, "unknown activation 'none'");
  const Nonlinearity unit{take_activation(call), gated, call.attribute<float>("limit", INFINITY),
                          call.attribute<float>("value_offset", 0)};
  require(gated || !unit.adjusts(), "limit and value_offset need a gate");
  return unit;
}

}  // namespace jaxkern
