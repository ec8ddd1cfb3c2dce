// One custom call may stand for several independent calls of its target, so that they can share a
// launch. Those are its members. Their buffers come one member after another, and the names of
// member m's attributes start with "m.", apart from the first member's.
#pragma once

#include <string>
#include <vector>

#include "jaxkern/error.h"

namespace jaxkern {

inline constexpr int kMostMembers = 3;  // the branches of a vocoder's stage

// Returns `take()` for each member of a `Call`.
template <class Call, class F>
auto take_members(Call& call, F take) {
  const auto count = call.template attribute<int64_t>("members", 1);
  require(0 < count && count <= kMostMembers, "members is ", count);
  std::vector members{take()};
  for (int member = 1; member < count; ++member) {
    call.set_attribute_prefix(std::to_string(member) + ".");
    members.push_back(take());
  }
  return members;
}

}  // namespace jaxkern
