// The copies of float32 operands that tensor cores cannot read in place.
//
// They read TF32 only along the sum, so an operand that lies the other way is transposed. For
// 3xTF32 both operands are copied, with a line of high parts and a line of low parts in turn.
#pragma once

#include <optional>

#include "ops/matmul/matmul.h"
#include "sm90/box.h"

namespace jaxkern::sm90 {

struct Copy {
  Matrix from, to;
  int entries, rows;
  bool transposes;
};

struct Copies {
  Copy each[3];
  int count, k, parts;
};

struct CopiedProduct {
  Copies copies;
  MatmulArgs args;  // the same product on the copies, with what is left of the workspace
};

// Gives nothing if the workspace has no room.
inline std::optional<CopiedProduct> plan_copies(MatmulArgs args) {
  Copies copies{{}, 0, int(args.k), args.highest_precision ? 2 : 1};
  if (args.dtype != DType::kFloat32) return CopiedProduct{copies, args};
  const int64_t pitch = round_up(args.k, kLineElements<float>) * copies.parts;
  const auto place = [&](Matrix& matrix, int rows, bool transposes) {
    if (!transposes && !args.highest_precision) return true;
    const int entries = matrix.batch_stride ? args.out.batch : 1;
    if (int64_t{entries} * rows > args.workspace.room<float>() / pitch) return false;
    const Matrix to{args.workspace.take<float>(pitch * entries * rows), pitch,
                    entries > 1 ? rows * pitch : 0};
    copies.each[copies.count++] = {matrix, to, entries, rows, transposes};
    matrix = to;
    return true;
  };
  if (!place(args.a, args.out.m, args.a_transposed)) return {};
  for (int side = 0; side < args.out.sides(); ++side) {
    if (!place(args.b[side], args.out.n, !args.b_transposed)) return {};
  }
  args.a_transposed = false, args.b_transposed = true;
  if (args.highest_precision) args.k = pitch;
  return CopiedProduct{copies, args};
}

void launch_copies(Executor, const Copies&);

}  // namespace jaxkern::sm90
