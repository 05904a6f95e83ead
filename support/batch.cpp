#include "kvferry/batch.hpp"

#include <fmt/core.h>

#include "kvferry/outcome.hpp"

namespace kvferry {

void Batch::check_room_for(std::size_t entries) const {
  if (local_.fields.size() + local_.pages.size() + local_.spans.size() + entries > max_entries) {
    throw Error(Status::too_large,
                fmt::format("a batch holds at most {} copies, fields and pages together", max_entries));
  }
}

Batch& Batch::add(LocalRegion local, const RemoteRegion& remote, std::span<const Copy> copies) {
  // Copies added one at a time share a group, so that they cost no more than a list.
  const bool extends = !local_.groups.empty() && local_.groups.back().spans > 0 &&
                       local_.fields.back().region == local.id && remote_.fields.back().region == remote.id;
  check_room_for(copies.size() + (extends ? 0 : 1));
  const std::size_t before = local_.spans.size();
  for (const Copy& copy : copies) {
    if (copy.length == 0) continue;
    local_.spans.push_back({copy.local_offset, copy.length});
    remote_.spans.push_back({copy.remote_offset, copy.length});
  }
  const auto added = static_cast<std::uint32_t>(local_.spans.size() - before);
  if (added == 0) return *this;
  for (const auto& [side, region] : {std::pair{&local_, local.id}, std::pair{&remote_, remote.id}}) {
    if (!extends) {
      side->groups.push_back({.fields = 1});
      side->fields.push_back({.region = region});
    }
    side->groups.back().spans += added;
  }
  return *this;
}

Batch& Batch::add_pages(std::span<const std::uint32_t> local_pages,
                        std::span<const std::uint32_t> remote_pages, std::span<const PageField> fields) {
  if (local_pages.size() != remote_pages.size()) {
    throw Error(Status::invalid_argument, fmt::format("{} local pages cannot pair with {} remote pages",
                                                      local_pages.size(), remote_pages.size()));
  }
  check_room_for(local_pages.size() + fields.size());
  Pieces::Group group{.pages = static_cast<std::uint32_t>(local_pages.size())};
  for (const PageField& field : fields) {
    if (group.pages == 0 || field.length == 0 || field.outer.count == 0 || field.inner.count == 0) continue;
    local_.fields.push_back({field.local.id, field.local_offset, field.length, field.local_stride,
                             field.outer.local_stride, field.inner.local_stride, field.outer.count,
                             field.inner.count});
    remote_.fields.push_back({field.remote.id, field.remote_offset, field.length, field.remote_stride,
                              field.outer.remote_stride, field.inner.remote_stride, field.outer.count,
                              field.inner.count});
    ++group.fields;
  }
  if (group.fields == 0) return *this;
  for (const auto& [side, pages] : {std::pair{&local_, local_pages}, std::pair{&remote_, remote_pages}}) {
    side->groups.push_back(group);
    side->pages.insert(side->pages.end(), pages.begin(), pages.end());
  }
  return *this;
}

}  // namespace kvferry
