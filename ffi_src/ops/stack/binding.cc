#include "ops/stack/stack.h"

#include "jaxkern/call.h"

namespace jaxkern {
namespace {

// The parts at the positions in `slots`, of `count` in all. They have size 1 on the axis and give
// the stack its shape: its buffer only needs the right size.
StackArgs take_parts(Call& call, const Array& stack, Array (Call::*next)(std::string_view)) {
  const auto axis = call.attribute<int64_t>("axis"), count = call.attribute<int64_t>("count");
  const auto slots = call.attribute<std::span<const int64_t>>("slots");
  std::vector<Array> parts;
  for (size_t i = 0; i < slots.size(); ++i) {
    require(slots[i] > (i ? slots[i - 1] : -1) && slots[i] < count, "slots must rise and be below ",
            count, ", got ", slots[i]);
    const Array& part = parts.emplace_back((call.*next)("a part"));
    part.shaped(parts[0].shape.with(axis, 1));
    const bool integers = part.dtype <= DType::kUInt64 || stack.dtype <= DType::kUInt64;
    const bool converts =
        is_named(part.dtype) && is_named(stack.dtype) && !(integers && next == &Call::result);
    require(part.dtype == stack.dtype || converts, "no conversion between ", part.dtype, " and ",
            stack.dtype);
  }
  require(!parts.empty(), "slots is empty");
  require(stack.size() % count == 0 && stack.size() / count == parts[0].size(), stack.name,
          " has shape ", stack.shape, ", expected the size of ", parts[0].shape.with(axis, count));

  StackArgs args{parts[0].along(axis), stack.dtype, stack.data, nullptr, {}};
  args.rows.length = count;
  if (stack.size() == 0) return args;
  args.parts.assign(count, {nullptr, stack.dtype});
  for (size_t i = 0; i < slots.size(); ++i) args.parts[slots[i]] = {parts[i].data, parts[i].dtype};
  return args;
}

// `out` says what the last operand is: "absent", a buffer to "overwrite", or one to "add" to.
void bind_stack(Call& call) {
  const Array result = call.result("the stack");
  StackArgs args = take_parts(call, result, &Call::operand);
  const auto out = call.attribute<std::string_view>("out");
  require(out == "absent" || out == "overwrite" || out == "add", "unknown out '", out, "'");
  require(out != "add" || is_named(result.dtype), "cannot add ", result.dtype);
  if (out != "absent") {
    const void* const data = call.operand("out").like(result).data;
    if (out == "add") args.addend = data;
  }
  stack(call.ready(InPlace::kAllowed), args);
}

void bind_unstack(Call& call) {
  const StackArgs args = take_parts(call, call.operand("the stack"), &Call::result);
  unstack(call.ready(), args);
}

const Target<bind_stack> kStack("stack", 1);
const Target<bind_unstack> kUnstack("unstack", 1);

}  // namespace
}  // namespace jaxkern
