// Gathering along an axis, and its transpose, the scatter-add.
//
// Both relate a table to the picks from it. The picks are cut into lines of `width` contiguous
// elements that share an index: whole rows where the index broadcasts over trailing axes, and
// single elements where it does not.
#pragma once

#include "jaxkern/dtype.h"
#include "jaxkern/platform.h"
#include "jaxkern/walk.h"
#include "jaxkern/workspace.h"

namespace jaxkern {

struct Indices {
  const void* data;
  bool is_wide, is_signed;  // 64 or 32 bits
  bool clip;
  int64_t length;  // of the table's axis

  // The position that an index means, or -1 for none. I is uint32_t or uint64_t.
  template <class I>
  JAXKERN_INLINE int64_t resolve(I bits) const {
    int64_t index = is_signed ? int64_t{std::make_signed_t<I>(bits)} : int64_t(bits);
    if (index < 0) index = is_signed ? index + length : length;
    if (clip) return index >= length ? length - 1 : index < 0 ? 0 : index;
    return index >= 0 && index < length ? index : -1;
  }

  JAXKERN_INLINE int64_t operator[](int64_t i) const {
    return is_wide ? resolve(static_cast<const uint64_t*>(data)[i])
                   : resolve(static_cast<const uint32_t*>(data)[i]);
  }
};

struct GatherArgs {
  DType dtype;
  void *table, *picks;
  Indices indices;
  int64_t width;
  Walk<2> walk;    // over the picks' lines: the table's line at position 0, and the index
  int64_t stride;  // the table's lines from one position to the next
  Rows table_rows, pick_rows;
  bool broadcasts;  // whether the table or the indices broadcast on any axis

  int64_t table_lines() const {
    return table_rows.outer * table_rows.length * table_rows.inner / width;
  }

  // How many equal parts of the table and of the picks belong only to each other: the outermost
  // axes of the walk, for as long as they step through the whole table.
  int64_t independent_parts() const {
    int64_t parts = 1;
    for (int axis = walk.rank() - 1; axis >= 0; --axis) {
      const int64_t more = parts * walk.size(axis);
      if (more * walk.stride(axis)[0] != table_lines() || more > pick_rows.outer) break;
      parts = more;
    }
    return parts;
  }

  // The table's line that a line of the picks comes from, or -1 for none.
  JAXKERN_INLINE int64_t source(int64_t line) const {
    const auto offsets = walk[line];
    const int64_t position = indices[offsets[1]];
    return position < 0 ? -1 : offsets[0] + position * stride;
  }
};

// `fill` is the element for an index out of range, repeated to 16 bytes.
void gather(Executor, const GatherArgs&, Bits128 fill);

// Writes all of the table. On a GPU it sorts if given a workspace, and otherwise sums in tiles.
void scatter_add(Executor, const GatherArgs&, Workspace);

}  // namespace jaxkern
