// The custom call of every CUDA kernel. Its attributes hold the binaries and describe the launches;
// jax_na/_runtime/cuda/launch.py writes them, and docs/compiling.md lists them.
#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <string_view>
#include <vector>

#include "driver.h"
#include "handlers.h"
#include "xla/ffi/api/ffi.h"

namespace jax_na::launcher {
namespace {

namespace ffi = xla::ffi;
using driver::Handle;
using Numbers = ffi::Span<const int64_t>;

constexpr int64_t kVersion = 1;  // the newest; exported programs may hold any earlier one
constexpr int kAlignment = 16;   // of every buffer

// The rows of the attributes' tables. Buffers are counted through the operands and the results.
struct Copy {
  int64_t to, from;
};

struct Sizes {
  int64_t blocks[2], threads, shared_bytes;
};

struct Address {
  int64_t at;  // in the arguments
  int64_t buffer, offset;
};

struct TensorMap {
  Address address;
  uint64_t sizes[5], strides[4];
  int64_t box[5], swizzle_bytes;
};

void require(bool holds, const char* complaint) {
  if (!holds) throw std::invalid_argument(complaint);
}

template <typename T>
T get(const ffi::Dictionary& attributes, std::string_view name) {
  auto found = attributes.get<T>(name);
  if (found.has_error()) throw std::invalid_argument(found.error().message());
  return *found;
}

template <typename Row>
std::vector<Row> table(const ffi::Dictionary& attributes, std::string_view name) {
  const Numbers numbers = get<Numbers>(attributes, name);
  require(numbers.size() * sizeof(int64_t) % sizeof(Row) == 0, "a table ends within a row");
  std::vector<Row> rows(numbers.size() * sizeof(int64_t) / sizeof(Row));
  if (!rows.empty()) std::memcpy(rows.data(), numbers.begin(), rows.size() * sizeof(Row));
  return rows;
}

// Calls act(entry) for the entries "0", "1", ... of a dictionary.
template <typename Action>
void for_each(const ffi::Dictionary& attributes, std::string_view name, Action act) {
  const auto entries = get<ffi::Dictionary>(attributes, name);
  for (size_t n = 0; n < entries.size(); ++n) act(get<ffi::Dictionary>(entries, std::to_string(n)));
}

class CurrentContext {
 public:
  explicit CurrentContext(Handle context) { driver::api().push_context(context); }

  ~CurrentContext() {
    Handle context;
    driver::api().pop_context.unchecked(&context);
  }
};

Handle load(const ffi::Dictionary& kernel, Handle context) {
  const driver::Api& api = driver::api();
  const CurrentContext current(context);
  int device, major, minor, allowance, taken;
  api.current_device(&device);
  api.device_attribute(&major, driver::kCapabilityMajor, device);
  api.device_attribute(&minor, driver::kCapabilityMinor, device);
  api.device_attribute(&allowance, driver::kMostSharedBytes, device);

  const auto cubins = get<ffi::Dictionary>(kernel, "cubins");
  const std::string card = "sm_" + std::to_string(10 * major + minor);
  if (!cubins.contains(card)) {
    std::string others;
    for (const std::string_view name : cubins) (others += " ") += name;
    throw std::invalid_argument("this card is " + card + ", and the program was compiled for" +
                                others + ". Export it again on a card of this kind");
  }
  const std::string cubin(get<std::string_view>(cubins, card));  // a copy is aligned
  Handle module, function;
  api.load_module(&module, cubin.data());
  api.find_function(&function, module, std::string(get<std::string_view>(kernel, "name")).c_str());
  // Calls of other shapes share this function, so it gets all that the card allows.
  api.function_attribute(&taken, driver::kStaticSharedBytes, function);
  api.set_function_attribute(function, driver::kMostDynamicSharedBytes, allowance - taken);
  return function;
}

// Loads each kernel once for each device, where it stays.
Handle function_of(const ffi::Dictionary& kernel, Handle context) {
  static std::mutex mutex;
  static std::map<std::pair<Handle, std::string>, Handle> loaded;
  const std::pair key(context, std::string(get<std::string_view>(kernel, "digest")));
  std::unique_lock lock(mutex);
  if (const auto found = loaded.find(key); found != loaded.end()) return found->second;
  // Loading may wait for a device, and other devices' threads must be able to launch meanwhile.
  lock.unlock();
  const Handle function = load(kernel, context);
  lock.lock();
  return loaded.try_emplace(key, function).first->second;
}

std::vector<Handle> functions_of(const ffi::Dictionary& attributes, Handle stream) {
  const int64_t version = get<int64_t>(attributes, "version");
  require(version >= 1 && version <= kVersion,
          "the program was exported by a newer release. Upgrade jax_na");
  Handle context;
  driver::api().stream_context(stream, &context);
  std::vector<Handle> functions;
  for_each(attributes, "kernels",
           [&](const auto& kernel) { functions.push_back(function_of(kernel, context)); });
  return functions;
}

class Buffers {
 public:
  // Checks each against its size in the attributes.
  Buffers(ffi::RemainingArgs operands, ffi::RemainingRets results, Numbers sizes) {
    require(operands.size() + results.size() == sizes.size(), "the number of buffers is wrong");
    for (size_t n = 0; n < sizes.size(); ++n) {
      const ffi::AnyBuffer buffer = n < operands.size()
                                        ? *operands.get<ffi::AnyBuffer>(n)
                                        : **results.get<ffi::AnyBuffer>(n - operands.size());
      if (static_cast<int64_t>(buffer.size_bytes()) != sizes[n]) {
        throw std::invalid_argument("buffer " + std::to_string(n) + " has " +
                                    std::to_string(buffer.size_bytes()) + " bytes, not " +
                                    std::to_string(sizes[n]));
      }
      require(!sizes[n] || reinterpret_cast<uintptr_t>(buffer.untyped_data()) % kAlignment == 0,
              "a buffer is not aligned to 16 bytes");
      all_.emplace_back(static_cast<char*>(buffer.untyped_data()), buffer.size_bytes());
    }
  }

  ffi::Span<char> operator[](int64_t number) const {
    require(static_cast<size_t>(number) < all_.size(), "there is no such buffer");
    return all_[number];
  }

  void* find(const Address& address) const {
    const ffi::Span<char> buffer = (*this)[address.buffer];
    require(static_cast<size_t>(address.offset) < buffer.size(), "an address leaves its buffer");
    return buffer.begin() + address.offset;
  }

 private:
  std::vector<ffi::Span<char>> all_;
};

driver::TensorMap encode(const TensorMap& map, void* data) {
  uint32_t box[5];
  std::copy(std::begin(map.box), std::end(map.box), box);
  const uint32_t steps[5] = {1, 1, 1, 1, 1};
  const int swizzle = map.swizzle_bytes == 128  ? driver::kSwizzle128Bytes
                      : map.swizzle_bytes == 64 ? driver::kSwizzle64Bytes
                                                : driver::kNoSwizzle;
  driver::TensorMap encoded;
  driver::api().encode_tensor_map(&encoded, driver::kUint16, 5, data, map.sizes, map.strides, box,
                                  steps, driver::kNotInterleaved, swizzle, driver::kPromote128Bytes,
                                  driver::kFillWithZeros);
  return encoded;
}

// One launch, with the buffers' addresses in its arguments.
class Launch {
 public:
  Launch(const ffi::Dictionary& attributes, const Buffers& buffers,
         const std::vector<Handle>& functions)
      : arguments_(get<std::string_view>(attributes, "arguments")),
        offsets_(table<size_t>(attributes, "offsets")) {
    const size_t kernel = get<int64_t>(attributes, "kernel");
    const auto sizes = table<Sizes>(attributes, "sizes");
    require(kernel < functions.size() && sizes.size() == 1, "a launch has no kernel or no sizes");
    function_ = functions[kernel], sizes_ = sizes[0];
    for (const size_t at : offsets_) require(at < arguments_.size(), "an argument has no bytes");
    for (const Address& address : table<Address>(attributes, "addresses"))
      put(address.at, buffers.find(address));
    for (const TensorMap& map : table<TensorMap>(attributes, "tensor_maps"))
      put(map.address.at, encode(map, buffers.find(map.address)));
  }

  void start(Handle stream) {
    std::vector<void*> arguments;
    for (const size_t at : offsets_) arguments.push_back(&arguments_[at]);
    driver::api().launch(function_, sizes_.blocks[0], sizes_.blocks[1], 1, sizes_.threads, 1, 1,
                         sizes_.shared_bytes, stream, arguments.data(), nullptr);
  }

 private:
  template <typename T>
  void put(size_t at, const T& value) {
    require(at < arguments_.size() && sizeof value <= arguments_.size() - at,
            "an address lies outside the arguments");
    std::memcpy(&arguments_[at], &value, sizeof value);
  }

  std::string arguments_;
  std::vector<size_t> offsets_;
  Handle function_;
  Sizes sizes_;
};

template <typename Action>
ffi::Error reporting_errors(const ffi::Dictionary& attributes, Action act) {
  const auto report = [&](ffi::ErrorCode code, const std::exception& error) {
    const auto name = attributes.get<std::string_view>("name");
    return ffi::Error(code, std::string(name ? *name : "jax_na") + ": " + error.what() + ".");
  };
  try {
    act();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return report(ffi::ErrorCode::kInvalidArgument, error);
  } catch (const std::exception& error) {
    return report(ffi::ErrorCode::kInternal, error);
  }
}

// XLA calls this on every device before any of them starts the program. Loading a kernel takes a
// lock in the driver, which could deadlock with another device's collective later on.
ffi::Error initialize(Handle stream, ffi::RemainingArgs, ffi::RemainingRets,
                      ffi::Dictionary attributes) {
  return reporting_errors(attributes, [&] { functions_of(attributes, stream); });
}

ffi::Error execute(Handle stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  return reporting_errors(attributes, [&] {
    const std::vector<Handle> functions = functions_of(attributes, stream);
    const Buffers buffers(operands, results, get<Numbers>(attributes, "sizes"));
    std::vector<Launch> launches;
    for_each(attributes, "launches",
             [&](const auto& launch) { launches.emplace_back(launch, buffers, functions); });

    for (const int64_t number : get<Numbers>(attributes, "cleared"))
      driver::api().fill(buffers[number].begin(), 0, buffers[number].size(), stream);
    // XLA drops an alias when it makes the result a slice of a loop's output.
    for (const Copy& copy : table<Copy>(attributes, "copied")) {
      const ffi::Span<char> to = buffers[copy.to], from = buffers[copy.from];
      require(to.size() == from.size(), "a result differs in size from the operand that it takes");
      if (to.begin() != from.begin())
        driver::api().copy(to.begin(), from.begin(), to.size(), stream);
    }
    for (Launch& launch : launches) launch.start(stream);
  });
}

template <ffi::ExecutionStage kStage>
auto bind() {
  return ffi::Ffi::Bind<kStage>()
      .template Ctx<ffi::PlatformStream<Handle>>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs();
}

XLA_FFI_DEFINE_HANDLER(kInitialize, initialize, bind<ffi::ExecutionStage::kInitialize>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kExecute, execute, bind<ffi::ExecutionStage::kExecute>(),
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace

std::vector<Handler> stages() { return {{"initialize", kInitialize}, {"execute", kExecute}}; }

}  // namespace jax_na::launcher
