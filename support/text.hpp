#pragma once

#include <string>
#include <string_view>

namespace kvferry {

/// Without the byte order mark and the surrounding white space that editors and shells add.
std::string trimmed(std::string_view text);
/// Trimmed and in lower case, for comparing a name that someone typed.
std::string folded(std::string_view text);

}  // namespace kvferry
