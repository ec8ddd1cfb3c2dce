// The only file that includes XLA: one handler signature serves every binding.
#include "jaxkern/call.h"

#include <algorithm>
#include <optional>

#include "jaxkern/abi.h"
#include "manifest.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace jaxkern {

struct Call::Frame {
  Executor executor;
  ffi::RemainingArgs operands;
  ffi::RemainingRets results;
  ffi::Dictionary attributes;
  // The attributes that Python says change the result, until the binding asks for them.
  mutable std::vector<std::string_view> unread;
  std::optional<int64_t> shard;  // the index along the buffers' shard axis, if they have one
};

namespace {

#ifdef JAXKERN_CUDA
constexpr const char* kDescription = JAXKERN_CUDA;
using Context = ffi::PlatformStream<Executor>;

Executor to_executor(Executor stream) { return stream; }
#else
constexpr const char* kDescription = "C++";
using Context = ffi::ThreadPool;

ThreadPool to_executor(ffi::ThreadPool& pool) {
  return {pool.num_threads(), [&](std::function<void()> task) { pool.Schedule(std::move(task)); }};
}
#endif

// XLA partitions a custom call only along leading axes that all of its buffers have. So under a
// mesh they come in one of the forms of jaxkern/_core/partitioning.py, which this undoes.
Array to_array(std::string_view name, ffi::AnyBuffer buffer, const Call::Frame& frame) {
  const ffi::Dictionary& attributes = frame.attributes;
  Shape shape(buffer.dimensions().begin(), buffer.dimensions().end());
  if (attributes.contains("axis_shown_last")) {
    const auto axis = attributes.get<int64_t>("axis_shown_last");
    require(axis.has_value() && *axis < 0 && *axis >= -std::ssize(shape),
            "axis_shown_last is not an axis of ", name);
    std::rotate(shape.end() + *axis, shape.end() - 1, shape.end());
  }
  Array array{name, DType(buffer.element_type()), std::move(shape), buffer.untyped_data()};
  if (frame.shard) {
    require(!array.shape.empty() && *frame.shard < array.shape[0], name, " has too few shards");
    array.shape.erase(array.shape.begin());
    array.data =
        static_cast<char*>(array.data) + *frame.shard * array.size() * size_of(array.dtype);
  }
  if (attributes.contains("has_channel_shards")) {
    require(array.shape.size() > 1, name, " has no axis for the shards of its channels");
    array.shape.back() *= array.shape[0];
    array.shape.erase(array.shape.begin());
  }
  return array;
}

// With "has_shard_axis", the binding runs once for each index along the buffers' first axis.
std::optional<int64_t> count_shards(ffi::RemainingArgs operands,
                                    const ffi::Dictionary& attributes) {
  if (!attributes.contains("has_shard_axis")) return {};
  const auto first = operands.get<ffi::AnyBuffer>(0);
  require(first.has_value() && first->dimensions().size() > 0, "the shard axis is missing");
  return first->dimensions()[0];
}

template <class T>
struct Stored {
  using Type = T;
};

template <class T>
struct Stored<std::span<T>> {
  using Type = ffi::Span<T>;
};

// The addresses that a buffer covers.
struct Extent {
  uintptr_t begin, end;

  explicit Extent(ffi::AnyBuffer buffer)
      : begin(uintptr_t(buffer.untyped_data())),
        end(begin + buffer.element_count() * size_of(DType(buffer.element_type()))) {}

  bool operator==(const Extent&) const = default;
  bool overlaps(Extent other) const {
    return std::max(begin, other.begin) < std::min(end, other.end);
  }
};

// The attribute "must_read" holds names, each followed by a space.
std::vector<std::string_view> names_to_read(const ffi::Dictionary& attributes) {
  std::vector<std::string_view> names;
  if (!attributes.contains("must_read")) return names;
  const auto text = attributes.get<std::string_view>("must_read");
  require(text.has_value(), "must_read is not a string");
  for (size_t start = 0, end; (end = text->find(' ', start)) != text->npos; start = end + 1) {
    names.push_back(text->substr(start, end - start));
  }
  return names;
}

std::vector<TargetEntry>& targets() {
  static std::vector<TargetEntry> entries;
  return entries;
}

}  // namespace

int size_of(DType dtype) {
  using enum ffi::DataType;
  const auto type = ffi::DataType(dtype);
  constexpr auto kF8E5M3FNU = DType(37);  // newer than the oldest headers that we build on
  if (dtype == kF8E5M3FNU) return 1;
  constexpr ffi::DataType kWhole[] = {C64,    C128,      F8E3M4,        F8E4M3,     F8E4M3FN,
                                      F8E5M2, F8E8M0FNU, F8E4M3B11FNUZ, F8E4M3FNUZ, F8E5M2FNUZ};
  require(is_named(dtype) || std::ranges::count(kWhole, type), "cannot move ", dtype);
  return ffi::ByteWidth(type);
}

Array Call::operand(std::string_view name) {
  const auto buffer = frame_.operands.get<ffi::AnyBuffer>(operands_++);
  require(buffer.has_value(), "operand ", name, " is missing");
  return to_array(name, *buffer, frame_);
}

Array Call::result(std::string_view name) {
  auto buffer = frame_.results.get<ffi::AnyBuffer>(results_++);
  require(buffer.has_value(), "result ", name, " is missing");
  return to_array(name, **buffer, frame_);
}

Workspace Call::workspace(DType dtype) {
  if (results_ >= frame_.results.size()) return {};
  const Array array = result("the workspace").of(dtype);
  return {array.data, array.size() * size_of(dtype)};
}

bool Call::has_attribute(std::string_view name) const {
  std::erase(frame_.unread, name);
  return frame_.attributes.contains(prefix_ + std::string(name));
}

template <class T>
T Call::attribute(std::string_view name) const {
  std::erase(frame_.unread, name);
  const auto value = frame_.attributes.get<typename Stored<T>::Type>(prefix_ + std::string(name));
  require(value.has_value(), "attribute ", prefix_, name, " is missing or has the wrong type");
  if constexpr (!std::is_same_v<typename Stored<T>::Type, T>) {
    return {value->begin(), value->size()};
  } else {
    return *value;
  }
}

template bool Call::attribute(std::string_view) const;
template int64_t Call::attribute(std::string_view) const;
template float Call::attribute(std::string_view) const;
template std::string_view Call::attribute(std::string_view) const;
template std::span<const float> Call::attribute(std::string_view) const;
template std::span<const int64_t> Call::attribute(std::string_view) const;

Executor Call::ready(InPlace in_place) const {
  require(operands_ == frame_.operands.size() && results_ == frame_.results.size(), "got ",
          frame_.operands.size(), " operands and ", frame_.results.size(), " results, expected ",
          operands_, " and ", results_);
  for (size_t r = 0; r < results_; ++r) {
    const Extent written(**frame_.results.get<ffi::AnyBuffer>(r));
    for (size_t o = 0; o < operands_; ++o) {
      const Extent read(*frame_.operands.get<ffi::AnyBuffer>(o));
      require(!written.overlaps(read) || (in_place == InPlace::kAllowed && written == read),
              "result ", r, " overlaps operand ", o,
              ". If this is an exported program, export it again with this version of jaxkern");
    }
  }
  return frame_.executor;
}

std::function<XLA_FFI_Error*(XLA_FFI_CallFrame*)> make_handler(const char* name, Binding binding) {
  const auto run = [=](auto context, ffi::RemainingArgs operands, ffi::RemainingRets results,
                       ffi::Dictionary attributes) {
    const auto explain = [&](const std::exception& error) {
      return std::string(JAXKERN_LIBRARY " ") + name + ": " + error.what();
    };
    try {
      const auto shards = count_shards(operands, attributes);
      for (int64_t shard = 0; shard < shards.value_or(1); ++shard) {
        const Call::Frame frame{to_executor(context),
                                operands,
                                results,
                                attributes,
                                names_to_read(attributes),
                                shards ? std::optional(shard) : std::nullopt};
        Call call(frame);
        binding(call);
        if (!frame.unread.empty()) {
          reject("it never read the attribute ", frame.unread[0],
                 ", on which the formula depends. Read that in the binding. If it is an array, "
                 "declare it in the formula as a positional parameter with no default");
        }
      }
      return ffi::Error::Success();
    } catch (const std::invalid_argument& error) {
      return ffi::Error::InvalidArgument(explain(error));
    } catch (const std::exception& error) {
      return ffi::Error::Internal(explain(error));
    }
  };
  // Launchers neither allocate nor synchronise, so all of them can be captured in CUDA graphs.
  std::shared_ptr handler =
      ffi::Ffi::Bind().Ctx<Context>().RemainingArgs().RemainingRets().Attrs().To(
          run, {ffi::Traits::kCmdBufferCompatible});
  return [handler](XLA_FFI_CallFrame* frame) { return handler->Call(frame); };
}

void add_target(const char* name, int version, Handler handler) {
  targets().push_back({name, version, handler});
}

// The library's two exported symbols. Python calls the second only if it agrees with the first.
extern "C" [[gnu::visibility("default")]] int jaxkern_abi_version() { return kAbiVersion; }

extern "C" [[gnu::visibility("default")]] void jaxkern_manifest(Manifest* manifest) {
  *manifest = {XLA_FFI_API_MAJOR,
               XLA_FFI_API_MINOR,
               kDescription,
               std::ssize(targets()),
               targets().data(),
               false,
               nullptr};
  describe_platform(*manifest);
}

}  // namespace jaxkern
