#include "support/text.hpp"

#include <boost/algorithm/string/case_conv.hpp>
#include <boost/algorithm/string/trim.hpp>

namespace kvferry {

std::string trimmed(std::string_view text) {
  constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
  if (text.starts_with(byte_order_mark)) text.remove_prefix(byte_order_mark.size());
  return boost::algorithm::trim_copy(std::string(text), std::locale::classic());
}

std::string folded(std::string_view text) {
  return boost::algorithm::to_lower_copy(trimmed(text), std::locale::classic());
}

}  // namespace kvferry
