// The native half of the stand-in device. __init__.py says what it imitates.
// Its memory is the host's, and every kernel is the CPU's, run at once.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <sys/mman.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <mutex>

constexpr int kDevices = 2;

// Python reads and writes this through ctypes, so `State` in __init__.py has the same fields.
struct State {
  int64_t waits, launches, bytes_to_host, races, memory, peak_memory;
  int64_t no_float64, capturing, failed;
  c10::GeneratorImpl* default_generators[kDevices];
};
extern "C" {
State stand_in_state;
}

namespace {

using at::Tensor;
State& state = stand_in_state;
constexpr auto kType = c10::DeviceType::PrivateUse1;
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

// Tensors may be freed while the process exits, so what they need is never destroyed.
template <class T>
T& forever() {
  static T* value = new T;
  return *value;
}
#define LOCKED std::lock_guard<std::recursive_mutex> lock(forever<std::recursive_mutex>())

thread_local c10::DeviceIndex current_index = 0;

// A device without an index is the current one.
c10::Device resolved(std::optional<c10::Device> device = {}) {
  return device && device->has_index() ? *device : c10::Device(kType, current_index);
}

// A kernel moves its operands to the CPU and back. Those copies are not the script's.
thread_local bool inside_kernel = false;

// ---- Streams. A clock holds, for each stream, the last launch that is known to have ended.

// Each device has streams of its own. They are numbered together, and a device's first is its default.
constexpr int kStreamsEach = 8, kStreams = kDevices * kStreamsEach;
using Clock = std::array<int64_t, kStreams>;
Clock stream_clocks[kStreams], host_clock;
thread_local int current_streams[kDevices];

int stream_on(c10::Device device) {
  auto index = resolved(device).index();
  return index * kStreamsEach + current_streams[index];
}

struct Launch {
  int stream = 0;
  int64_t number = 0;
  bool before(const Clock& clock) const { return number <= clock[stream]; }
};

void advance(Clock& clock, const Clock& other) {
  for (int each = 0; each < kStreams; ++each) clock[each] = std::max(clock[each], other[each]);
}

struct LateCopy {
  Launch launch;
  Tensor values, target;
};

void deliver_copies(const Clock& clock) {
  auto& copies = forever<std::vector<LateCopy>>();
  for (auto& copy : std::exchange(copies, {})) {
    if (copy.launch.before(clock)) copy.target.copy_(copy.values);
    else copies.push_back(copy);
  }
}

void host_learns(const Clock& clock) {
  LOCKED;
  c10::impl::ExcludeDispatchKeyGuard unseen(c10::python_ks | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  advance(host_clock, clock);
  deliver_copies(host_clock);
}

// A kernel's assert sets `failed` to 1. Once a wait has learnt of it, every launch fails too.
void report_failure() {
  state.failed = 2;
  throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, 710, "CUDA error: device-side assert triggered");
}

void wait_for(const Clock& clock) {
  if (inside_kernel) return;
  TORCH_CHECK(!state.capturing, "CUDA error: operation not permitted when stream is capturing");
  if (state.failed) report_failure();
  ++state.waits;
  host_learns(clock);
}

// ---- Memory. A block goes into the first gap that fits, so addresses are soon used again.

struct Block {
  size_t size;
  Launch writer;
};
using Blocks = std::map<char*, Block>;

struct Memory final : c10::Allocator {
  static constexpr size_t kSize = size_t(16) << 30, kAlignment = 512;
  char* base = static_cast<char*>(
      mmap(nullptr, kSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));

  c10::DataPtr allocate(size_t bytes) override {
    if (!bytes) return {nullptr, resolved()};
    LOCKED;
    size_t size = (bytes + kAlignment - 1) & ~(kAlignment - 1);
    char* gap = base;
    for (auto& [start, block] : forever<Blocks>()) {
      if (gap + size <= start) break;
      gap = start + block.size;
    }
    TORCH_CHECK_WITH(OutOfMemoryError, gap + size <= base + kSize, "The stand-in is out of memory");
    forever<Blocks>()[gap] = {size, {}};
    state.peak_memory = std::max(state.peak_memory, state.memory += size);
    return {gap, gap, release, resolved()};
  }
  static void release(void* start) {
    LOCKED;
    state.memory -= forever<Blocks>().extract(static_cast<char*>(start)).mapped().size;
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    std::memcpy(target, source, bytes);
  }
};

Block* block_of(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_privateuseone() || !tensor.has_storage()) return nullptr;
  auto found = forever<Blocks>().find(static_cast<char*>(tensor.storage().data_ptr().get()));
  return found == forever<Blocks>().end() ? nullptr : &found->second;
}

Launch launch(int stream, const std::vector<Tensor>& read, const std::vector<Tensor>& written) {
  LOCKED;
  if (state.failed == 2) report_failure();
  Clock& clock = stream_clocks[stream];
  advance(clock, host_clock);
  Launch self{stream, clock[stream] = ++state.launches};
  for (auto& tensor : read)
    if (auto* block = block_of(tensor)) state.races += !block->writer.before(clock);
  for (auto& tensor : written)
    if (auto* block = block_of(tensor)) block->writer = self;
  return self;
}

void resize_storage(const c10::Storage& storage, size_t bytes) {
  c10::DeviceGuard on(storage.device());
  auto fresh = forever<Memory>().allocate(bytes);
  if (size_t kept = std::min(bytes, storage.nbytes())) std::memcpy(fresh.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(bytes);
}

// ---- The few operators that a device must have itself.

at::ScalarType supported(std::optional<at::ScalarType> asked) {
  auto dtype = c10::dtype_or_default(asked);
  bool wide = dtype == at::kDouble || dtype == at::kComplexDouble;
  TORCH_CHECK_TYPE(!(wide && state.no_float64), "This device doesn't support float64");
  return dtype;
}

#define FACTORY_OPTIONS \
  std::optional<at::ScalarType> dtype, std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>

Tensor make_empty(at::IntArrayRef shape, FACTORY_OPTIONS, std::optional<at::MemoryFormat> format) {
  c10::DeviceGuard on(resolved(device));
  return at::detail::empty_generic(shape, &forever<Memory>(), kKeys, supported(dtype), format);
}

Tensor make_strided(at::IntArrayRef shape, at::IntArrayRef strides, FACTORY_OPTIONS) {
  c10::DeviceGuard on(resolved(device));
  return at::detail::empty_strided_generic(shape, strides, &forever<Memory>(), kKeys, supported(dtype));
}

const Tensor& resize(const Tensor& self, at::IntArrayRef shape, std::optional<at::MemoryFormat>) {
  if (self.sizes() != shape) {
    self.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
    size_t bytes = (self.storage_offset() + self.numel()) * self.itemsize();
    if (bytes > self.storage().nbytes()) resize_storage(self.storage(), bytes);
  }
  return self;
}

Tensor& point_at(Tensor& self, at::Storage storage, int64_t offset, at::IntArrayRef shape, at::IntArrayRef strides) {
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  self.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  self.unsafeGetTensorImpl()->set_storage_offset(offset);
  if (!strides.empty()) self.unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides);
  return self;
}

// A CPU tensor over the same memory.
Tensor as_cpu(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  Tensor same = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), at::TensorOptions(tensor.dtype()));
  same._set_neg(tensor.is_neg());
  same._set_conj(tensor.is_conj());
  return same;
}

Tensor copy(const Tensor& source, const Tensor& target, bool non_blocking) {
  LOCKED;
  if (!inside_kernel) {
    int stream = stream_on((target.is_cpu() ? source : target).device());
    // A copy between two devices is ordered after the work of both.
    if (!source.is_cpu()) advance(stream_clocks[stream], stream_clocks[stream_on(source.device())]);
    Launch self = launch(stream, {source}, {target});
    if (target.is_cpu()) state.bytes_to_host += source.nbytes();
    if (source.is_cpu()) deliver_copies(stream_clocks[stream]);
    if (source.is_cpu() != target.is_cpu() && !non_blocking) wait_for(stream_clocks[stream]);
    if (target.is_cpu() && non_blocking && target.numel()) {
      forever<std::vector<LateCopy>>().push_back({self, as_cpu(source).clone(), target.tensor_data()});
      return target.is_floating_point() ? target.fill_(NAN) : target.fill_(1);
    }
  }
  if (target.numel()) as_cpu(target).copy_(as_cpu(source));
  return target;
}

Tensor copy_and_resize(const Tensor& source, const Tensor& target) {
  return copy(source, resize(target, source.sizes(), std::nullopt), false);
}

at::Scalar item(const Tensor& self) {
  wait_for(stream_clocks[stream_on(self.device())]);
  return as_cpu(self).item();
}

// ---- Every other operator.

struct Generator final : at::CPUGeneratorImpl {
  explicit Generator(c10::Device device) {
    device_ = device;
    key_set_ = kKeys;
  }
};

// CPU kernels draw from the CPU's generator, so it trades states with the device's meanwhile.
void trade_states(c10::GeneratorImpl* own) {
  auto* cpu = at::detail::getDefaultCPUGenerator().unsafeGetGeneratorImpl();
  auto cpu_state = cpu->get_state();
  cpu->set_state(*own->get_state());
  own->set_state(*cpu_state);
}

void collect(const c10::IValue& value, std::vector<Tensor>& tensors) {
  if (value.isTensor() && value.toTensor().defined()) tensors.push_back(value.toTensor());
  if (value.isList())
    for (auto& each : value.toListRef()) collect(each, tensors);
}

bool contains(const std::string& name, std::initializer_list<const char*> words) {
  return std::any_of(words.begin(), words.end(), [&](auto word) { return name.find(word) != name.npos; });
}

// As on CUDA, only a scalar or the indices of `x[...]` may be left on the CPU.
c10::Device common_device(const std::string& name, const std::vector<Tensor>& tensors) {
  auto first = std::find_if(tensors.begin(), tensors.end(), [](auto& each) { return !each.is_cpu(); });
  auto device = first == tensors.end() ? resolved() : first->device();
  bool indexes = name == "aten::index" || contains(name, {"index_put"});
  for (auto& tensor : tensors)
    TORCH_CHECK(tensor.device() == device || tensor.is_cpu() && (!tensor.dim() || indexes),
                "Expected all tensors to be on the same device in ", name);
  return device;
}

void run_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (inside_kernel) return at::native::cpu_fallback(op, stack);
  const auto& schema = op.schema();
  std::vector<Tensor> read, written;
  std::optional<at::Generator> given;
  auto value = stack->end() - schema.arguments().size();
  for (auto& argument : schema.arguments()) {
    if (!argument.is_out()) collect(*value, read);
    if (argument.alias_info() && argument.alias_info()->isWrite()) collect(*value, written);
    if (value->isGenerator()) given = std::exchange(*value, c10::IValue()).toGenerator();
    ++value;
  }
  TORCH_CHECK(!given || given->device().type() == kType, "Expected a generator of the device for ", schema.name());
  auto device = common_device(schema.name(), read.empty() ? written : read);
  int stream = stream_on(device);
  // The host needs these results, or their sizes, before it can go on.
  if (contains(schema.name(), {"::nonzero", "::equal", "::masked_select", "unique", "::bincount"}))
    wait_for(stream_clocks[stream]);

  auto* generator = given ? given->unsafeGetGeneratorImpl() : state.default_generators[device.index()];
  bool draws = op.hasTag(at::Tag::nondeterministic_seeded);
  inside_kernel = true;
  if (draws) trade_states(generator);
  auto leave = c10::make_scope_exit([&] {
    if (draws) trade_states(generator);
    inside_kernel = false;
  });
  at::native::cpu_fallback(op, stack);
  for (auto& result : torch::jit::last(*stack, schema.returns().size())) collect(result, written);
  launch(stream, read, written);
}

// ---- What torch asks of a device besides operators.

struct Runtime final : c10::impl::DeviceGuardImplInterface {
  using Stream = c10::Stream;
  static Stream stream(c10::Device device, int number) { return Stream(Stream::UNSAFE, resolved(device), number); }
  static Clock& clock(const Stream& of) { return stream_clocks[of.device_index() * kStreamsEach + of.id()]; }
  static Clock& clock(void* event) { return *static_cast<Clock*>(event); }

  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return resolved(); }
  c10::Device exchangeDevice(c10::Device next) const override {
    return {kType, std::exchange(current_index, resolved(next).index())};
  }
  void setDevice(c10::Device next) const override { exchangeDevice(next); }
  void uncheckedSetDevice(c10::Device next) const noexcept override { exchangeDevice(next); }

  Stream getStream(c10::Device on) const override { return stream(on, stream_on(on) % kStreamsEach); }
  Stream getDefaultStream(c10::Device on) const override { return stream(on, 0); }
  Stream getNewStream(c10::Device on, int) const override {
    static int made = 0;
    return stream(on, 1 + made++ % (kStreamsEach - 1));
  }
  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[next.device_index()], next.id()));
  }
  bool isStreamCapturing(const Stream&) const { return state.capturing; }  // Older torch lacks it.

  void record(void** event, const Stream& on, c10::DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Clock;
    clock(*event) = clock(on);
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }
  void block(void* event, const Stream& waiter) const override {
    if (event) advance(clock(waiter), clock(event));
  }
  // Whenever the host asks, the device has just finished.
  bool queryEvent(void* event) const override { return !event || (host_learns(clock(event)), true); }
  bool queryStream(const Stream& of) const override { return host_learns(clock(of)), true; }

  void synchronizeEvent(void* event) const override {
    if (event) wait_for(clock(event));
  }
  void synchronizeStream(const Stream& of) const override { wait_for(clock(of)); }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    Clock all{};
    for (int each = 0; each < kStreamsEach; ++each) advance(all, clock(stream({kType, index}, each)));
    wait_for(all);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<Generator>(resolved(c10::Device(kType, index)));
  }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

}  // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  c10::SetAllocator(kType, &forever<Memory>());
  c10::impl::DeviceGuardImplRegistrar(kType, &forever<Runtime>());
  at::RegisterPrivateUse1HooksInterface(&forever<Hooks>());
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_kernel>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", make_empty);
  library.impl("empty_strided", make_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("_local_scalar_dense", item);
  library.impl("record_stream", [](Tensor&, at::Stream) {});
  library.impl("set_.source_Storage_storage_offset", point_at);
  library.impl("set_.source_Storage", [](Tensor& self, at::Storage to) -> Tensor& { return at::native::set_(self, to); });
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  // A view only changes metadata, which the CPU's code does for any device.
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("unfold", at::native::unfold);
  library.impl("view", at::native::view);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("view_as_real", at::native::view_as_real);
  // torch's default for these two raises on an unknown device.
  for (auto* name : {"convolution", "convolution_backward"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_kernel>());
}
