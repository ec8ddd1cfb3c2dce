// Stacking and unstacking on the CPU. A task takes a block of positions through every part, so that
// the stack's cache lines are filled while they are hot.
#include "ops/stack/stack.h"

#include <algorithm>

#include "jaxkern/cpu/parallel.h"

namespace jaxkern {
namespace {

constexpr int kBlock = 1024;  // elements of each part

// `count` elements of a part from `first` on, which lie `step` apart in the stack from `place` on.
struct Run {
  int64_t first, place, step;
  int count;
};

void for_each_run(const ThreadPool& pool, const StackArgs& args,
                  const std::function<void(const StackPart&, Run)>& move) {
  const int64_t parts = args.parts.size(), inner = args.rows.inner, size = args.rows.outer * inner;
  const int64_t cost = std::min<int64_t>(size, kBlock) + 20;
  parallel_for(pool, ceil_div(size, kBlock) * parts, cost, [&](int64_t task) {
    const int64_t slot = task % parts, begin = task / parts * kBlock;
    const int64_t end = std::min(begin + kBlock, size);
    for (int64_t first = begin; first < end;) {
      const int64_t line = first / inner, column = first % inner;
      const int count = inner == 1 ? end - first : std::min(end - first, inner - column);
      move(args.parts[slot],
           {first, (line * parts + slot) * inner + column, inner == 1 ? parts : 1, count});
      first += count;
    }
  });
}

template <bool kStacking>
void move_bits(const ThreadPool& pool, const StackArgs& args) {
  dispatch_unit(size_of(args.dtype), [&]<class Unit>() {
    using Bytes = std::array<char, sizeof(Unit)>;  // complex numbers are aligned to half their size
    for_each_run(pool, args, [&](const StackPart& part, Run run) {
      Bytes* const stack = static_cast<Bytes*>(args.stack) + run.place;
      if (!part.data) {
        for (int i = 0; kStacking && i < run.count; ++i) stack[i * run.step] = {};
        return;
      }
      Bytes* const loose = static_cast<Bytes*>(part.data) + run.first;
      if (run.step == 1) {
        std::copy_n(kStacking ? loose : stack, run.count, kStacking ? stack : loose);
      } else if (kStacking) {
        for (int i = 0; i < run.count; ++i) stack[i * run.step] = loose[i];
      } else {
        for (int i = 0; i < run.count; ++i) loose[i] = stack[i * run.step];
      }
    });
  });
}

}  // namespace

// Conversion is rare enough that its 169 loops are not worth the build time of vectorising.
#pragma GCC optimize("no-tree-vectorize")

void stack(Executor pool, const StackArgs& args) {
  if (args.moves_bits_only()) return move_bits<true>(pool, args);
  dispatch_named(args.dtype, [&]<class T>() {
    for_each_run(pool, args, [&](const StackPart& part, Run run) {
      Widened<T> values[kBlock];
      dispatch_named(part.dtype, [&]<class From>() {
        for (int i = 0; i < run.count; ++i) {
          values[i] = convert<Widened<T>>(part.data ? static_cast<From*>(part.data)[run.first + i]
                                                    : From{});
        }
      });
      const T* const addend = static_cast<const T*>(args.addend);
      for (int64_t i = 0, at = run.place; i < run.count; ++i, at += run.step) {
        static_cast<T*>(args.stack)[at] = addend ? accumulate(addend[at], values[i]) : T(values[i]);
      }
    });
  });
}

void unstack(Executor pool, const StackArgs& args) {
  if (args.moves_bits_only()) return move_bits<false>(pool, args);
  for_each_run(pool, args, [&](const StackPart& part, Run run) {
    dispatch_named(args.dtype, [&]<class T>() {
      dispatch_named(part.dtype, [&]<class To>() {
        if constexpr (kUnstacks<T> && kUnstacks<To>) {
          for (int64_t i = 0, at = run.place; part.data && i < run.count; ++i, at += run.step) {
            static_cast<To*>(part.data)[run.first + i] =
                convert<To>(static_cast<T*>(args.stack)[at]);
          }
        }
      });
    });
  });
}

}  // namespace jaxkern
