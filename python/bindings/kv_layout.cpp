// From tensors with named axes to a KvLayout. The library checks the result.
#include <fmt/core.h>

#include <array>
#include <numeric>
#include <sstream>

#include "kv.hpp"

namespace kvferry::python {
namespace {

enum Role : std::uint8_t { layer, kv, page, token, head, dim };
constexpr std::array<std::string_view, 6> role_names{"layer", "kv", "page", "token", "head", "dim"};

struct Axis {
  bool named = false;
  std::uint64_t length = 1;
  std::uint64_t stride = 0;  ///< 0 where it does not matter, so that equal layouts compare equal.

  friend bool operator==(const Axis&, const Axis&) = default;
};

using Axes = std::array<Axis, role_names.size()>;

/// The K, the V or both, of every layer.
struct Buffers {
  Axes axes{};
  std::vector<KvBuffer> by_layer{};
  bool layered = true;
};

constexpr const char* tensor_name = "each tensor of a KvPart";

bool is_list(nb::handle tensors) {
  return nb::isinstance<nb::list>(tensors) || nb::isinstance<nb::tuple>(tensors);
}
nb::tuple each_of(nb::handle tensors) {
  return is_list(tensors) ? nb::tuple(tensors) : nb::make_tuple(tensors);
}

/// Where a layout's tensors lie. Views whose extents overlap share one region, so that the layout's checks
/// see the overlap and a pool is registered once.
class Places {
 public:
  Places(PyEngine& engine, const std::vector<nb::handle>& parts, Use use, Holds& holds) {
    std::multimap<std::byte*, Tensor> by_start;
    for (const nb::handle part : parts) {
      Fields fields = fields_of<"KvPart">(part);
      const nb::handle k = fields.next();
      fields.next();
      for (const nb::handle tensors : {k, fields.next()}) {
        if (tensors.is_none()) continue;
        for (const nb::handle value : each_of(tensors)) {
          const Tensor tensor(value, use, tensor_name);
          if (!tensor.extent().empty()) by_start.emplace(tensor.extent().data(), tensor);
        }
      }
    }
    for (auto next = by_start.begin(); next != by_start.end();) {
      const auto& [start, first] = *next;
      std::byte* end = start + 1;
      for (; next != by_start.end() && next->first < end; ++next)
        end = std::max(end, next->first + next->second.extent().size());
      by_start_[start] = engine.place(first, {start, end}, holds);
    }
  }

  [[nodiscard]] Place of(const Tensor& tensor) const {
    const auto after = by_start_.upper_bound(tensor.extent().data());
    if (after == by_start_.begin()) refuse("a tensor changed while its layout was read");
    const auto& [start, place] = *std::prev(after);
    return {place.region, place.offset + (tensor.extent().data() - start)};
  }

 private:
  std::map<std::byte*, Place> by_start_;
};

class PartReader {
 public:
  PartReader(const Places& places, Use use, std::string name)
      : places_(places), use_(use), part_{.name = std::move(name)} {}

  KvPart read(nb::handle value, const KvLayout& layout) {
    Fields fields = fields_of<"KvPart">(value);
    const nb::handle tensors = fields.next();
    names_ = fields.take<std::string>();
    const nb::handle v_tensors = fields.next();
    const auto page_tokens = fields.take_optional<std::uint32_t>();
    const auto heads = fields.take_optional<std::uint32_t>();
    const nb::handle layers = fields.next();
    dtype_ = fields.next();
    part_.follows_cache = fields.take<bool>();

    const Buffers k = buffers_in(tensors);
    const std::vector<KvBuffer> v = v_of(k, v_tensors);
    set_shape(paged(k.axes, page_tokens), heads, layout);
    const std::vector<std::uint32_t> numbers = layer_numbers(k, layers, layout);
    for (std::size_t i = 0; i < numbers.size(); ++i)
      part_.layers.push_back({numbers[i], k.by_layer[i], v.empty() ? std::nullopt : std::optional(v[i])});
    return part_;
  }

  Producer producer;

 private:
  template <class... Values>
  void require(bool holds, fmt::format_string<Values...> what, Values&&... values) const {
    if (!holds)
      refuse(fmt::format("part '{}': {}", part_.name, fmt::format(what, std::forward<Values>(values)...)));
  }

  [[nodiscard]] Axes axes_of(const Tensor& tensor) const {
    Axes axes;
    std::istringstream words(names_);
    std::size_t count = 0;
    for (std::string word; words >> word; ++count) {
      const auto role = static_cast<std::size_t>(std::ranges::find(role_names, word) - role_names.begin());
      require(role < axes.size(), "'{}' is not one of layer, kv, page, token, head and dim", printable(word));
      require(!axes.at(role).named, "two axes are named {}", word);
      axes.at(role).named = true;
      if (count >= tensor.axes()) continue;
      axes.at(role) = {true, tensor.length(count), tensor.length(count) > 1 ? tensor.stride(count) : 0};
    }
    require(count == tensor.axes(), "'{}' names {} axes, but a tensor has {}", names_, count, tensor.axes());
    require(axes[dim].length == 1 || axes[dim].stride == tensor.element_size(),
            "the dim axis must be contiguous");
    return axes;
  }

  Buffers buffers_in(nb::handle tensors) {
    const bool listed = is_list(tensors);
    Buffers buffers;
    for (const nb::handle value : each_of(tensors)) {
      const Tensor tensor(value, use_, tensor_name);
      const Axes axes = axes_of(tensor);
      require(!listed || !axes[layer].named, "a list of tensors cannot have a layer axis too");
      require(buffers.by_layer.empty() || axes == buffers.axes, "its tensors differ in shape or strides");
      require(!tensor.extent().empty(), "a tensor is empty");
      const DType dtype = tensor.dtype(dtype_);
      require(std::exchange(seen_dtype_, dtype).value_or(dtype) == dtype, "its tensors differ in dtype");
      if (!producer.gpu) producer = tensor.producer();
      buffers.axes = axes;
      const Place place = places_.of(tensor);
      for (std::uint64_t i = 0; i < axes[layer].length; ++i)
        buffers.by_layer.push_back({place.region, place.offset + i * axes[layer].stride});
    }
    require(!buffers.by_layer.empty(), "it has no tensors");
    buffers.layered = listed || buffers.axes[layer].named;
    return buffers;
  }

  std::vector<KvBuffer> v_of(const Buffers& k, nb::handle tensors) {
    if (k.axes[kv].named) {
      require(tensors.is_none(), "it has both a kv axis and V tensors");
      require(k.axes[kv].length == 2, "its kv axis has length {}, not 2", k.axes[kv].length);
      std::vector<KvBuffer> v = k.by_layer;
      for (KvBuffer& buffer : v) buffer.offset += k.axes[kv].stride;
      return v;
    }
    if (tensors.is_none()) return {};
    const Buffers v = buffers_in(tensors);
    require(v.axes == k.axes && v.by_layer.size() == k.by_layer.size(),
            "K and V differ in number, shape or strides");
    return v.by_layer;
  }

  [[nodiscard]] Axes paged(Axes axes, std::optional<std::uint32_t> page_tokens) const {
    if (axes[page].named) {
      require(page_tokens.value_or(axes[token].length) == axes[token].length,
              "its pages have {} tokens, not page_tokens", axes[token].length);
      return axes;
    }
    const std::uint64_t each = page_tokens.value_or(1);
    require(each > 0, "page_tokens must be positive");
    axes[page] = {true, axes[token].length / each, axes[token].stride * each};
    axes[token].length = each;
    return axes;
  }

  void set_shape(const Axes& axes, std::optional<std::uint32_t> heads, const KvLayout& layout) {
    part_.dtype = *seen_dtype_;
    part_.heads =
        heads.value_or(axes[head].named ? narrowed(axes[head].length * layout.tp_size, "heads") : 1);
    const std::uint32_t here = heads_of(part_.heads, layout.tp_size, layout.tp_rank).count;
    require(here == axes[head].length, "a rank holds {} of {} heads, but the tensors have {}", here,
            part_.heads, axes[head].length);
    part_.head_size = narrowed(axes[dim].length, "dim");
    part_.page_tokens = narrowed(axes[token].length, "page_tokens");
    part_.pages = narrowed(axes[page].length, "pages");
    // An axis of length 1 gets the stride that it would have without gaps, so that neighbours still merge.
    const auto stride = [&](Role role, std::uint64_t dense) {
      return axes.at(role).length > 1 ? axes.at(role).stride : dense;
    };
    part_.head_stride = stride(head, part_.head_size * size_of(part_.dtype));
    part_.token_stride = stride(token, part_.head_stride * here);
    part_.page_stride =
        stride(page, std::max(part_.token_stride * part_.page_tokens, part_.head_stride * here));
  }

  [[nodiscard]] std::vector<std::uint32_t> layer_numbers(const Buffers& k, nb::handle given,
                                                         const KvLayout& layout) const {
    if (given.is_none() && !k.layered) return {KvLayer::none};
    std::vector<std::uint32_t> numbers(k.by_layer.size());
    std::iota(numbers.begin(), numbers.end(), layout.first_layer);
    if (!given.is_none()) numbers = integers<std::uint32_t>(given, "KvPart.layers");
    require(numbers.size() == k.by_layer.size(), "it names {} layers, but has tensors for {}", numbers.size(),
            k.by_layer.size());
    return numbers;
  }

  const Places& places_;
  Use use_;
  KvPart part_;
  std::string names_;
  nb::handle dtype_;
  std::optional<DType> seen_dtype_;
};

}  // namespace

BoundLayout bind_layout(PyEngine& engine, nb::handle value, Use use, Holds& holds) {
  Fields fields = fields_of<"KvLayout">(value);
  const nb::handle cache = fields.next();
  const nb::handle extras = fields.next();
  BoundLayout bound{{.model = fields.take<std::string>()}};
  KvLayout& layout = bound.layout;
  for (std::uint32_t* number : {&layout.tp_size, &layout.tp_rank, &layout.pp_size, &layout.pp_rank})
    *number = fields.take<std::uint32_t>();
  const std::optional<LayerRange> layers = layers_of(fields.next());
  if (layers) layout.first_layer = layers->first;

  const auto named_parts = dict_of(extras);
  std::vector<nb::handle> parts = {cache};
  for (const auto& [name, part] : named_parts) parts.push_back(part);
  const Places places(engine, parts, use, holds);
  const auto read = [&](std::string name, nb::handle part) {
    PartReader reader(places, use, std::move(name));
    KvPart result = reader.read(part, layout);
    if (!bound.producer.gpu) bound.producer = reader.producer;
    for (const KvLayer& each : result.layers) {
      if (each.layer != KvLayer::none) layout.end_layer = std::max(layout.end_layer, each.layer + 1);
    }
    return result;
  };
  layout.cache = read(layout.cache.name, cache);
  if (layout.end_layer == 0) refuse("the cache needs a list of tensors, one for each layer, or a layer axis");
  for (const auto& [name, part] : named_parts)
    layout.extras.push_back(read(as<std::string>(name, "a part's name"), part));
  if (layers) layout.end_layer = layers->end;
  layout.total_layers = fields.take_optional<std::uint32_t>().value_or(layout.end_layer);
  return bound;
}

}  // namespace kvferry::python
