#include "kit/safetensors.hpp"

#include <endian.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <nlohmann/json.hpp>
#include <set>

#include "kit/values.hpp"

namespace kvferry::tools {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr std::uint64_t length_bytes = sizeof(std::uint64_t);

std::optional<std::vector<std::uint64_t>> whole_numbers(const Json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) return std::nullopt;
  if (!std::all_of(list->begin(), list->end(), [](const Json& item) { return item.is_number_unsigned(); })) {
    return std::nullopt;
  }
  return list->get<std::vector<std::uint64_t>>();
}

// A new file beside the target, which vanishes unless it takes the target's place.
class Draft {
 public:
  Draft(const fs::path& target, Status on_failure)
      : target_(target),
        path_(target.parent_path() / fmt::format(".kvferry-{:016x}", random_id())),
        task_("write " + target.string()),
        file_(open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666), task_, on_failure) {
    struct stat old{};
    if (stat(target.c_str(), &old) == 0) fchmod(file_.get(), old.st_mode & 0777);
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() { unlink(path_.c_str()); }

  void append(std::span<const std::byte> bytes) const {
    while (!bytes.empty()) {
      const ssize_t written = ::write(file_.get(), bytes.data(), bytes.size());
      if (written < 0) throw system_failure(task_);
      bytes = bytes.subspan(static_cast<std::size_t>(written));
    }
  }

  void commit() const {
    if (fsync(file_.get()) != 0 || rename(path_.c_str(), target_.c_str()) != 0) throw system_failure(task_);
  }

 private:
  fs::path target_;
  fs::path path_;
  std::string task_;
  Handle file_;
};

}  // namespace

SafetensorsReader::SafetensorsReader(std::string path) : path_(std::move(path)) {
  const std::string task = "read " + path_;
  // Opening a pipe would otherwise wait for its writer.
  file_ = Handle(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK), task, Status::invalid_argument);
  struct stat facts{};
  if (fstat(file_.get(), &facts) != 0 || !S_ISREG(facts.st_mode)) throw refusal("it is not a regular file");
  const auto file_bytes = static_cast<std::uint64_t>(facts.st_size);

  const std::string header = read_header(file_bytes);
  data_start_ = length_bytes + header.size();
  check_syntax(header);
  parse_entries(header);
  check_coverage(file_bytes - data_start_);
}

std::string SafetensorsReader::read_header(std::uint64_t file_bytes) const {
  if (file_bytes <= length_bytes) {
    throw refusal(fmt::format("{} bytes are too few for a safetensors file", file_bytes));
  }
  std::uint64_t length = 0;
  read(0, std::as_writable_bytes(std::span(&length, 1)));
  length = le64toh(length);
  if (length > file_bytes - length_bytes) {
    throw refusal(
        fmt::format("it is truncated or not a safetensors file: a header of {} bytes cannot fit in {}",
                    length, file_bytes));
  }
  if (length > max_header_bytes) {
    throw refusal(fmt::format("its header has {} bytes, and the limit is {}", length, max_header_bytes));
  }
  std::string header(length, '\0');
  read(length_bytes, std::as_writable_bytes(std::span(header)));
  return header;
}

// A pass that keeps nothing, so that a hostile header costs little memory.
void SafetensorsReader::check_syntax(const std::string& header) const {
  std::set<std::string> names;
  const auto inspect = [&](int depth, Json::parse_event_t event, const Json& value) {
    if (depth > max_nesting)
      throw refusal(fmt::format("its header nests deeper than {} levels", max_nesting));
    if (event == Json::parse_event_t::key && depth == 1 && !names.insert(value.get<std::string>()).second) {
      throw refusal(fmt::format("its header names '{:.80}' twice", value.get<std::string>()));
    }
    return false;
  };
  try {
    std::ignore = Json::parse(header, inspect);
  } catch (const Json::exception& error) {
    throw refusal(fmt::format("its header is not JSON: {:.200}", error.what()));
  }
}

void SafetensorsReader::parse_entries(const std::string& header) {
  const Json json = Json::parse(header);
  if (!json.is_object()) throw refusal("its header is not a JSON object");
  for (const auto& [name, entry] : json.get_ref<const Json::object_t&>()) {
    if (name == "__metadata__") continue;
    const auto lacks = [&, &tensor = name](std::string_view what) {
      return refusal(fmt::format("tensor '{:.80}' needs {}", tensor, what));
    };
    if (!entry.contains("dtype") || !entry["dtype"].is_string()) throw lacks("a dtype");
    const auto shape = whole_numbers(entry, "shape");
    if (!shape) throw lacks("a shape of whole numbers");
    const auto offsets = whole_numbers(entry, "data_offsets");
    if (!offsets || offsets->size() != 2 || offsets->front() > offsets->back()) {
      throw lacks("data_offsets of two rising whole numbers");
    }
    entries_[name] = {entry["dtype"].get<std::string>(), *shape, offsets->front(), offsets->back()};
  }
}

void SafetensorsReader::check_coverage(std::uint64_t data_bytes) const {
  std::multiset<std::pair<std::uint64_t, std::uint64_t>> ranges;
  for (const auto& [name, entry] : entries_) ranges.emplace(entry.begin, entry.end);
  std::uint64_t covered = 0;
  for (const auto& [begin, end] : ranges) {
    if (begin != covered) {
      throw refusal(fmt::format("its data_offsets overlap or leave a gap at {}", std::min(begin, covered)));
    }
    covered = end;
  }
  if (covered != data_bytes) {
    throw refusal(fmt::format("it is {}: its tensors take {} bytes, but {} follow the header",
                              covered > data_bytes ? "truncated" : "too long", covered, data_bytes));
  }
}

TensorInfo SafetensorsReader::tensor(const std::string& name) const {
  if (!has(name)) {
    std::string present;
    for (const auto& [other, entry] : entries_) present += (present.empty() ? "'" : ", '") + other + "'";
    throw refusal(fmt::format("it has no tensor '{}'; it has {:.300}{}", name,
                              present.empty() ? "none" : present, present.size() > 300 ? "..." : ""));
  }
  const Entry& entry = entries_.at(name);
  TensorInfo info{.shape = entry.shape, .start = data_start_ + entry.begin, .bytes = entry.end - entry.begin};
  try {
    info.dtype = parse_dtype(entry.dtype.substr(0, 80));
  } catch (const Error& error) {
    throw refusal(fmt::format("tensor '{}' has an {}", name, error.what()));
  }
  std::optional<std::uint64_t> needed = size_of(info.dtype);
  for (const std::uint64_t extent : info.shape) needed = needed ? product({*needed, extent}) : needed;
  if (needed != info.bytes) {
    throw refusal(fmt::format("tensor '{}' has data_offsets for {} bytes, but {} of shape [{:.200}] takes {}",
                              name, info.bytes, to_string(info.dtype),
                              fmt::to_string(fmt::join(info.shape, ", ")),
                              needed ? std::to_string(*needed) : "more than 2^64"));
  }
  return info;
}

void SafetensorsReader::read(std::uint64_t position, std::span<std::byte> bytes) const {
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t got =
        pread(file_.get(), &bytes[done], bytes.size() - done, static_cast<off_t>(position + done));
    if (got < 0) throw system_failure("read " + path_, Status::invalid_argument);
    if (got == 0) throw refusal("it was truncated while being read");
    done += static_cast<std::size_t>(got);
  }
}

Error SafetensorsReader::refusal(const std::string& why) const { return bad_input("{}: {}", path_, why); }

SafetensorsWriter::SafetensorsWriter(const std::string& path) {
  const std::string task = "write " + path;
  struct stat old{};
  const bool exists = stat(path.c_str(), &old) == 0;
  if (exists ? access(path.c_str(), W_OK) != 0 : errno != ENOENT) {
    throw system_failure(task, Status::invalid_argument);
  }
  // A link stays, and the file that it names is replaced.
  path_ = exists ? fs::canonical(path) : fs::path(path);
  if (!path_.has_filename() || (exists && !S_ISREG(old.st_mode))) {
    throw bad_input("cannot write '{}': it does not name a regular file", path);
  }
  const Draft trial(path_, Status::invalid_argument);
}

void SafetensorsWriter::write(const std::map<std::string, Tensor>& tensors) const {
  // The keys are in the Python package's order, so that equal tensors give equal files.
  std::vector<std::string> entries;
  std::uint64_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    entries.push_back(fmt::format(R"({}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                                  Json(name).dump(), safetensors_name(tensor.dtype),
                                  fmt::join(tensor.shape, ","), offset, offset + tensor.bytes.size()));
    offset += tensor.bytes.size();
  }
  std::string header = fmt::format("{{{}}}", fmt::join(entries, ","));
  header.resize((header.size() + length_bytes - 1) / length_bytes * length_bytes, ' ');
  const std::uint64_t length = htole64(header.size());

  const Draft draft(path_, Status::failed);
  draft.append(std::as_bytes(std::span(&length, 1)));
  draft.append(std::as_bytes(std::span(header)));
  for (const auto& [name, tensor] : tensors) draft.append(tensor.bytes);
  draft.commit();
}

}  // namespace kvferry::tools
