add_test(NAME install COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/install_test.sh ${PROJECT_BINARY_DIR})
set_tests_properties(install PROPERTIES
  LABELS install TIMEOUT 600 ENVIRONMENT "CMAKE=${CMAKE_COMMAND};CXX=${CMAKE_CXX_COMPILER};CMAKE_GENERATOR=${CMAKE_GENERATOR}")

# Never built here. It puts the example into compile_commands.json, for clang-tidy and editors.
add_library(prefill_worker OBJECT EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/prefill_worker/main.cpp)
target_link_libraries(prefill_worker PRIVATE kvferry_api Boost::headers spdlog::spdlog)
