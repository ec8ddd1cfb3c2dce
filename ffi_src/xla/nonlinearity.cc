#include "jaxkern/nonlinearity.h"

#include "jaxkern/call.h"

namespace jaxkern {

Nonlinearity take_nonlinearity(const Call& call, bool gated, bool may_be_none) {
  const auto name = call.attribute<std::string_view>("activation");
  const Nonlinearity unit{
      may_be_none && name == "none" ? Activation::kNone : parse_activation(name), gated,
      call.attribute<float>("limit", INFINITY), call.attribute<float>("value_offset", 0)};
  require(gated || !unit.adjusts(), "limit and value_offset need a gate");
  return unit;
}

}  // namespace jaxkern
