#include "ops/gather/gather.h"

#include "jaxkern/call.h"

namespace jaxkern {
namespace {

GatherArgs describe(const Call& call, const Array& table, const Array& indices,
                    const Array& picks) {
  const auto axis = call.attribute<int64_t>("axis");
  const int64_t length = table.shape.at(axis), count = picks.shape.at(axis);
  Array{table.name, table.dtype, table.shape.with(axis, count), nullptr}
      .of(picks.dtype)
      .broadcasts_to(picks.shape);
  indices.broadcasts_to(picks.shape);
  require(is_integer(indices.dtype) && size_of(indices.dtype) >= 4,
          "indices must be 32-bit or 64-bit integers, got ", indices.dtype);

  GatherArgs args{};
  args.dtype = table.dtype;
  args.table = table.data, args.picks = picks.data;
  args.indices = {indices.data, size_of(indices.dtype) == 8, indices.dtype <= DType::kInt64,
                  call.attribute<bool>("clip") && length > 0, length};
  args.table_rows = table.along(axis), args.pick_rows = picks.along(axis);
  args.broadcasts = indices.shape != picks.shape || table.shape.with(axis, count) != picks.shape;

  int64_t a = -1;
  for (args.width = 1; a > axis && indices.shape.at(a) == 1; --a) {
    if (table.shape.at(a) != picks.shape.at(a) || picks.shape.at(a) == 0) break;
    args.width *= picks.shape.at(a);
  }
  args.stride = args.table_rows.inner / args.width;
  for (; a >= -std::ssize(picks.shape); --a) {
    args.walk.add_axis(picks.shape.at(a), {a == axis ? 0 : table.shape.stride(a) / args.width,
                                           indices.shape.stride(a)});
  }
  return args;
}

void bind_gather(Call& call) {
  const Array table = call.operand("x"), indices = call.operand("indices");
  const GatherArgs args = describe(call, table, indices, call.result("the picks"));
  const auto fill = call.attribute<std::span<const int64_t>>("fill");
  require(fill.size() == 2, "fill has ", fill.size(), " words, expected 2");
  gather(call.ready(), args, {uint64_t(fill[0]), uint64_t(fill[1])});
}

void bind_scatter_add(Call& call) {
  const Array picks = call.operand("the updates"), indices = call.operand("indices");
  const GatherArgs args = describe(call, call.result("the table"), indices, picks);
  const Workspace workspace = call.workspace(DType::kUInt8);
  scatter_add(call.ready(), args, workspace);
}

const Target<bind_gather> kGather("gather", 1);
const Target<bind_scatter_add> kScatterAdd("scatter_add", 1);

}  // namespace
}  // namespace jaxkern
